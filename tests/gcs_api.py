"""Cloud Storage's JSON API over one bucket in memory. tests/cloud_storage.py serves it."""

import base64
import itertools
import json
import re
import threading
import time
import uuid
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

ACCOUNT = "trainer@example-project.iam.gserviceaccount.com"
_PAGE = 20  # Small, so that clients have to follow page tokens.


def checksum(content):
    return base64.b64encode(google_crc32c.value(content).to_bytes(4, "big")).decode()


class Reply(NamedTuple):
    status: int
    body: bytes | dict = b""
    headers: dict = {}


class _Fault(NamedTuple):
    pattern: re.Pattern | None
    status: int
    after_effect: bool


def _error(status, message):
    return Reply(status, {"error": {"code": status, "message": message}})


class CloudStorage:
    """One bucket in memory, behind the parts of the JSON API that the two clients use."""

    def __init__(self):
        self.bucket = f"bucket-{uuid.uuid4().hex[:8]}"  # TensorFlow caches by path.
        self.objects = {}  # Name to content. Tests get a copy; `put` and `delete` change it.
        self.written = []  # Names, in the order in which they were stored.
        self.fail_every = 0  # Answer every Nth request with a 503.
        self.failures = 0  # How many injected errors were sent.
        self.access = "write"  # Or read, none, or anonymous.
        self.corrupt_uploads = False
        self.delays = {}  # Seconds that a request waits, by a pattern for "METHOD /path?query".
        self._faults = []
        self._generations = {}
        self._uploads = {}
        self._requests = itertools.count(1)
        self._lock = threading.RLock()

    def url(self, *names):
        return "/".join([f"gs://{self.bucket}", *names])

    def put(self, name, content):
        with self._lock:
            self.objects[name] = content
            self.written.append(name)
            self._generations[name] = len(self.written)

    def delete(self, name):
        with self._lock:
            del self.objects[name]

    def names(self, folder=""):
        """The objects under a folder, relative to it, without the markers of folders."""
        prefix = f"{folder}/" if folder else ""
        with self._lock:
            names = [name for name in self.objects if name.startswith(prefix)]
        return sorted(name[len(prefix) :] for name in names if not name.endswith("/"))

    def fail(self, pattern="", status=503, times=1, after_effect=False):
        """Fails the next requests whose "METHOD /path?query body" matches. With `after_effect`
        the request is carried out first, as when a reply is lost."""
        self._faults += [_Fault(re.compile(pattern, re.DOTALL), status, after_effect)] * times

    def answer(self, method, target, headers, body, origin):
        for pattern, seconds in self.delays.items():
            if re.search(pattern, f"{method} {unquote(target)}"):
                time.sleep(seconds)
        with self._lock:
            text = f"{method} {unquote(target)} {body[:400].decode('latin-1')}"
            fault = self._next_fault(text)
            if fault is None:
                return self._carry_out(method, target, headers, body, origin)
            if fault.after_effect:
                self._carry_out(method, target, headers, body, origin)
            self.failures += 1
            return _error(fault.status, "Injected fault.")

    def _next_fault(self, request_text):
        for fault in self._faults:
            if fault.pattern.search(request_text):
                self._faults.remove(fault)
                return fault
        if self.fail_every and next(self._requests) % self.fail_every == 0:
            return _Fault(None, 503, after_effect=False)
        return None

    def _carry_out(self, method, target, headers, body, origin):
        return self._refusal(method) or self._route(method, target, headers, body, origin)

    def _refusal(self, method):
        if self.access == "write" or (self.access == "read" and method == "GET"):
            return None
        status, who = (401, "Anonymous caller") if self.access == "anonymous" else (403, ACCOUNT)
        verb = {"GET": "get", "DELETE": "delete"}.get(method, "create")
        return _error(status, f"{who} does not have storage.objects.{verb} access to the object.")

    def _route(self, method, target, headers, body, origin):
        path = urlsplit(target).path
        query = dict(parse_qsl(urlsplit(target).query))
        api = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/([^/]+)/?(.*)", path)
        bucket, rest = api.groups() if api else path[1:].split("/", 1)
        if bucket != self.bucket:
            return _error(404, "The specified bucket does not exist.")
        if not api:  # TensorFlow downloads from storage.googleapis.com/BUCKET/NAME.
            return self._download(unquote(rest), headers)
        if "upload_id" in query:
            return self._continue_upload(query["upload_id"], headers, body)
        if "uploadType" in query:
            return self._upload(query, headers, body, origin + path)
        if rest == "o":
            return self._list(query)
        if not rest.startswith("o/"):
            return Reply(200, {"name": bucket, "location": "US"})
        name, _, copy = map(unquote, rest[2:].partition(f"/rewriteTo/b/{bucket}/o/"))
        if name not in self.objects:
            return _error(404, f"No such object: {bucket}/{name}")
        if not self._matches(name, query):
            return _error(412, "Precondition failed.")
        if copy:
            self.put(copy, self.objects[name])
            size = len(self.objects[copy])
            sizes = {"totalBytesRewritten": size, "objectSize": size}
            return Reply(200, {"done": True, "resource": self._metadata(copy), **sizes})
        if method == "DELETE":
            self.delete(name)
            return Reply(204)
        if query.get("alt") == "media":
            return self._download(name, headers)
        return Reply(200, self._metadata(name))

    def _matches(self, name, query):
        generation = self._generations[name] if name in self.objects else 0
        return int(query.get("ifGenerationMatch", generation)) == generation

    def _metadata(self, name):
        return {
            "bucket": self.bucket,
            "name": name,
            "size": str(len(self.objects[name])),
            "generation": str(self._generations[name]),
            "crc32c": checksum(self.objects[name]),
            "updated": "2025-01-01T00:00:00.000Z",
        }

    def _list(self, query):
        prefix = query.get("prefix", "")
        delimiter = query.get("delimiter")
        entries = set()
        for name in self.objects:
            if name.startswith(prefix):
                cut = name.find(delimiter, len(prefix)) if delimiter else -1
                entries.add((name, False) if cut < 0 else (name[: cut + 1], True))
        remaining = sorted(entry for entry in entries if entry[0] > query.get("pageToken", ""))
        page = remaining[: min(_PAGE, int(query.get("maxResults", _PAGE)))]
        listing = {
            "items": [self._metadata(name) for name, is_folder in page if not is_folder],
            "prefixes": [name for name, is_folder in page if is_folder],
            "nextPageToken": page[-1][0] if len(page) < len(remaining) else None,
        }
        return Reply(200, {key: value for key, value in listing.items() if value})

    def _download(self, name, headers):
        if name not in self.objects:
            return _error(404, f"No such object: {self.bucket}/{name}")
        content = self.objects[name]
        metadata = {"x-goog-generation": self._generations[name]}
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))
        if not span:
            return Reply(200, content, metadata | {"x-goog-hash": f"crc32c={checksum(content)}"})
        start = int(span[1])
        stop = min(int(span[2] or len(content)) + 1, len(content))
        if start >= len(content):
            return Reply(416)
        metadata["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        return Reply(206, content[start:stop], metadata)

    def _upload(self, query, headers, body, address):
        if query["uploadType"] == "media":
            return self._store(query, body)
        if query["uploadType"] == "multipart":
            boundary = b"--" + headers.get_boundary().encode()
            metadata, content = (
                p.partition(b"\r\n\r\n")[2][:-2] for p in body.split(boundary)[1:3]
            )
            return self._store(query | json.loads(metadata), content)
        upload_id = uuid.uuid4().hex
        self._uploads[upload_id] = (query | json.loads(body or b"{}"), bytearray())
        return Reply(200, {}, {"Location": f"{address}?uploadType=resumable&upload_id={upload_id}"})

    def _continue_upload(self, upload_id, headers, body):
        if isinstance(self._uploads[upload_id], Reply):
            return self._uploads[upload_id]
        metadata, content = self._uploads[upload_id]
        # TensorFlow sends an empty object with no range at all.
        span, total = headers.get("Content-Range", "bytes */0").removeprefix("bytes ").split("/")
        if span != "*":
            content[int(span.partition("-")[0]) :] = body
        if total == "*" or len(content) < int(total):
            return Reply(308, b"", {"Range": f"bytes=0-{len(content) - 1}"} if content else {})
        self._uploads[upload_id] = self._store(metadata, bytes(content))
        return self._uploads[upload_id]

    def _store(self, metadata, content):
        if self.corrupt_uploads:
            content += b"?"
        if not self._matches(metadata["name"], metadata):
            return _error(412, "Precondition failed.")
        if metadata.get("crc32c", checksum(content)) != checksum(content):
            return _error(400, "Provided CRC32C doesn't match calculated CRC32C.")
        self.put(metadata["name"], content)
        return Reply(200, self._metadata(metadata["name"]))
