"""Kills, full disks, damage and buckets: nothing looks whole that is not, and a rerun mends it."""

import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest

from tests.cloud_storage import gcs, s3  # noqa: F401
from tests.conftest import ROOT, Outcome, raises, start, tputrain
from tests.tputrain.data.converting import class_folders, contents, picture, records
from tpu_utils import claim
from tputrain.api.requests import Convert
from tputrain.data.convert import shards
from tputrain.data.convert.pipeline import convert


@pytest.fixture
def source(tmp_path):
    return class_folders(tmp_path / "photos", a=20, b=20)


@pytest.fixture
def clean(source, tmp_path):
    convert(source, str(tmp_path / "clean"))
    return contents(tmp_path / "clean")


@pytest.mark.parametrize("kills", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_sigkill_at_random_moments(tmp_path, kills):
    source = class_folders(tmp_path / "photos", size=(96, 96), a=100, b=100)
    flags = {"num_shards": 32, "max_side": 64}
    convert(source, str(tmp_path / "clean"), Convert(**flags))
    clean, rng, unfinished = contents(tmp_path / "clean"), random.Random(1), 0
    for attempt in range(kills):
        data = tmp_path / f"data{attempt}"
        process = start("convert", input=source, data_dir=data, **flags)
        entries = rng.randrange(len(clean))  # Progress, not the clock, picks the moment.
        while process.poll() is None and not (data.exists() and len(os.listdir(data)) >= entries):
            time.sleep(0.001)
        process.send_signal(signal.SIGKILL)
        process.communicate()
        left = {name: value for name, value in contents(data).items() if name[0] != "."}
        assert left.items() <= clean.items()
        assert "manifest.json" not in left or left == clean
        unfinished += left != clean
        convert(source, str(data), Convert(**flags))
        assert contents(data) == clean
        assert "manifest.json" in left or sorted(os.listdir(data)) == sorted(clean)
    assert unfinished >= kills // 2


def test_a_full_disk_leaves_no_manifest(source, clean, tmp_path):
    data = tmp_path / "data"
    full = subprocess.run(
        [
            sys.executable,
            "-B",
            ROOT / "main.py",
            "convert",
            f"--input={source}",
            f"--data_dir={data}",
            "--json",
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
        capture_output=True,
        text=True,
    )
    outcome = Outcome(full.returncode, full.stdout, full.stderr)
    assert (outcome.code, outcome.error_code) == (1, "disk_full")
    assert "manifest.json" not in os.listdir(data) and contents(data).items() < clean.items()
    convert(source, str(data))
    assert contents(data) == clean


def test_a_rerun_mends_a_damaged_result(source, clean, tmp_path):
    data = tmp_path / "clean"
    for name, content in (("train-00003-of-00008", b"x"), ("manifest.json", b"[")):
        (data / name).write_bytes(content + clean[name][1:-1])
        assert not convert(source, str(data)).already_done
        assert contents(data) == clean


def test_a_second_writer_is_refused(source, tmp_path):
    with claim.claimed(str(tmp_path / "data")):
        outcome = tputrain("convert", input=source, data_dir=tmp_path / "data")
        assert outcome.refusal == "folder_in_use" and f"process {os.getpid()} " in outcome.error
        assert os.listdir(tmp_path / "data") == [claim.NAME]


def test_an_image_that_changes_midway_stops_the_run(source, tmp_path, monkeypatch):
    def edit_then_count(*arguments, counts=shards.counts):
        (tmp_path / "photos/a/0.jpg").write_bytes(picture("edited"))
        return counts(*arguments)

    monkeypatch.setattr(shards, "counts", edit_then_count)
    with raises("input_changed") as raised:
        convert(source, str(tmp_path / "data"))
    assert "a/0.jpg" in str(raised.value)
    assert not (tmp_path / "data/manifest.json").exists()


def test_an_upload_goes_on_where_it_stopped(source, clean, gcs):  # noqa: F811
    gcs.fail("validation-00000", status=400)
    with raises("storage_request_failed"):
        convert(source, gcs.url("data"))
    arrived = set(gcs.names("data")) - {"convert.json"}
    assert arrived and "manifest.json" not in arrived
    gcs.fail("validation-00000", status=503)
    convert(source, gcs.url("data"))
    assert gcs.objects == {f"data/{name}": content for name, content in clean.items()}
    assert all(gcs.written.count(f"data/{name}") == 1 for name in arrived)
    assert gcs.written[-1] == "data/manifest.json"
    assert convert(source, gcs.url("data")).already_done


def test_a_bucket_folder_that_is_taken_or_read_only_is_refused(source, gcs):  # noqa: F811
    gcs.put("data/theirs", b"x")
    assert (
        tputrain("convert", input=source, data_dir=gcs.url("data")).refusal == "data_dir_not_empty"
    )
    gcs.access = "read"
    outcome = tputrain("convert", input=source, data_dir=gcs.url("new"))
    assert outcome.refusal == "permission_denied" and gcs.bucket in outcome.error
    assert gcs.objects == {"data/theirs": b"x"}


def test_input_and_labels_may_be_in_a_bucket(tmp_path, gcs):  # noqa: F811
    for name in ("a.jpg", "more/b.jpg", "._a.jpg"):
        gcs.put(f"photos/{name}", picture(name))
    gcs.put("labels.csv", b"a.jpg,cat\nb.jpg,dog\n")
    convert(
        gcs.url("photos"),
        str(tmp_path / "data"),
        Convert(labels=gcs.url("labels.csv"), split="100"),
    )
    assert {name: (r.classes, r.image) for name, r in records(tmp_path / "data").items()} == {
        "a.jpg": (["cat"], picture("a.jpg")),
        "more/b.jpg": (["dog"], picture("more/b.jpg")),
    }


@pytest.mark.slow
def test_upload_to_s3(source, clean, s3):  # noqa: F811
    convert(source, s3.url("data"))
    assert s3.objects == {f"data/{name}": content for name, content in clean.items()}
    assert convert(source, s3.url("data")).already_done
