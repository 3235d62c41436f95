"""Finds out, before any work is done, whether a path can be read or written."""

from __future__ import annotations

import os
import re
import tempfile
import uuid

from hparams import urls
from hparams.errors import Failure, UserError
from tpu_utils import storage

SIGN_IN = (
    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a "
    "service account's key file."
)


def probe(path: str, write: bool) -> None:
    """Raises a UserError if access is refused. The path need not exist, and is not created."""
    if path.startswith("gs://"):
        _probe_bucket(path, write)
    elif not storage.is_remote(path):
        _probe_local(storage.absolute(path), write)
    elif not path.startswith(("ram://", "hf://")):
        raise UserError(
            f"TensorFlow cannot open {urls.redact(path)}. Use a local folder or "
            "gs://BUCKET/FOLDER; `gcloud storage cp --recursive` copies from s3:// to either.",
            code="unsupported_url",
        )


def probe_name() -> str:
    """A name that nothing has. If a killed probe leaves it, it is cleared as a partial file."""
    return f"{storage.PARTIAL}{uuid.uuid4().hex[:8]}-probe"


def split_url(url: str) -> tuple[str, str]:
    """The bucket, and the folder inside it."""
    scheme, _, rest = url.partition("://")
    bucket, _, folder = rest.partition("/")
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", bucket):
        raise UserError(
            f"{url} names no bucket. Write {scheme}://BUCKET/FOLDER; a bucket's name has only "
            "lower-case letters, digits, dots, dashes and underscores.",
            code="bad_bucket_url",
        )
    return bucket, folder.strip("/")


def refusal(url: str, write: bool, reply: str) -> UserError:
    """Explains Cloud Storage's 401 or 403. The reply names the account that it really saw."""
    bucket, _ = split_url(url)
    action = f"{'write to' if write else 'read'} {url}"
    if "Anonymous caller" in reply or "Invalid Credentials" in reply:
        return UserError(
            f"There are no valid Google Cloud credentials to {action}. {SIGN_IN}",
            code="no_credentials",
        )
    named = re.search(r"([\w.+-]+@[\w.-]+) does not have", reply)
    account = named[1] if named else "ACCOUNT"
    kind = "serviceAccount" if account.endswith(".gserviceaccount.com") else "user"
    role = "objectAdmin" if write else "objectViewer"
    grant = (
        f"The owner of bucket {bucket} can grant access with:\n"
        f"  gcloud storage buckets add-iam-policy-binding gs://{bucket} "
        f"--member={kind}:{account} --role=roles/storage.{role}"
    )
    if named:
        return UserError(f"{account} may not {action}. {grant}", code="permission_denied")
    return UserError(
        f"Cloud Storage refused to {action}: {' '.join(reply.split())}\n{grant}\n"
        "`gcloud auth list` shows the account. A VM also needs the cloud-platform access scope.",
        code="permission_denied",
    )


def missing_bucket(url: str) -> UserError:
    bucket, _ = split_url(url)
    create = "aws s3 mb s3" if url.startswith("s3://") else "gcloud storage buckets create gs"
    return UserError(
        f"There is no bucket {bucket}. Check {url}, or create it with: {create}://{bucket}",
        code="no_such_bucket",
    )


def _probe_bucket(path: str, write: bool) -> None:
    """TensorFlow has a client of its own, which finds credentials in its own way."""
    import tensorflow as tf

    split_url(path)
    name = storage.join(path, probe_name())
    try:
        tf.io.gfile.glob(f"{name}/*")  # Unlike `exists`, this fails on a missing bucket.
        storage.exists(name)
        if write:
            storage.write_bytes(name, b"probe")
            tf.io.gfile.remove(name)
    except tf.errors.PermissionDeniedError as error:
        raise refusal(path, write, error.message) from error
    except tf.errors.NotFoundError as error:
        raise missing_bucket(path) from error
    except tf.errors.OpError as error:
        raise Failure(
            f"Cloud Storage cannot be reached for {path}: {error.message}",
            code="storage_request_failed",
        ) from error


def _probe_local(path: str, write: bool) -> None:
    nearest = path
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if not write:
        needed = os.X_OK if os.path.isdir(nearest) else 0
        if os.path.exists(nearest) and not os.access(nearest, needed | os.R_OK * (nearest == path)):
            raise UserError(
                f"This user may not read {nearest}. Check its permissions.",
                code="permission_denied",
            )
        return
    if not os.path.isdir(nearest):
        raise UserError(
            f"{path} cannot be written to: {nearest} is not a folder. Choose another.",
            code="not_a_folder",
        )
    try:
        tempfile.TemporaryFile(dir=nearest, prefix=storage.PARTIAL).close()
    except OSError as error:
        raise UserError(
            f"{path} cannot be written to: {error.strerror} in {nearest}. Choose another folder.",
            code="not_writable",
        ) from error
