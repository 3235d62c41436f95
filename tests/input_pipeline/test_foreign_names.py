"""The class names and weights that others' records hold."""

from tests import shards
from tests.conftest import tputrain


def test_records_without_any_weight_draw_a_warning(tmp_path):
    for weight in (0.0, 0.5):
        rows = [row | {"image/class/weight": weight} for row in shards.rows([0, 1])]
        shards.write(tmp_path / f"{weight}/train.tfrecord", rows)
        outcome = tputrain("inspect", data_dir=tmp_path / str(weight))
        assert outcome.json["ok"] and ("have the weight 0" in outcome.err) == (not weight)


def test_class_names_in_records_take_an_encoding(tmp_path):
    names = ["кошка", "собака"]
    for label, row in enumerate(shards.rows([0, 1])):
        row["class_name"] = names[label].encode("cp1251")
        shards.write(tmp_path / f"train-{label}.tfrecord", [row])
    guessed = tputrain("inspect", data_dir=tmp_path)
    assert guessed.err.count("--encoding") == 1 and "'êîøêà'" in guessed.err
    assert tputrain("inspect", data_dir=tmp_path, encoding="cp1251").json["classes"] == names
    (tmp_path / "old.txt").write_text("\n".join("\ufffd" * len(name) for name in names))
    assert tputrain("inspect", data_dir=tmp_path, class_names=tmp_path / "old.txt").json["ok"]
