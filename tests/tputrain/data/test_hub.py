"""`convert --input=hf://datasets/...`, with the real client and a loopback server."""

import hashlib
import http.server
import io
import json
import os
import re
import shlex
import shutil
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.conftest import finish, start, tputrain
from tests.tputrain.data import following
from tests.tputrain.data.converting import class_folders, contents, picture

SET = "hf://datasets/me/pets"
PHOTOS = {
    f"{name}/{i}.jpg": picture(f"{name}/{i}.jpg") for name in ("cat", "dog") for i in range(10)
}


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class Hub(http.server.BaseHTTPRequestHandler):
    """Has one data set. `server.revisions` holds each revision's files, by their paths."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path = urlsplit(self.path).path
        match = re.fullmatch(r"(?:/api)?/datasets/me/pets/(\w+)/([^/]+)/?(.*)", path)
        if not match:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        action, revision, name = map(unquote, match.groups())
        by_commit = {commit_of(files): files for files in self.server.revisions.values()}
        files = (self.server.revisions | by_commit).get(revision)
        if files is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "revision":
            info = {"id": "me/pets", "sha": commit_of(files)}
            return self.answer(200, {}, json.dumps(info).encode())
        if action == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": hashes[name]}
                for name, content in files.items()
            ]
            tree.append({"type": "directory", "path": "folder", "oid": "0" * 40})
            return self.answer(200, {}, json.dumps(tree).encode())
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        self.server.asked.add(name)
        headers = {"X-Repo-Commit": commit_of(files), "ETag": f'"{hashes[name]}"'}
        return self.answer(200, headers, files[name])

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.revisions, server.asked, server.token = {"main": dict(PHOTOS)}, set(), None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def convert(server, tmp_path, monkeypatch):
    """The client reads its settings on import, so each command has a process of its own."""
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    settings = {
        "HF_HOME": str(tmp_path / "hf"),
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "no_proxy": "127.0.0.1",
        "PYTHONUNBUFFERED": "1",  # Rules out a fork, in which Keras may have imported the client.
    }

    def run(*words, env=None, **flags):
        if not words:
            flags.setdefault("data_dir", tmp_path / "data")
        return finish(start("convert", *words, env=settings | (env or {}), **flags))

    return run


def stored(folder, column="file"):
    return sorted(pq.read_table(folder / "images.parquet")[column].to_pylist())


def below(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def parquet_shard(count):
    rows = [
        {"image": {"bytes": picture(i), "path": None}, "label": ["cat", "dog"][i % 2]}
        for i in range(count)
    ]
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), stream)
    return stream.getvalue()


@pytest.mark.slow
def test_a_data_set_is_read_as_its_folder_is_and_again_offline(convert, server, tmp_path):
    server.revisions["main"] |= {"README.md": b"Pets", ".gitattributes": b"*.jpg"}
    assert convert(input=SET).json
    photos = class_folders(tmp_path / "photos", cat=10, dog=10)
    assert tputrain("convert", input=photos, data_dir=tmp_path / "local").json
    expected = contents(tmp_path / "local")
    del expected["convert.json"]  # It tells the files by their times of change.
    assert expected.items() < contents(tmp_path / "data").items()

    server.asked.clear()
    assert convert(input=SET, env={"HF_HUB_OFFLINE": "1"}).json["already_done"]
    server.shutdown()
    server.server_close()
    assert convert(input=SET).json["already_done"]
    assert not server.asked
    # A part of the set must not pass for the whole.
    next((tmp_path / "hf").rglob("cat/3.jpg")).unlink()
    assert convert(input=SET, env={"HF_HUB_OFFLINE": "1"}).refusal == "download_failed"


@pytest.mark.slow
def test_an_extension_finds_a_new_commit(convert, server, tmp_path):
    assert convert(input=SET).json
    server.revisions["main"]["cat/new one.jpg"] = picture("new")
    assert convert(input=SET, extend=True).json
    assert stored(tmp_path / "data") == sorted([*PHOTOS, "cat/new one.jpg"])


def test_only_what_is_needed_is_downloaded(convert, server, tmp_path):
    wanted = below("small", PHOTOS)
    unwanted = ["small/cat/0_mask.png", "small/raw.zip", "smaller/cat/0.jpg", "large/dog/0.jpg"]
    server.revisions["v/2"] = wanted | {name: picture(name) for name in unwanted}
    outcome = convert(input=f"{SET}@v%2F2/small/", exclude=["*_mask.png", "/raw.zip"])
    assert "exclude_matches_nothing" not in outcome.warnings
    assert server.asked == wanted.keys()
    assert stored(tmp_path / "data") == sorted(PHOTOS)


@pytest.mark.slow
def test_several_inputs_name_their_records_without_the_cache(convert, server, tmp_path):
    others = {name: picture(("other", name)) for name in PHOTOS}
    server.revisions["v2"] = others
    assert convert(input=[SET, f"{SET}@v2"]).json
    expected = below("main/me/pets", PHOTOS) | below("v2/me/pets", others)
    assert stored(tmp_path / "data") == sorted(expected)


def test_an_offered_command_names_the_set_and_its_label_file(convert, server, tmp_path):
    rows = [f"{i}.jpg,{['cat', 'dog'][i % 2]}\n" for i in range(20)]
    files = {f"images/{i}.jpg": picture(i) for i in range(20)}
    server.revisions["main"] = files | {"labels.csv": "".join(["file,label\n", *rows]).encode()}
    _, _, *words = shlex.split(following.offered(convert(input=SET))[0])
    assert {f"--input={SET}", f"--labels={SET}/labels.csv"} < set(words)
    assert convert(*words).json["classes"] == ["cat", "dog"]

    flags = {"input": f"{SET}/images", "data_dir": tmp_path / "other"}
    assert convert(labels=f"{SET}/images", **flags).refusal == "no_such_file"
    assert convert(labels=f"{SET}/labels.csv", **flags).json["classes"] == ["cat", "dog"]


@pytest.mark.parametrize("folder", ["", "/default/partial-train"])
def test_a_partial_parquet_conversion_is_read_only_if_asked(convert, server, tmp_path, folder):
    shard = {"default/partial-train/0000.parquet": parquet_shard(20)}
    server.revisions["refs/convert/parquet"] = shard
    address = f"{SET}@refs/convert/parquet{folder}"
    assert convert(input=address).refusal == "incomplete_input"
    assert convert(input=address, partial=True).json
    assert stored(tmp_path / "data", "labels") == [["cat"]] * 10 + [["dog"]] * 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_read_once_it_is_named(convert, server, tmp_path, kind):
    photos = class_folders(tmp_path / "photos", cat=10, dog=10)
    archive = Path(shutil.make_archive(tmp_path / "pets", kind, photos))
    server.revisions["main"] = {f"data/{archive.name}": archive.read_bytes(), "README.md": b"Pets"}
    outcome = convert(input=SET)
    assert outcome.refusal == "no_images" and f"data/{archive.name}" in outcome.error
    assert convert(input=f"{SET}/data/{archive.name}").json
    assert stored(tmp_path / "data") == sorted(PHOTOS)


def test_a_loading_script_is_not_even_downloaded(convert, server):
    server.revisions["main"] = {"pets.py": b"raise SystemExit", "README.md": b"Pets"}
    outcome = convert(input=SET)
    assert outcome.refusal == "no_images" and f"{SET}@refs/convert/parquet" in outcome.error
    assert not server.asked


@pytest.mark.slow
def test_a_gated_set_takes_the_token(convert, server):
    server.token = "hf_test"
    outcome = convert(input=SET)
    assert outcome.refusal == "download_failed" and "HF_TOKEN" in outcome.error
    assert convert(input=SET, env={"HF_TOKEN": "hf_test"}).json


@pytest.mark.parametrize(
    "location, code",
    [
        ("hf://me/pets", "bad_hub_name"),
        ("hf://datasets/pets", "bad_hub_name"),
        ("hf://datasets/me/other", "download_failed"),
        (f"{SET}@v9", "download_failed"),
        (f"{SET}/ca", "no_such_file"),
    ],
)
def test_a_wrong_address_is_refused(convert, location, code):
    assert convert(input=location).refusal == code
