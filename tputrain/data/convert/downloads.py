"""An --input on the web. It is kept in the cache, so a later command need not fetch it again."""

from __future__ import annotations

import hashlib
import logging
import re
import shutil
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote, urlsplit

from hparams import urls
from hparams.errors import Failure, Interrupted, UserError, warn
from tpu_utils import claim, progress, storage

if TYPE_CHECKING:
    import requests

MAX_BYTES = 256 * 2**30

_log = logging.getLogger(__name__)
_CHUNK = 2**16
_TIMEOUT_SECONDS = 60
_PAUSES = (1, 2, 4, 8)  # In seconds, between tries that get no further.
_ALGORITHMS = {hashlib.new(x).digest_size * 2: x for x in ("md5", "sha1", "sha256", "sha512")}
# Ways to sign a URL: the parameters that identify each, and a pattern for all of its parameters.
_SIGNATURES = (
    ({"x-amz-signature"}, "x-amz-.*"),  # S3, and the services that copy it.
    ({"x-goog-signature"}, "x-goog-.*"),  # Cloud Storage.
    (  # The older forms of both, CloudFront and Cloud CDN.
        {"signature", "expires"},
        "signature|expires|awsaccesskeyid|googleaccessid|x-amz-security-token|policy|key-pair-id|keyname",
    ),
    ({"signature", "key-pair-id"}, "signature|key-pair-id|policy"),  # CloudFront, with a policy.
    ({"sig", "sv"}, "sig|sv|ss|srt?|sp|spr|st|se|si|sip|sdd|sk(oid|tid|t|e|s|v)"),  # Azure.
)


class _Checksum(NamedTuple):
    algorithm: str
    digits: str

    def of(self, path: Path) -> str:
        digest = hashlib.new(self.algorithm)
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
        return digest.hexdigest()


class _TryAgain(Exception):
    pass


def is_url(path: str) -> bool:
    return path.lower().startswith(("https://", "http://"))


def fetch(url: str, checksum: str | None = None) -> str:
    """Returns the path of a whole, current copy. It has the name that the address ends in."""
    import requests

    expected = _parse(checksum) if checksum else None
    if urls.is_redacted(url):
        raise UserError(
            f"{urls.PLACEHOLDER} in {urls.redact(url)} stands for a part that is secret. Give "
            "--input the whole address.",
            code="redacted_url",
        )
    key = hashlib.sha256(ascii(_without_signature(url)).encode()).hexdigest()[:16]
    folder = Path(storage.cache_folder("downloads", key))
    try:
        download = _Download(url, folder, expected)
        folder.mkdir(parents=True, exist_ok=True)
        with claim.locked(folder / claim.NAME, wait=True):
            download.complete()
    except (requests.RequestException, ValueError) as error:
        raise UserError(
            f"Could not download {urls.redact(url)}: {_reason(error)}. Check the address.",
            code="download_failed",
        ) from None
    return str(download.whole)


def _without_signature(url: str) -> str:
    """What stays when the address is signed again. Any other parameter may name the content, as
    `id` or `versionId` does, so it is kept."""
    address, _, query = url.partition("?")
    address = re.sub(r"^(\w+://[^/:@]*):[^/]*@", r"\1@", address)  # The password.
    parameters = [(part.partition("=")[0].lower(), part) for part in query.split("&")]
    for required, signing in _SIGNATURES:
        if required <= {name for name, _ in parameters}:
            query = "&".join(part for name, part in parameters if not re.fullmatch(signing, name))
            break
    return f"{address}?{query}" if query else address


def _reason(error: BaseException) -> str:
    """The libraries' messages quote the address, and those that it redirects to."""
    import requests

    if isinstance(error, _TryAgain):
        return str(error)
    if isinstance(error, requests.TooManyRedirects):
        return "it redirects too often"
    if isinstance(error, ValueError):
        return "it is not a valid address, or redirects to one that is not"
    while cause := error.__cause__ or error.__context__:
        error = cause
    # The operating system's own errors, and those of TLS, name at most the host.
    if isinstance(error, OSError) and not isinstance(error, requests.RequestException):
        return str(error)
    return f"the connection failed ({type(error).__name__})"


def _parse(text: str) -> _Checksum:
    named, _, digits = text.strip().lower().rpartition(":")
    algorithm = _ALGORITHMS.get(len(digits), "")
    if not (algorithm and named in ("", algorithm) and re.fullmatch("[0-9a-f]+", digits)):
        raise UserError(
            f"--checksum={text} must be a whole digest in hexadecimal, such as sha256:9f86d0... "
            f"It takes {', '.join(_ALGORITHMS.values())}.",
            code="bad_flag_value",
        )
    return _Checksum(algorithm, digits)


