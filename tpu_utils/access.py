"""Checks, before any work is done, that a path can be read or written."""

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


def check(path: str, write: bool) -> None:
    """Raises a UserError if access is refused. The path need not exist, and is not created."""
    if path.startswith("gs://"):
        _check_bucket(path, write)
    elif not storage.is_remote(path):
        if write:
            _check_local_write(storage.absolute(path))
        else:
            _check_local_read(storage.absolute(path))
    elif not path.startswith(("ram://", "hf://")):
        raise UserError(
            f"TensorFlow cannot open {urls.redact(path)}. Use a local folder or "
            "gs://BUCKET/FOLDER; `gcloud storage cp --recursive` copies from s3:// to either.",
            code="unsupported_url",
        )


def temporary_check_name() -> str:
    """Returns a unique name for a test file. If one is left behind, it is treated as partial."""
    return f"{storage.PARTIAL}{uuid.uuid4().hex[:8]}-probe"


def split_url(url: str) -> tuple[str, str]:
    """Splits gs://BUCKET/FOLDER or s3://BUCKET/FOLDER into the bucket and the folder."""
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
    """Returns the error for a 401 or 403 from Cloud Storage, whose `reply` may name the account."""
    bucket, _ = split_url(url)
    action = f"write to {url}" if write else f"read {url}"
    if "Anonymous caller" in reply or "Invalid Credentials" in reply:
        return UserError(
            f"There are no valid Google Cloud credentials to {action}. {SIGN_IN}",
            code="no_credentials",
        )
    account_match = re.search(r"([\w.+-]+@[\w.-]+) does not have", reply)
    account = account_match[1] if account_match else "ACCOUNT"
    kind = "serviceAccount" if account.endswith(".gserviceaccount.com") else "user"
    role = "objectAdmin" if write else "objectViewer"
    grant = (
        f"The owner of bucket {bucket} can grant access with:\n"
        f"  gcloud storage buckets add-iam-policy-binding gs://{bucket} "
        f"--member={kind}:{account} --role=roles/storage.{role}"
    )
    if account_match:
        return UserError(f"{account} may not {action}. {grant}", code="permission_denied")
    return UserError(
        f"Cloud Storage refused to {action}: {' '.join(reply.split())}\n{grant}\n"
        "`gcloud auth list` shows the account. A VM also needs the cloud-platform access scope.",
        code="permission_denied",
    )


def missing_bucket(url: str) -> UserError:
    """Returns the error for a bucket that does not exist."""
    bucket, _ = split_url(url)
    if url.startswith("s3://"):
        command = f"aws s3 mb s3://{bucket}"
    else:
        command = f"gcloud storage buckets create gs://{bucket}"
    return UserError(
        f"There is no bucket {bucket}. Check {url}, or create it with: {command}",
        code="no_such_bucket",
    )


def _check_bucket(path: str, write: bool) -> None:
    """Checks access through TensorFlow's own client, which finds credentials in its own way."""
    import tensorflow as tf

    split_url(path)  # Refuses a URL without a bucket.
    name = storage.join(path, temporary_check_name())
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


def _nearest_existing(path: str) -> str:
    """Returns the path if it exists, else its nearest ancestor that does."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _check_local_read(path: str) -> None:
    nearest = _nearest_existing(path)
    needed = os.F_OK
    if os.path.isdir(nearest):
        needed |= os.X_OK
    if nearest == path:
        needed |= os.R_OK
    if os.path.exists(nearest) and not os.access(nearest, needed):
        raise UserError(
            f"This user may not read {nearest}. Check its permissions.", code="permission_denied"
        )


def _check_local_write(path: str) -> None:
    nearest = _nearest_existing(path)
    if not os.path.isdir(nearest):
        raise UserError(
            f"{path} cannot be written to: {nearest} is not a folder. Choose another path.",
            code="not_a_folder",
        )
    try:
        tempfile.TemporaryFile(dir=nearest, prefix=storage.PARTIAL).close()
    except OSError as error:
        raise UserError(
            f"{path} cannot be written to: {error.strerror} in {nearest}. Choose another folder.",
            code="not_writable",
        ) from error
