"""`--input=https://...`, against a server on this machine."""

import hashlib
import http.server
import io
import random
import tarfile
import threading
from pathlib import Path

import pytest

from hparams.errors import Interrupted
from tests.conftest import raises, tputrain
from tests.tputrain.data.converting import class_folders, records
from tputrain.data.convert import downloads


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site, asked = self.server, self.headers
        site.ranges.append(asked["Range"])
        tag = f'"{hashlib.md5(site.content).hexdigest()}"'
        status, start, size = site.statuses.pop(0) if site.statuses else 200, 0, len(site.content)
        headers = {"ETag": tag} if site.has_etag else {}
        if status == 302:
            headers = {"Location": "/moved"}
        elif asked["If-None-Match"] == tag:
            status = 304
        elif status == 200 and site.resumes and asked["Range"] and asked["If-Range"] in (None, tag):
            status, start = 206, int(asked["Range"][6:-1])
            headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        body = site.content[start:] if status in (200, 206) else b""
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers | site.extra).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: site.cuts.pop(0)] if site.cuts else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "_PAUSES", (0, 0))
    monkeypatch.setattr(downloads, "_CHUNK", 100)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content = random.Random(0).randbytes(1000)
        server.ranges, server.statuses, server.cuts, server.extra = [], [], [], {}
        server.has_etag = server.resumes = True
        server.url = f"http://127.0.0.1:{server.server_port}/set.tar.gz?key=secret"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(site, checksum=None):
    return Path(downloads.fetch(site.url, checksum)).read_bytes()


def interrupt(site, checksum=None):
    site.cuts, site.statuses = [300], [200, 503, 503]
    with raises("download_interrupted") as raised:
        fetch(site, checksum)
    assert isinstance(raised.value, Interrupted) and "300 bytes" in str(raised.value)
    assert "secret" not in str(raised.value)


def test_an_archive_is_converted_and_fetched_once(site, tmp_path):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        archive.add(class_folders(tmp_path / "photos", a=5, b=5), "photos")
    site.content, site.statuses, site.extra = stream.getvalue(), [302], {"Content-Encoding": "gzip"}
    flags = {"input": site.url, "data_dir": tmp_path / "data"}
    done = tputrain("convert", checksum=hashlib.sha256(site.content).hexdigest(), **flags)
    assert done.json["splits"] == {"train": 8, "validation": 2} and "Downloading: 100%" in done.err
    stored = records(tmp_path / "data")["photos/b/3.jpg"].image
    assert stored == (tmp_path / "photos/b/3.jpg").read_bytes()
    again = tputrain("convert", **flags)
    assert again.json["already_done"] and "is unchanged" in again.err


def test_a_broken_connection_goes_on_where_it_stopped(site):
    site.cuts = [200] * 4
    assert fetch(site) == site.content
    assert site.ranges == [None, "bytes=200-", "bytes=400-", "bytes=600-", "bytes=800-"]


@pytest.mark.parametrize("change", [None, "content", "resumes", "has_etag"])
def test_a_later_command_goes_on_only_with_the_same_file(site, change):
    site.has_etag = change != "has_etag"
    interrupt(site)
    site.resumes = change != "resumes"
    if change in ("content", "has_etag"):
        site.content = site.content[::-1]
    assert fetch(site) == site.content
    assert site.ranges[-1] == (None if change == "has_etag" else "bytes=300-")


def test_a_checksum_decides(site):
    checksum, site.has_etag = f"md5:{hashlib.md5(site.content).hexdigest()}", False
    interrupt(site, checksum)
    assert fetch(site, checksum) == site.content and site.ranges[-1] == "bytes=300-"
    site.ranges.clear()
    assert fetch(site, checksum) == site.content and not site.ranges
    with raises("checksum_mismatch") as raised:
        fetch(site, "0" * 64)
    assert hashlib.sha256(site.content).hexdigest() in str(raised.value)
    with raises("bad_flag_value"):
        fetch(site, "sha256:" + "0" * 32)


def test_a_changed_file_is_fetched_again(site):
    fetch(site)
    site.content = b"newer"
    assert fetch(site) == b"newer"


@pytest.mark.parametrize("stated", [10**15, None])
def test_the_size_limit_holds_whatever_the_server_says(site, stated, monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "MAX_BYTES", 2000 if stated else 999)
    site.extra = {"Content-Length": stated}
    with raises("download_too_large"):
        fetch(site)
    assert all(path.stat().st_size < 100 for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "statuses, extra, code, detail",
    [
        ([404], {}, "download_failed", "404"),
        ([503] * 2, {}, "download_failed", "503"),
        ([302] * 40, {}, "download_failed", "redirects"),
        ([], {"Content-Type": "text/html; charset=utf-8"}, "url_is_web_page", "set.tar.gz"),
    ],
)
def test_what_is_no_download_is_refused(site, statuses, extra, code, detail):
    site.statuses, site.extra = list(statuses), extra
    with raises(code) as raised:
        fetch(site)
    assert detail in str(raised.value)
