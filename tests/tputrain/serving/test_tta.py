"""Mirrored test-time augmentation, held to NumPy's mean of a plain export's answers."""

import csv
import json
import shutil
from typing import NamedTuple

import numpy as np
import pytest
import scipy.special
from PIL import Image

from tests.conftest import tputrain
from tests.runs import events, snapshot, train
from tests.tputrain.serving import formats
from tputrain.serving import runtimes

STEP = 200  # Of `trained`, which then still makes mistakes.
LOSS_ERROR = 1e-5


class Expected(NamedTuple):
    images: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray
    embeddings: np.ndarray
    plain: np.ndarray  # The probabilities without mirroring.

    def loss(self, probabilities):
        return -np.log(probabilities[np.arange(len(self.labels)), self.labels]).mean()


def export(run, folder, **flags):
    found = tputrain("export", model_dir=run, export_dir=folder, checkpoint=STEP, **flags).json
    return found, runtimes.open_version(found["export_path"])


@pytest.fixture(scope="module")
def expected(trained, shapes, tmp_path_factory):
    _, plain = export(trained, tmp_path_factory.mktemp("plain"), export_format="keras")
    files = sorted(shapes.glob("images/validation/*/*.png"))
    images = np.stack([Image.open(file).convert("RGB") for file in files])
    both_ways = images, images[:, :, ::-1]
    probabilities = [plain.run(batch)["probabilities"] for batch in both_ways]
    found = Expected(
        images,
        np.array([plain.description["class_names"].index(file.parent.name) for file in files]),
        scipy.special.softmax(np.log(probabilities).mean(0), -1),
        np.mean([plain.run(batch, "embeddings")["embeddings"] for batch in both_ways], 0),
        probabilities[0],
    )
    assert np.abs(found.probabilities - found.plain).max() > 1e-2
    assert abs(found.loss(found.probabilities) - found.loss(found.plain)) > 2 * LOSS_ERROR
    assert plain.description["tta"] is False
    return found


def assert_scores(scores, expected):
    assert scores["tta"] is True
    assert scores["acc_top1"] == np.mean(expected.probabilities.argmax(-1) == expected.labels)
    assert scores["loss"] == pytest.approx(expected.loss(expected.probabilities), abs=LOSS_ERROR)


def test_eval_averages_the_logits(trained, expected, engine):
    scores = tputrain("eval", model_dir=trained, checkpoint=STEP, engine=engine, tta=True).json
    assert_scores(scores, expected)


@pytest.mark.slow
@pytest.mark.parametrize("file_format", formats.WITH_GRAPH)
def test_every_format_mirrors_by_itself(trained, expected, file_format, tmp_path):
    result, opened = export(trained, tmp_path, export_format=file_format, tta=True)
    assert result["tta"] is opened.description["tta"] is True
    for count in (1, len(expected.images)):
        images = expected.images[:count]
        found = opened.run(images) | opened.run(images, "embeddings")
        for name in ("probabilities", "embeddings"):
            np.testing.assert_allclose(found[name], getattr(expected, name)[:count], atol=1e-4)
    assert_scores(tputrain("eval", export_dir=tmp_path, model_dir=trained).json, expected)


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["onnx", "tflite"])
def test_quantising_and_fitting_use_the_averaged_answers(trained, expected, file_format, tmp_path):
    flags = {"export_format": file_format, "quantize": "int8", "calibrate": True}
    result, opened = export(trained, tmp_path, tta=True, **flags)
    temperature = result["fitted"]["temperature"]

    def tempered(temperature):
        return scipy.special.softmax(np.log(expected.probabilities) / temperature, -1)

    losses = [expected.loss(tempered(temperature * factor)) for factor in (1, 0.8, 1.25)]
    assert losses[0] == min(losses)
    found, mirrored = (opened.run(expected.images[:, :, ::way]) for way in (1, -1))
    assert np.abs(found["probabilities"] - tempered(temperature)).mean() < 0.02
    np.testing.assert_allclose(found["probabilities"], mirrored["probabilities"], atol=1e-5)


@pytest.mark.slow
def test_the_scores_are_never_taken_for_the_runs_own(trained, expected, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    before = snapshot(run / "archive"), (run / "metrics.json").read_text()
    outcome = tputrain("eval", "--watch", model_dir=run, tta=True)
    assert outcome.json["tta"]
    assert {tag.partition("/")[0] for tag in events(run / "eval_watch")} == {"eval_tta"}
    assert (snapshot(run / "archive"), (run / "metrics.json").read_text()) == before
    assert not any("tta" in row for row in json.loads(before[1])["evaluations"])

    answers = tmp_path / "answers.csv"
    assert tputrain("eval", model_dir=run, checkpoint=STEP, tta=True, csv=answers).json
    with open(answers, encoding="utf-8-sig") as file:
        confidence = [float(row["probability"]) for row in csv.DictReader(file)]
    np.testing.assert_allclose(confidence, expected.probabilities.max(-1), atol=1e-4)

    for runs in ([run], [run, trained]):
        page = tmp_path / "page.html"
        assert tputrain("report", *runs, hparam_str="eval.tta=true", output=page, max_images=8).json
        assert page.read_text().count("with test-time augmentation") == len(runs)


def test_training_refuses_it(shapes, tmp_path):
    assert train(shapes, tmp_path / "run", "eval.tta=true").refusal == "tta_in_training"