class _Download:
    def __init__(self, url: str, folder: Path, expected: _Checksum | None) -> None:
        self._url, self._expected, self._shown = url, expected, urls.redact(url)
        name = re.sub(r"[^\w.+-]", "_", unquote(urlsplit(url).path.rpartition("/")[2]))
        self.whole = folder / (name[-60:].lstrip(".") or "download")
        self._partial = folder / (storage.PARTIAL + "content")
        self._version = folder / ".version"  # ETag of the partial or complete download.

    def complete(self) -> None:
        import requests
        import urllib3

        expected = self._expected
        if expected and self.whole.exists():
            if expected.of(self.whole) == expected.digits:
                _log.info("Using %s, which has that checksum.", self.whole)
                return
            self.whole.unlink()
        failures = furthest = 0
        while True:
            try:
                self._try()
                return
            except (
                requests.ConnectionError,
                requests.Timeout,
                urllib3.exceptions.HTTPError,
                _TryAgain,
            ) as error:
                failures = 0 if self._size > furthest else failures + 1
                furthest = max(furthest, self._size)
                is_refusal = isinstance(error, requests.ConnectionError) and not furthest
                if is_refusal or failures >= len(_PAUSES):
                    raise self._given_up(error) from None
            # Outside the handler, or the traceback of a Ctrl-C would quote the error's address.
            time.sleep(_PAUSES[failures])

    @property
    def _size(self) -> int:
        return self._partial.stat().st_size if self._partial.exists() else 0

    def _try(self) -> None:
        import requests

        headers = {"Accept-Encoding": "identity"}
        version = storage.read_json(str(self._version)) if self._version.exists() else None
        if version and self.whole.exists():
            headers["If-None-Match" if version.startswith('"') else "If-Modified-Since"] = version
        elif self._size and (version or self._expected):  # Else it may be another file's start.
            headers |= {
                "Range": f"bytes={self._size}-",
                **({"If-Range": version} if version else {}),
            }
        with requests.get(
            self._url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS
        ) as answer:
            if answer.status_code == 304 and self.whole.exists():
                _log.info("%s is unchanged. Using %s.", self._shown, self.whole)
                return
            self._receive(answer, *self._span(answer, version))
        if self._expected and (found := self._expected.of(self._partial)) != self._expected.digits:
            self._partial.unlink()
            raise UserError(
                f"{self._shown} has the {self._expected.algorithm} checksum {found}, not "
                f"{self._expected.digits}, so it was deleted. Check the address and --checksum.",
                code="checksum_mismatch",
            )
        self._partial.replace(self.whole)

    def _span(self, answer: requests.Response, version: str | None) -> tuple[int, int | None]:
        """Where in the file the answer starts, and the file's size if the server says."""
        status = f"the server answers {answer.status_code} {answer.reason}"
        if answer.status_code in (206, 416):
            span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", answer.headers.get("Content-Range", ""))
            if span and int(span[1]) == self._size and version in (None, _version_of(answer)):
                return self._size, int(span[2])
            self._partial.unlink(missing_ok=True)
            raise _TryAgain(status)
        if answer.status_code in (408, 429) or answer.status_code >= 500:
            raise _TryAgain(status)
        if answer.status_code != 200:
            raise UserError(
                f"Could not download {self._shown}: {status}. Check the address. If it needs a "
                "login, download the file yourself and give its path.",
                code="download_failed",
            )
        if answer.headers.get("Content-Type", "").startswith("text/html"):
            raise UserError(
                f"{self._shown} is a web page. Give the address of the archive itself.",
                code="url_is_web_page",
            )
        length = answer.headers.get("Content-Length", "")
        return 0, int(length) if length.isdecimal() else None

    def _receive(self, answer: requests.Response, start: int, total: int | None) -> None:
        self._check_limit(total or 0)
        if total and total - start > (free := shutil.disk_usage(self.whole.parent).free):
            raise Failure(
                f"{self._shown} has {total:,} bytes, and {self.whole.parent} has room for "
                f"{free:,}. Free some space, or set XDG_CACHE_HOME to a larger disk.",
                code="disk_full",
            )
        if not start:
            _log.info("Downloading %s to %s.", self._shown, self.whole)
            hops = (hop.url for hop in (*answer.history, answer))
            if not self._expected and not all(url.lower().startswith("https:") for url in hops):
                warn(
                    "It comes unencrypted, so only --checksum can show it to be intact.",
                    code="unencrypted_download",
                )
            self.whole.unlink(missing_ok=True)
            self._partial.unlink(missing_ok=True)
            storage.write_json(str(self._version), _version_of(answer))
        bar = progress.bar("Downloading", total, "B", initial=start, unit_scale=True)
        with bar, self._partial.open("ab") as file:
            # Not decoded: servers call a .tar.gz "gzip-encoded", and a checksum is of the .gz.
            for chunk in answer.raw.stream(_CHUNK, decode_content=False):
                self._check_limit(file.tell() + len(chunk))
                bar.update(file.write(chunk))
        if total not in (None, self._size):
            raise _TryAgain("the connection closed early")

    def _check_limit(self, size: int) -> None:
        if size > MAX_BYTES:
            self._partial.unlink(missing_ok=True)
            raise UserError(
                f"{self._shown} is over the limit of {MAX_BYTES:,} bytes for a download. Download "
                "it yourself, and give its path.",
                code="download_too_large",
            )

    def _given_up(self, error: Exception) -> Exception:
        reason = _reason(error)
        if self._size:
            return Interrupted(
                f"The download of {self._shown} broke off after {self._size:,} bytes ({reason}). "
                "Run the same command to go on.",
                code="download_interrupted",
            )
        return UserError(
            f"Could not download {self._shown}: {reason}. Check the address and the connection.",
            code="download_failed",
        )


def _version_of(answer: requests.Response) -> str | None:
    """Returns the header that tells whether a partly downloaded file has since changed.

    That is a strong ETag, or else Last-Modified. A weak ETag, `W/"..."`, may stay the same when
    the bytes change.
    """
    etag = answer.headers.get("ETag", "")
    return etag if etag.startswith('"') else answer.headers.get("Last-Modified")
