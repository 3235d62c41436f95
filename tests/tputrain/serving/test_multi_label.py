"""A multi-label model answers with the labels that evaluation scores."""

import csv
import json
import shutil

import numpy as np
import pytest

from tests import shards
from tests.conftest import ROOT, tputrain
from tests.runs import checkpoint
from tpu_utils import checkpoints
from tputrain.serving import versions

BIAS = "classifier/bias"
KERAS = {"export_format": "keras"}  # The quickest format to write.


def run_with_logits(folder, logits):
    """A multi-label run whose model gives every image these, and -3 for any further class."""
    run = shutil.copytree(ROOT / "tests/released/format-4/run-multi", folder)
    shutil.rmtree(run / "archive", ignore_errors=True)
    step = checkpoints.steps(str(run))[-1]
    values = checkpoint(run, step)
    for name, value in values.items():
        if name.startswith("classifier/"):
            values[name] = np.zeros_like(value)
        if name.startswith(BIAS):
            values[name][:] = -3
            values[name][: len(logits)] = logits
    checkpoints.save(checkpoints.prefix(str(run), step), values)
    return run


@pytest.mark.parametrize(
    "file_format", [pytest.param("saved_model", marks=pytest.mark.slow), "keras"]
)
def test_an_export_without_thresholds_gives_every_label_above_one_half(tmp_path, file_format):
    run = run_with_logits(tmp_path / "run", [0.1, 2, -0.1])
    export = tmp_path / "export"
    assert tputrain("export", model_dir=run, export_dir=export, export_format=file_format).json
    (tmp_path / "a.jpg").write_bytes(shards.picture(0))
    (row,) = tputrain("predict", tmp_path / "a.jpg", export_dir=export).json["predictions"]
    assert [label["class"] for label in row["labels"]] == [1, 0]


@pytest.mark.parametrize(
    ("run", "data"),
    [pytest.param("run", "data", marks=pytest.mark.slow), ("run-multi", "data-multi")],
)
def test_an_export_that_does_not_record_its_loss_gets_the_same_scores(tmp_path, run, data):
    release = ROOT / "tests/released/format-4"
    assert tputrain("export", model_dir=release / run, export_dir=tmp_path, **KERAS).json
    expected = tputrain("eval", export_dir=tmp_path, data_dir=release / data).json

    path = tmp_path / "1" / versions.DESCRIPTION
    stored = json.loads(path.read_text())
    kept = ("model_name", "step", "weights", "image_size", "preprocessing", "class_names")
    path.write_text(json.dumps({"format_version": 1, **{key: stored[key] for key in kept}}))
    scores = tputrain("eval", export_dir=tmp_path, data_dir=release / data).json
    for key in ("loss", "ece", "acc_top1", "per_class"):
        assert scores[key] == expected[key]


@pytest.mark.slow
def test_an_image_that_is_rightly_given_no_label_is_no_mistake(tmp_path):
    run = run_with_logits(tmp_path / "run", [-1])
    shards.write(tmp_path / "data/validation-0", shards.rows([[0], [], [0, 1]]))
    assert tputrain("export", model_dir=run, export_dir=tmp_path / "export", **KERAS).json
    data = {"data_dir": tmp_path / "data"}
    for model in ({"model_dir": run}, {"export_dir": tmp_path / "export"}):
        assert tputrain("eval", csv=tmp_path / "answers.csv", **model, **data).json
        with open(tmp_path / "answers.csv", encoding="utf-8-sig") as file:
            assert [row["correct"] for row in csv.DictReader(file)] == ["True"] * 3
    assert tputrain("report", model_dir=run, output=tmp_path / "report.html", **data).json
    assert "There are none." in (tmp_path / "report.html").read_text("utf-8")
