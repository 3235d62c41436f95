"""The best checkpoint gives way only to a better score on the same basis."""

import json
import shutil

import numpy as np
import pytest

from tests import shards
from tests.conftest import tputrain
from tpu_utils import checkpoints
from tputrain.data.shapes import CLASSES
from training.run.archive import Archive


def test_each_basis_keeps_its_own_winner(tmp_path):
    archive = Archive(str(tmp_path / "archive"))

    def offer(step, basis, metric, value):
        prefix = checkpoints.prefix(str(tmp_path), step)
        checkpoints.save(prefix, {checkpoints.STEP: np.int64(step)})
        archive.update_best(prefix, {"step": step, metric: value}, basis, metric)
        return archive.best()["step"], checkpoints.steps(archive.folder)

    assert offer(1, "a", "acc_top1", 0.9) == (1, [1])
    assert offer(2, "a", "acc_top1", 0.95) == (2, [2])
    assert offer(3, "b", "loss", 0.5) == (3, [2, 3])
    assert offer(4, "b", "loss", 0.4) == (4, [2, 4])
    assert offer(5, "a", "acc_top1", 0.5) == (2, [2, 4])
    assert offer(6, "a", "acc_top1", 0.95) == (6, [4, 6])


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        pytest.param("eval.split=train", marks=pytest.mark.slow),
        "eval.best_metric=loss",
        pytest.param("data", marks=pytest.mark.slow),
    ],
)
def test_a_resume_that_scores_otherwise_keeps_the_best_checkpoint(trained, tmp_path, change):
    run = shutil.copytree(trained, tmp_path / "run")
    before = json.loads((run / "archive/best.json").read_text())
    if change == "data":  # The same split's name and size, with other images.
        labels = [[0, 1, 2, 3] * 40], [[0, 1, 2] * 34 + [3]]
        shards.converted(tmp_path / "data", CLASSES, train=labels[0], validation=labels[1])
        change = f"data.data_dir={tmp_path / 'data'}"
    ruin = f"train.epochs=41,train.lr_sched=constant,train.lr_base=3000,{change}"
    resumed = tputrain("train", model_dir=run, hparam_str=ruin, engine="strategy").json
    assert resumed.get("last", resumed["eval"])["acc_top1"] < 0.4 < before["acc_top1"]
    assert before["step"] in checkpoints.steps(str(run / "archive"))
    if change == "eval.split=train":  # Only validation chooses.
        assert resumed["model_step"] == resumed["step"]
        return
    best = json.loads((run / "archive/best.json").read_text())
    assert best["basis"] != before["basis"]
    if change == "eval.best_metric=loss":  # It was scored again, and won again.
        assert best["step"] == resumed["model_step"] == before["step"]
