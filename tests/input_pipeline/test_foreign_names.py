"""The class names and weights that others' records hold."""

from tests import shards
from tests.conftest import tputrain


def test_records_without_any_weight_draw_a_warning(tmp_path):
    for weight in (0.0, 0.5):
        rows = [row | {"image/class/weight": weight} for row in shards.rows([0, 1])]
        shards.write(tmp_path / f"{weight}/train.tfrecord", rows)
        outcome = tputrain("inspect", data_dir=tmp_path / str(weight))
        assert outcome.json["ok"] and ("have the weight 0" in outcome.err) == (not weight)
