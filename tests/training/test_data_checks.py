"""Training data that a new run would learn little or nothing from."""

import numpy as np
import pytest

from tests import shards
from tests.conftest import raises
from training import data_checks

PIXELS = bytes(64 * 64 * 3)
SORTED = [0] * 120 + [1] * 120  # 3 MiB.


def check(folder, settings=""):
    data_checks.check(shards.config(folder, settings), shards.opened(folder))


def write(path, labels):
    shards.write(path, [{"image": PIXELS, "label": int(label)} for label in labels])


def test_weights_are_refused_only_if_all_are_0(tmp_path):
    rows = [row | {"image/class/weight": 0.0} for row in shards.rows([0, 1] * 20)]
    shards.write(tmp_path / "train-0", rows)
    with raises("all_weights_zero"):
        check(tmp_path)
    shards.write(tmp_path / "train-1", [*rows, *shards.rows([0])])  # No weight means 1.
    check(tmp_path)


def test_sorted_records_are_refused_only_if_they_would_stay_sorted(tmp_path):
    write(tmp_path / "train-0", SORTED)
    with raises("sorted_records") as raised:
        check(tmp_path, "data.shuffle_mb=1,data.cache=false")
    assert "data.shuffle_mb=3" in str(raised.value)
    check(tmp_path, "data.shuffle_mb=3,data.cache=false")
    check(tmp_path, "data.shuffle_mb=1")  # The cache holds them, and shuffles them whole.
    check(tmp_path, "data.shuffle_mb=1,data.cache=false,train.probe=only")


@pytest.mark.parametrize(
    "files",
    [
        [np.random.default_rng(0).permutation(SORTED)],
        [np.random.default_rng(0).permutation(240)],
        [SORTED[:120], SORTED[120:]],
    ],
    ids=["shuffled", "many classes", "a file to each class"],
)
def test_records_that_are_read_mixed_pass(tmp_path, files):
    for index, labels in enumerate(files):
        write(tmp_path / f"train-{index}", labels)
    check(tmp_path, "data.shuffle_mb=1,data.cache=false")
