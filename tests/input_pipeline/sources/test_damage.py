"""Damaged shards: named by every command, and skipped only on request."""

import pytest

from input_pipeline.sources import findings
from tests import shards
from tests.conftest import raises, tputrain
from tests.shards import opened

LABELS = [0, 1, 2, 0, 1, 2]
TRAIN = "train-00001-of-00002"
VALIDATION = "validation-00001-of-00002"
# For each kind: a function of a shard's path and its records' offsets that damages it, the place
# that the message must name, and the number of records that stay readable.
DAMAGES = {
    "bit": (lambda p, at: shards.flip_bit(p, at[4] + 99), "Record 4 of {}", 4),
    "length": (lambda p, at: shards.flip_bit(p, at[2] + 6), "Record 2 of {}", 2),
    "cut at": (lambda p, at: shards.cut(p, at[3]), "{} ends before record 3", 3),
    "cut header": (lambda p, at: shards.cut(p, at[3] + 5), "Record 3 of {}", 3),
    "cut inside": (lambda p, at: shards.cut(p, at[5] + 99), "Record 5 of {}", 5),
    "empty": (lambda p, at: shards.cut(p, 0), "{}", 0),
    "missing": (lambda p, at: p.unlink(), "{}", 0),
}


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def damage(data):
    offsets = shards.converted(data, train=[LABELS] * 2, validation=[LABELS] * 2)

    def apply(kind, name):
        action, message, left = DAMAGES[kind]
        action(data / name, offsets[name])
        return message.format(data / name), left

    return apply


@pytest.mark.parametrize("kind", DAMAGES)
def test_inspect_and_train_name_the_damage_before_any_step(kind, damage, data, tmp_path):
    message, left = damage(kind, TRAIN)
    outcome = tputrain("inspect", data_dir=data)
    assert outcome.code == 2 and message in outcome.out
    assert f'"splits": {{"train": {6 + left}, "validation": 12}}' in outcome.out
    outcome = tputrain("train", data_dir=data, model_dir=tmp_path / "run")
    assert outcome.refusal == "damaged_shard"
    assert message in outcome.error and "data.skip_damaged=true" in outcome.error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in ("bit", "missing") else pytest.param(kind, marks=pytest.mark.slow)
        for kind in DAMAGES
    ],
)
def test_skipping_says_its_cost_and_reads_the_rest(kind, damage, data):
    _, left = damage(kind, TRAIN)
    said = tputrain("inspect", data_dir=data, hparam_str="data.skip_damaged=true").json
    assert [(p["severity"], p["kind"]) for p in said["problems"]] == [("warning", "damage")]
    assert f"{6 - left} of its 6" in said["problems"][0]["fix"]
    source = opened(data, "data.skip_damaged=true")
    assert shards.first_labels(source, source.train) == LABELS + LABELS[:left]


@pytest.mark.parametrize("kind", sorted(DAMAGES.keys() - {"cut at"}))  # Nothing states the count.
@pytest.mark.both_stacks
def test_damage_in_records_without_a_manifest(kind, damage, data):
    message, left = damage(kind, TRAIN)
    (data / "manifest.json").unlink()
    with raises("damaged_shard") as caught:
        opened(data)
    assert message in str(caught.value)
    assert opened(data, "data.skip_damaged=true").train.num_examples == 6 + left


@pytest.mark.both_stacks
def test_a_cut_gzip_file_is_named(data):
    shards.write(data / "a.tfrecord.gz", shards.rows(LABELS * 200), "GZIP")
    shards.cut(data / "a.tfrecord.gz", (data / "a.tfrecord.gz").stat().st_size // 2)
    with raises("damaged_shard") as caught:
        opened(data)
    caught.match(r"Record \d+ of .*a.tfrecord.gz")


@pytest.mark.parametrize(
    "engine",
    ["strategy", pytest.param("estimator", marks=[pytest.mark.estimator, pytest.mark.slow])],
)
def test_damage_in_data_too_large_to_scan_is_named_as_it_is_read(
    engine, damage, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(findings, "_QUICK_BYTES", 0)
    damage("bit", TRAIN)
    damage("length", VALIDATION)
    run = {"model_dir": tmp_path / "run", "engine": engine}
    training = tputrain("train", data_dir=data, **run, **shards.toy_run())
    assert training.refusal == "damaged_shard"
    # The order is shuffled, so either of the two lost records may come first.
    assert any(f"Record {index} of {data / TRAIN}" in training.error for index in (4, 5))
    run["checkpoint"] = "last"  # The only one is that of step 0.
    evaluation = tputrain("eval", **run)
    assert evaluation.refusal == "damaged_shard"
    assert f"Record 2 of {data / VALIDATION}" in evaluation.error

    skipping = tputrain("eval", **run, hparam_str="data.skip_damaged=true")
    assert skipping.json["num_examples"] == 8
    assert "skipped_damaged_records" in skipping.warnings and "4 of its 6" in skipping.err


def test_an_unfinished_conversion_is_not_taken_for_records(data):
    shards.converted(data, train=[LABELS])
    (data / "manifest.json").rename(data / "convert.json")
    with raises("unfinished_conversion"):
        opened(data)
