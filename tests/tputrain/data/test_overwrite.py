"""`convert --overwrite` leaves a whole conversion at every moment, and is never offered."""

import itertools
import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

from hparams.errors import UserError
from tests.cloud_storage import gcs, s3  # noqa: F401
from tests.conftest import raises, tputrain
from tests.gcs_api import checksum
from tests.tputrain.data.converting import class_folders, contents, make, records
from tests.tputrain.data.following import offered
from tputrain.api.requests import Convert
from tputrain.data.convert import target
from tputrain.data.convert.pipeline import convert

OPTIONS = Convert(num_shards=2, overwrite=True)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """`old` and `new` are images, and `old-data` and `new-data` their conversions."""
    monkeypatch.chdir(tmp_path)
    convert(class_folders("old", a=5, b=5), "old-data", OPTIONS)
    convert(class_folders("new", c=5, d=5), "new-data", OPTIONS)


def whole_classes(files):
    """The manifest's classes, if every file that it lists has its checksum."""
    manifest = json.loads(files["manifest.json"])
    shards = [shard for split in manifest["splits"].values() for shard in split["shards"]]
    for entry in (*shards, manifest["digests"]):
        assert checksum(files[entry["name"]]) == entry["crc32c"]
    return "".join(manifest["class_names"])


def states_of_a_replacement(monkeypatch, new="new", options=OPTIONS):
    """The folder's files after each change, which is what a kill at that moment leaves."""
    states = []

    def recording(change):
        def recorded(*arguments):
            change(*arguments)
            states.append({k: x for k, x in contents("data").items() if not k.startswith(".")})

        return recorded

    with monkeypatch.context() as patch:
        patch.setattr("tputrain.data.convert.tasks.cores", lambda: 1)
        for name in ("upload", "write", "copy", "delete"):
            if change := getattr(target._LocalFolder, name, None):
                patch.setattr(target._LocalFolder, name, recording(change))
        convert(new, "data", options)
    return states


def assert_holds(other):
    """Only the table and the summary may differ, since they tell of what the folder has had."""
    found, expected = contents("data"), contents(other)
    assert found.keys() == expected.keys() and whole_classes(found) == whole_classes(expected)
    assert all(found[name] == expected[name] for name in found if "-of-" in name)
    for name in ("manifest.json", "convert.json"):
        assert json.loads(found[name])["fingerprint"] == json.loads(expected[name])["fingerprint"]


def restore(state):
    shutil.rmtree("data")
    os.mkdir("data")
    for name, content in state.items():
        Path("data", name).write_bytes(content)


def test_a_kill_at_any_moment_leaves_the_old_data_or_the_new(monkeypatch):
    shutil.copytree("old-data", "data")
    convert(class_folders("more", e=5), "data", Convert(extend=True))
    states = states_of_a_replacement(monkeypatch)
    assert [key for key, _ in itertools.groupby(map(whole_classes, states))] == ["abe", "cd"]
    for state, source in itertools.product(states, ("new", "old")):
        restore(state)
        assert len(records("data")) == 5 * len(whole_classes(state))
        convert(source, "data", OPTIONS)
        assert_holds(f"{source}-data")


def test_the_old_command_is_not_called_done_once_the_manifest_is_new(monkeypatch):
    shutil.copytree("old-data", "data")
    Path("names.json").write_text('["a", "b", "unused"]')  # It changes no shard.
    options = Convert(num_shards=2, overwrite=True, class_names="names.json")
    restore(states_of_a_replacement(monkeypatch, "old", options)[0])
    assert whole_classes(contents("data")) == "abunused"
    assert not convert("old", "data", OPTIONS).already_done
    assert_holds("old-data")


def test_a_failure_leaves_the_folder_as_it_was(monkeypatch):
    def fail(*_):
        raise UserError("It failed.", code="planted")

    before = contents("old-data")
    monkeypatch.setattr("tputrain.data.convert.write._with_table", fail)
    assert tputrain("convert", "--overwrite", input="new", data_dir="old-data").refusal == "planted"
    assert contents("old-data") == before and len(os.listdir("old-data")) == len(before)


def test_without_hard_links_and_beside_the_users_own_records(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    Path("old-data/extra-00000-of-00001").write_bytes(b"mine")
    convert("new", "old-data", OPTIONS)
    assert contents("old-data") == contents("new-data") | {"extra-00000-of-00001": b"mine"}


def in_bucket(bucket):
    return {name.removeprefix("data/"): content for name, content in bucket.objects.items()}


@pytest.mark.parametrize(
    "request_that_fails, left", [("images.parquet", "ab"), ("rewriteTo", "cd")]
)
def test_in_cloud_storage(gcs, request_that_fails, left):  # noqa: F811
    convert("old", gcs.url("data"), OPTIONS)
    gcs.fail(f"POST.*{request_that_fails}", status=400)
    with raises("storage_request_failed"):
        convert("new", gcs.url("data"), OPTIONS)
    assert whole_classes(in_bucket(gcs)) == left
    convert("new", gcs.url("data"), OPTIONS)
    assert in_bucket(gcs) == contents("new-data")
    uploads = [name for name in gcs.written if "staged" in name]
    assert len(uploads) == len(set(uploads))


@pytest.mark.slow
def test_in_s3(s3):  # noqa: F811
    convert("old", s3.url("data"), OPTIONS)
    convert("new", s3.url("data"), OPTIONS)
    assert in_bucket(s3) == contents("new-data")
    assert convert("new", s3.url("data"), OPTIONS).already_done


def doubtful():
    make("scans", *(f"{i}.jpg" for i in range(12)))
    rows = (f"{i}.jpg,{'xy'[i % 2]},p{i % 6}" for i in range(12))
    Path("scans.csv").write_text("\n".join(["file,label,site_id", *rows]))
    return ["--input=scans", "--labels=scans.csv"]


def refused():
    return [f"--input={make('flat', *(f'{x}_{i}.jpg' for x in ('cat', 'dog') for i in range(5)))}"]


@pytest.mark.parametrize("flags", [doubtful, refused])
def test_no_offered_command_loses_what_the_folder_holds(flags):
    Path("old-data-2").mkdir()
    before = records("old-data")
    outcome = tputrain("convert", *flags(), "--overwrite", data_dir="old-data/")
    assert outcome.code == 2
    for line in offered(outcome):
        assert "--overwrite" not in line
        tputrain(*shlex.split(line)[1:])
    assert before.items() <= records("old-data").items() and records("old-data-3")


def test_the_folder_offered_for_a_buckets_top_is_in_that_bucket(gcs):  # noqa: F811
    [line] = offered(tputrain("convert", *refused(), "--overwrite", data_dir=gcs.url()))
    assert f"--data_dir={gcs.url('data-2')} " in line
