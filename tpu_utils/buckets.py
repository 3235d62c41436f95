"""Reads and writes a folder in Cloud Storage or S3, with checksums and without TensorFlow."""

from __future__ import annotations

import abc
import base64
import contextlib
import posixpath
from collections.abc import Iterator
from typing import Any

from hparams.errors import Failure, UserError
from tpu_utils import access, storage


def open_folder(url: str) -> Folder:
    if url.startswith("gs://"):
        return GcsFolder(url)
    if url.startswith("s3://"):
        return S3Folder(url)
    raise UserError(
        f"{url} is not in a bucket. Write gs://BUCKET/FOLDER or s3://BUCKET/FOLDER.",
        code="bad_bucket_url",
    )


def crc32c(path: str) -> str:
    """Returns a file's CRC32C checksum in the form that both services use: big-endian base64."""
    import google_crc32c

    checksum = google_crc32c.Checksum()
    with storage.open_file(path) as file:
        while chunk := file.read(1 << 20):
            checksum.update(chunk)
    return base64.b64encode(checksum.digest()).decode()


class Folder(abc.ABC):
    """A folder in a bucket. It is thread-safe, and retries while the service is unavailable."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._bucket_name, folder = access.split_url(url)
        self._prefix = posixpath.join(folder, "")

    @abc.abstractmethod
    def checksums(self) -> dict[str, str | None]:
        """Returns the CRC32C of each object directly in the folder, or None if it has none."""

    @abc.abstractmethod
    def upload(self, local_path: str, name: str, crc32c: str) -> None:
        """Uploads a file. The service stores it only if what arrives has this checksum."""

    @abc.abstractmethod
    def copy(self, name: str, new_name: str) -> None:
        """Copies an object and its checksum inside the service, without downloading it."""

    @abc.abstractmethod
    def read(self, name: str) -> bytes | None:
        """Returns an object's content, or None if it does not exist."""

    @abc.abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Creates or replaces an object."""

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """Removes an object, if it is there."""

    def check_access(self) -> None:
        """Raises a UserError unless objects can be written, read and deleted."""
        name = access.temporary_check_name()
        self.write(name, b"probe")
        try:
            self.read(name)
        finally:
            self.delete(name)


class GcsFolder(Folder):
    """A folder in Google Cloud Storage."""

    def __init__(self, url: str) -> None:
        from google.cloud import storage
        from google.cloud.storage.retry import DEFAULT_RETRY

        super().__init__(url)
        # By default, google-cloud-storage before version 3 retries only conditional writes. Every
        # write in this class is safe to repeat, so each request is given this retry policy.
        self._retry = DEFAULT_RETRY
        with self._translated_errors():
            self._bucket = storage.Client(project=None).bucket(self._bucket_name)

    def checksums(self) -> dict[str, str | None]:
        with self._translated_errors():
            blobs = self._bucket.list_blobs(prefix=self._prefix, delimiter="/", retry=self._retry)
            checksums = {blob.name.removeprefix(self._prefix): blob.crc32c for blob in blobs}
        checksums.pop("", None)  # The empty object that stands for the folder.
        return checksums

    def upload(self, local_path: str, name: str, crc32c: str) -> None:
        blob = self._blob(name)
        blob.crc32c = crc32c
        with self._translated_errors(write=True):
            blob.upload_from_filename(local_path, checksum=None, retry=self._retry)

    def copy(self, name: str, new_name: str) -> None:
        source = self._blob(name)
        target = self._blob(new_name)
        with self._translated_errors(write=True):
            token, _, _ = target.rewrite(source, retry=self._retry)
            while token:  # A large object may take several requests.
                token, _, _ = target.rewrite(source, token, retry=self._retry)

    def read(self, name: str) -> bytes | None:
        return self.read_version(name)[0]

    def write(self, name: str, content: bytes) -> None:
        self.write_version(name, content, replacing=None)

    def delete(self, name: str, generation: int | None = None) -> None:
        """Removes an object. With `generation`, only if it still has that generation."""
        from google.api_core.exceptions import NotFound, PreconditionFailed

        with self._translated_errors(write=True), contextlib.suppress(NotFound, PreconditionFailed):
            self._blob(name).delete(if_generation_match=generation, retry=self._retry)

    def read_version(self, name: str) -> tuple[bytes | None, int]:
        """Returns an object's content and generation, or (None, 0) if it does not exist."""
        from google.api_core.exceptions import NotFound

        blob = self._blob(name)
        with self._translated_errors(), contextlib.suppress(NotFound):
            return blob.download_as_bytes(retry=self._retry), int(blob.generation)
        return None, 0

    def write_version(self, name: str, content: bytes, replacing: int | None) -> int | None:
        """Writes an object if its generation is `replacing`, or always if that is None.

        Returns the new generation, or None if the object had another generation.
        """
        from google.api_core.exceptions import PreconditionFailed

        blob = self._blob(name)
        with self._translated_errors(write=True), contextlib.suppress(PreconditionFailed):
            blob.upload_from_string(
                content, if_generation_match=replacing, checksum="crc32c", retry=self._retry
            )
            return int(blob.generation)
        return None

    def _blob(self, name: str) -> Any:
        return self._bucket.blob(self._prefix + name)

    @contextlib.contextmanager
    def _translated_errors(self, write: bool = False) -> Iterator[None]:
        """Turns the client library's exceptions into our errors."""
        from google.api_core import exceptions as api
        from google.auth import exceptions as auth
        from requests import RequestException

        try:
            yield
        except (auth.DefaultCredentialsError, auth.RefreshError) as error:
            raise UserError(
                f"There are no valid Google Cloud credentials for {self.url}. {access.SIGN_IN}",
                code="no_credentials",
            ) from error
        except (api.Forbidden, api.Unauthorized) as error:
            raise access.refusal(self.url, write, str(error)) from error
        except api.NotFound as error:
            raise access.missing_bucket(self.url) from error
        except (api.GoogleAPIError, auth.TransportError, RequestException) as error:
            raise _request_failed(self.url, error) from error


