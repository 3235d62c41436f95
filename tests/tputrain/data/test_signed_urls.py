"""A URL's query and password are in no message and no stored file."""

import io
import shlex
import socket
import tarfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.conftest import tputrain
from tests.tputrain.data.converting import make, picture, records
from tests.tputrain.data.following import offered
from tests.tputrain.data.test_downloads import fetch, interrupt, site  # noqa: F401

SECRET = "hush"
PHOTOS = [f"{kind}/{i}.jpg" for kind in "ab" for i in range(5)]


@pytest.fixture
def server(site, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    site.host = f"127.0.0.1:{site.server_port}"
    site.url = f"http://me:{SECRET}@{site.host}/set.tar?X-Goog-Signature={SECRET}"
    return site


def archive(*names):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name in names:
            member, content = tarfile.TarInfo(name), picture(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def run(*words, **flags):
    """With the tracebacks, and a search of all that is printed and stored."""
    outcome = tputrain(*words, "--verbose", **flags)
    assert SECRET not in outcome.out + outcome.err
    for path in (path for folder in ("data", "cache") for path in Path(folder).rglob("*")):
        assert SECRET not in str(path)
        assert path.is_dir() or SECRET.encode() not in path.read_bytes()
    return outcome


@pytest.mark.parametrize("names", [["notes.txt"], ["a/1.jpg", "a/2.jpg"], ["1.jpg", "2.jpg"]])
def test_refusals_of_the_content(server, names):
    server.content = archive(*names) if names[0].endswith("jpg") else archive()
    outcome = run("convert", input=server.url, data_dir="data")
    assert outcome.code == 2 and "set.tar" in outcome.err


def test_an_offered_command_works_once_its_placeholders_are_filled(server):
    server.content = archive(*(f"{kind}_{i}.jpg" for kind in ("cat", "dog") for i in range(5)))
    line = offered(run("convert", input=f"train={server.url}", data_dir="data"))[-1]
    assert run(*shlex.split(line)[1:]).refusal == "redacted_url"
    line = line.replace("REDACTED@", f"me:{SECRET}@").replace("REDACTED", f"sig={SECRET}")
    assert run(*shlex.split(line)[1:]).json["classes"] == ["cat", "dog"]


def test_failed_downloads(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # Nothing listens on it.
        closed = f"127.0.0.1:{unused.getsockname()[1]}"
        for url, cause in (
            (f"http://{closed}/set.tar?name=a b&sig={SECRET}", "refused"),
            (f"http://me:a/{SECRET}@{server.host}/set.tar", "not a valid address"),
            (f"http://127.0.0.1:port/set.tar?sig={SECRET}", "not a valid address"),
        ):
            outcome = run("convert", input=url, data_dir="data")
            assert outcome.refusal == "download_failed" and cause in outcome.err
        server.statuses, server.extra = [302], {"Location": f"http://{closed}/x?sig={SECRET}"}
        assert "refused" in run("convert", input=f"http://{server.host}/a", data_dir="data").err


def test_the_traceback_of_an_interrupt_between_tries(server, monkeypatch):
    def press_ctrl_c(_):
        raise KeyboardInterrupt

    server.statuses = [503]
    monkeypatch.setattr(time, "sleep", press_ctrl_c)
    outcome = run("convert", input=server.url, data_dir="data")
    assert (outcome.code, outcome.error_code) == (75, "interrupted")
    assert "During handling" not in outcome.err


@pytest.mark.parametrize(
    "line",
    [
        "convert --input=photos --labels=URL --data_dir=data",
        "convert --input=photos --data_dir=URL",
        f"convert --input=ftp://me:{SECRET}@127.0.0.1/set.tar --data_dir=data",
        "train --data_dir=URL --model_dir=data",
        "train --data_dir=photos --model_dir=data --hparam_str=train.ft_init_ckpt=URL",
        "report URL",
    ],
)
def test_no_other_flag_takes_one(server, line):
    make("photos", *PHOTOS)
    outcome = run(*line.replace("URL", server.url).split())
    assert outcome.refusal == "secret_in_url" and not server.ranges


def test_addresses_in_a_label_file(server):
    make("photos", *PHOTOS)
    signed = f"https://{server.host}/gone.jpg?sig={SECRET}"
    flags = {"input": "photos", "labels": "labels.csv", "data_dir": "data"}
    Path("labels.json").write_text(f'[["a/1.jpg", "a"], ["a/2.jpg", "a"], "{signed}"]')
    assert run("convert", **flags | {"labels": "labels.json"}).code == 2
    rows = ["file,label", *(f"{name},{name[0]}" for name in PHOTOS), f"{signed},a"]
    Path("labels.csv").write_text("\n".join(rows))
    [skipped] = run("convert", **flags).json["skipped"]
    assert skipped["path"].endswith("gone.jpg?REDACTED")


def test_addresses_as_a_parquet_files_paths(server):
    images = [
        {"bytes": picture(x), "path": f"https://{server.host}/{x}?s={SECRET}"} for x in PHOTOS
    ]
    pq.write_table(pa.table({"image": images, "label": [x[0] for x in PHOTOS]}), "set.parquet")
    run("convert", input="set.parquet", data_dir="data")
    assert len(records("data")) == len(PHOTOS)


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Date={0}&X-Amz-Signature={0}&versionId=7",
        "X-Goog-Date={0}&X-Goog-Signature={0}",
        "Expires={0}&Signature={0}&Key-Pair-Id=K",
        "sv=2024&se={0}&sp=r&sig={0}",
    ],
)
def test_a_download_goes_on_under_a_fresh_signature(server, query):
    server.url = f"http://me:1@{server.host}/set.tar?{query.format(1)}"
    interrupt(server)
    server.url = f"http://me:2@{server.host}/set.tar?{query.format(2)}"
    assert fetch(server) == server.content and server.ranges[-1] == "bytes=300-"


@pytest.mark.parametrize("query", ["id={}", "sig={}", "versionId={}&X-Amz-Signature=1"])
def test_a_query_that_may_name_the_content_is_another_download(server, query):
    server.extra = {"ETag": '"same for every file"'}
    server.url = f"http://{server.host}/get?{query.format(1)}"
    interrupt(server)
    server.url, server.content = f"http://{server.host}/get?{query.format(2)}", b"other" * 200
    assert fetch(server) == server.content and server.ranges[-1] is None


def test_a_conversion_is_done_under_any_fresh_token(server):
    server.content = archive(*PHOTOS)
    for token, is_done in (("1", False), ("2", True)):
        inputs = [f"--input=http://{server.host}/get?id={n}&key={SECRET}{token}" for n in (1, 2)]
        found = run("convert", *inputs, data_dir="data").json
        assert found["already_done"] == is_done and sum(found["splits"].values()) == 20


@pytest.mark.parametrize(
    "word", ["https://example.com/a.zip?sig=SECRET", "--seed=http://a/b?SECRET"]
)
def test_a_mistyped_command_line_shows_no_secret(word):
    outcome = tputrain("convert", word)
    assert "REDACTED" in outcome.error and "SECRET" not in outcome.out + outcome.err
