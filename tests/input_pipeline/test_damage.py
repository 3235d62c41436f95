"""Damaged shards: named by every command, and skipped only on request."""

import pytest

from hparams.errors import UserError
from input_pipeline.sources import findings
from tests import shards
from tests.conftest import tputrain
from tests.shards import opened

LABELS = [0, 1, 2, 0, 1, 2]
TRAIN, VALIDATION = "train-00001-of-00002", "validation-00001-of-00002"
# What is done to a shard, given where its records start; the message; the records that are left.
HARMS = {
    "bit": (lambda p, at: shards.flip_bit(p, at[4] + 99), "Record 4 of {} fails its checksum", 4),
    "length": (lambda p, at: shards.flip_bit(p, at[2] + 6), "Record 2 of {} fails its checksum", 2),
    "cut at": (lambda p, at: shards.cut(p, at[3]), "{} ends before record 3", 3),
    "cut header": (lambda p, at: shards.cut(p, at[3] + 5), "Record 3 of {} is cut short", 3),
    "cut inside": (lambda p, at: shards.cut(p, at[5] + 99), "Record 5 of {} is cut short", 5),
    "empty": (lambda p, at: shards.cut(p, 0), "{} is empty", 0),
    "missing": (lambda p, at: p.unlink(), "{} is missing", 0),
}


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def harm(data):
    offsets = shards.converted(data, train=[LABELS] * 2, validation=[LABELS] * 2)

    def apply(kind, name):
        action, message, left = HARMS[kind]
        action(data / name, offsets[name])
        return message.format(data / name), left

    return apply


@pytest.mark.parametrize("kind", HARMS)
def test_inspect_and_train_name_the_damage_before_any_step(kind, harm, data, tmp_path):
    message, left = harm(kind, TRAIN)
    outcome = tputrain("inspect", data_dir=data)
    assert outcome.code == 2 and message in outcome.out
    assert f'"splits": {{"train": {6 + left}, "validation": 12}}' in outcome.out
    error = tputrain("train", data_dir=data, model_dir=tmp_path / "run").error
    assert message in error and "data.skip_damaged=true" in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", HARMS)
def test_skipping_says_its_cost_and_reads_the_rest(kind, harm, data):
    _, left = harm(kind, TRAIN)
    said = tputrain("inspect", data_dir=data, hparam_str="data.skip_damaged=true").json
    assert [(p["severity"], p["kind"]) for p in said["problems"]] == [("warning", "damage")]
    assert f"costs {6 - left} of its 6 records" in said["problems"][0]["fix"]
    source = opened(data, "data.skip_damaged=true")
    assert shards.first_labels(source, source.train) == LABELS + LABELS[:left]


@pytest.mark.parametrize("kind", sorted(HARMS.keys() - {"cut at"}))  # Nothing states the count.
def test_damage_in_records_without_a_manifest(kind, harm, data):
    message, left = harm(kind, TRAIN)
    (data / "manifest.json").unlink()
    with pytest.raises(UserError) as caught:
        opened(data)
    assert message in str(caught.value)
    assert opened(data, "data.skip_damaged=true").train.num_examples == 6 + left


def test_a_cut_gzip_file_is_named(data):
    shards.write(data / "a.tfrecord.gz", shards.rows(LABELS * 200), "GZIP")
    shards.cut(data / "a.tfrecord.gz", (data / "a.tfrecord.gz").stat().st_size // 2)
    with pytest.raises(UserError, match=r"Record \d+ of .*a.tfrecord.gz is cut short"):
        opened(data)


@pytest.mark.parametrize(
    "engine",
    ["strategy", pytest.param("estimator", marks=[pytest.mark.estimator, pytest.mark.slow])],
)
def test_damage_in_data_too_large_to_scan_is_named_as_it_is_read(
    engine, harm, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(findings, "_QUICK_BYTES", 0)
    harm("bit", TRAIN)
    harm("length", VALIDATION)
    run = {"model_dir": tmp_path / "run", "engine": engine}
    error = tputrain("train", data_dir=data, **run, **shards.toy_run()).error
    assert f"of {data / TRAIN} is damaged" in error
    assert "Record 4 " in error or "Record 5 " in error  # The order is shuffled.
    assert f"Record 2 of {data / VALIDATION} is damaged" in tputrain("eval", **run).error

    skipping = tputrain("eval", **run, hparam_str="data.skip_damaged=true")
    assert skipping.json["num_examples"] == 8 and "costs 4 of its 6 records" in skipping.err


def test_an_unfinished_conversion_is_not_taken_for_records(data):
    shards.converted(data, train=[LABELS])
    (data / "manifest.json").rename(data / "convert.json")
    with pytest.raises(UserError, match="unfinished.*`tputrain convert` again"):
        opened(data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"a",', "", "2 class_names, and another number"),
        ('"a",', "7,", "list of strings"),
        ('"count": 6', '"count": "6"', "'6' stands where a whole number must"),
        ('"count": 6,', "", "damaged or not tputrain's"),
        ('"format_version": ', '"format_version": 9', "newer tputrain"),
        ('"c"', '"c",', "line [67]"),
        ('"count": 6', '"count": 5', "holds 6 records, but should hold 5"),
    ],
)
def test_slips_in_an_edited_manifest(data, old, new, message):
    shards.converted(data, train=[LABELS])
    path = data / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        opened(data)