class S3Folder(Folder):
    """A folder in Amazon S3."""

    def __init__(self, url: str) -> None:
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise UserError(
                f"{url} is in Amazon S3, which needs the package boto3, and that is not "
                "installed. Run `pip install boto3`.",
                code="missing_extra",
            ) from None
        super().__init__(url)
        with self._translated_errors():
            config = Config(retries={"mode": "standard", "max_attempts": 8})
            self._client = boto3.Session().client("s3", config=config)

    def checksums(self) -> dict[str, str | None]:
        with self._translated_errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket_name, Prefix=self._prefix, Delimiter="/"
            )
            keys = [entry["Key"] for page in pages for entry in page.get("Contents", ())]
            checksums = {}
            for key in keys:
                name = key.removeprefix(self._prefix)
                if name:  # Not the empty object that stands for the folder.
                    # A listing has no checksums, so each object needs a request.
                    metadata = self._call("head_object", name, ChecksumMode="ENABLED")
                    checksums[name] = metadata.get("ChecksumCRC32C")
        return checksums

    def upload(self, local_path: str, name: str, crc32c: str) -> None:
        with self._translated_errors(), open(local_path, "rb") as file:
            self._call(
                "put_object", name, Body=file, ChecksumAlgorithm="CRC32C", ChecksumCRC32C=crc32c
            )

    def copy(self, name: str, new_name: str) -> None:
        source = {"Bucket": self._bucket_name, "Key": self._prefix + name}
        with self._translated_errors():
            self._call("copy_object", new_name, CopySource=source)

    def read(self, name: str) -> bytes | None:
        with self._translated_errors(), contextlib.suppress(self._client.exceptions.NoSuchKey):
            return self._call("get_object", name)["Body"].read()
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._translated_errors():
            self._call("put_object", name, Body=content)

    def delete(self, name: str) -> None:
        with self._translated_errors():
            self._call("delete_object", name)

    def _call(self, method: str, name: str, **arguments: Any) -> Any:
        """Calls a method of the S3 client on one object of this folder."""
        call = getattr(self._client, method)
        return call(Bucket=self._bucket_name, Key=self._prefix + name, **arguments)

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        """Turns boto3's exceptions into our errors."""
        from botocore import exceptions as aws

        sign_in = "Run `aws configure`, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        try:
            yield
        except (aws.NoCredentialsError, aws.PartialCredentialsError, aws.ProfileNotFound) as error:
            raise UserError(
                f"No AWS credentials for {self.url} ({error}). {sign_in}", code="no_credentials"
            ) from error
        except aws.ClientError as error:
            code = error.response["Error"].get("Code")
            if code == "NoSuchBucket":
                raise access.missing_bucket(self.url) from error
            if code in ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"):
                raise UserError(
                    f"S3 rejects these credentials ({code}). {sign_in}", code="no_credentials"
                ) from error
            if error.response["ResponseMetadata"].get("HTTPStatusCode") == 403:
                raise UserError(
                    f"S3 refused access to {self.url}: {error}\nThe account that `aws sts "
                    "get-caller-identity` shows needs s3:ListBucket, s3:GetObject, s3:PutObject "
                    f"and s3:DeleteObject on bucket {self._bucket_name}.",
                    code="permission_denied",
                ) from error
            raise _request_failed(self.url, error) from error
        except aws.BotoCoreError as error:
            raise _request_failed(self.url, error) from error


def _request_failed(url: str, error: Exception) -> Failure:
    return Failure(
        f"A request to {url} failed: {error}\nRun the same command again to continue.",
        code="storage_request_failed",
    )
