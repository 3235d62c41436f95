"""The report, and the diagnosis of an evaluation that sits at chance."""

import html
import json
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import yaml

from tests import shards
from tests.conftest import tputrain
from tests.runs import checkpoint, train
from tpu_utils import checkpoints
from tputrain.data.shapes import CLASSES
from tputrain.reports import figures

EMA = checkpoints.EMA_SUFFIX


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def report(folder, **flags):
    with open(tputrain("report", model_dir=folder, **flags).json["path"], encoding="utf-8") as file:
        return file.read()


def test_the_page_agrees_with_eval_and_needs_no_other_file(run):
    page = report(run)
    scores = json.loads((run / "metrics.json").read_text())["evaluations"][-1]
    assert f"<dd>{scores['acc_top1']:.1%}</dd><dt>top-1" in page and 'class="warning"' not in page
    assert "step 400" in page and "top-5" not in page  # There are four classes.
    cells = re.findall(r'<td style="--intensity[^>]*>(\d*)<', page)
    matrix = np.reshape([int(cell or 0) for cell in cells], (4, 4))
    recalls = [row["recall"] for row in scores["per_class"]]
    assert matrix.sum() == 103 and matrix.diagonal() / matrix.sum(1) == pytest.approx(recalls)
    confidences = [float(text) for text in re.findall(r"</b> ([\d.]+)%", page)]
    assert len(confidences) == min(24, 103 - matrix.trace())
    assert confidences == sorted(confidences, reverse=True)
    assert page.count("<polyline") == 12 and not re.search(r'(src|href)="(?!data:)|<script', page)
    assert f"calibration error is {scores['ece']:.1%}" in page
    assert f"<td>0</td><td>100.0%</td><td>{scores['acc_top1']:.1%}</td>" in page
    assert "of the 103 validation images" in report(run, max_images=40)


@pytest.mark.parametrize("count", [3, 1000])
def test_class_names_stay_text(tmp_path, count):
    names = ["<b>x</b>", '"><img src=x>', "=1+1", *map(str, range(count - 3))]
    shards.converted(tmp_path / "data", names, train=[[0, 1, 2] * 6], validation=[[0, 1, 2]])
    assert train(tmp_path, tmp_path / "run", "eval.every_steps=0", engine="strategy").json
    page = report(tmp_path / "run")
    assert names[0] not in page and names[1] not in page
    listed = re.findall(r"<tr><td><bdi>([^<]*)</bdi></td><td>\d+</td><td>", page)
    assert sorted(map(html.unescape, listed)) == sorted(names)
    assert ('class="heat"' in page) == (count == 1000)
    assert ('id="confused"' in page) == (count == 1000) != ('class="confusion"' in page)
    assert ("<dt>top-5" in page) == (count == 1000)


def test_flagged_classes_share_one_curve(run):
    page = report(run, flag_classes="cross,circle", max_images=40)
    table = page[page.index('id="false-alarms"') : page.index("<h2>Confidence")]
    assert table.count("<tr>") == 2 and "<bdi>circle</bdi> + <bdi>cross</bdi>" in table
    assert tputrain("report", model_dir=run, flag_classes="crss").error_code == "unknown_name"


def test_without_its_data_a_run_still_shows_its_curves(run):
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["data"]["data_dir"] = str(run / "gone")
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert tputrain("report", model_dir=run).warnings == ["no_data"]
    page = (run / "report.html").read_text("utf-8")
    assert "<polyline" in page and 'class="headline"' not in page and str(run / "gone") in page


def test_a_probe_has_no_step_weights_or_curves(run, shapes, tmp_path):
    probe = tmp_path / "probe"
    flags = {"data_dir": shapes / "data", "init_from": run, "dataset_cfg": "probe"}
    assert tputrain("train", model_dir=probe, engine="strategy", **flags).json["probe_only"]
    page = report(probe, max_images=8)
    heading = page[page.index("<h1>") : page.index("<h2>")]
    assert "linear probe · probe recipe" in heading and "<dt>top-1" in heading
    assert not re.search("step|weights|<polyline", heading)

    result = tputrain("report", probe, run, max_images=8).json
    assert [entry["scores"].get("probe") for entry in result["runs"]] == [True, None]
    comparison = (probe / "comparison.html").read_text("utf-8")
    assert re.search(r"<td>probe</td>\s*<td>step 400, EMA</td>", comparison)
    assert "interval" not in result and "no verdict" in result["verdict"]


def test_points_lie_where_the_axes_say():
    chart = figures.chart("Loss", {"training": [(0, 0.0), (150, 1.5), (390, 0.5)]})
    assert chart.x_ticks == {"0": 0, "100": 25, "200": 50, "300": 75, "400": 100}
    assert chart.lines["training"][1:] == [
        (37.5, chart.y_ticks["1.5"]),
        (97.5, chart.y_ticks["0.5"]),
    ]
    assert len(figures.confusion_image(Counter({(21_842, 0): 1}), 21_843)) < 20_000


def lagging_average(values):
    return {f"classifier/kernel{EMA}": 0 * values["classifier/kernel"]}


def stale_statistics(values):
    return {f"conv2_bn/moving_mean{suffix}": np.full(16, 1e3, np.float32) for suffix in ("", EMA)}


def shifted_labels(values):
    return {name: np.roll(value, 1, -1) for name, value in values.items() if "classifier" in name}


def blind_model(values):
    return {name: 0 * value for name, value in values.items() if "classifier" in name}


@pytest.mark.both_stacks
def test_each_mistake_comes_with_where_the_model_looked(run):
    values = checkpoint(run)
    checkpoints.save(str(run / "model.ckpt-400"), values | shifted_labels(values))
    looks = re.findall(r'src="([^"]+)" alt="Where the model looked"', report(run, max_images=32))
    assert len(set(looks)) == 24


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lagging_average, "moving average (EMA) lags"),
        (stale_statistics, "Batch norm's moving statistics"),
        (shifted_labels, "The labels differ between the splits"),
        (blind_model, "Neither the moving average nor batch norm"),
    ],
)
def test_evaluation_at_chance_is_explained(run, spoil, cause):
    values = checkpoint(run)
    checkpoints.save(str(run / "model.ckpt-400"), values | spoil(values))
    # A finished run is evaluated again by `train`.
    outcome = tputrain(
        "train" if spoil is stale_statistics else "eval", model_dir=run, engine="strategy"
    )
    assert "accuracy_at_chance" in outcome.warnings
    assert cause in outcome.json.get("eval", outcome.json)["diagnosis"]


@pytest.mark.parametrize(
    ("rows", "shares"),
    [([0.88], [4, 4, 4, 4]), pytest.param([0.88] * 40, [140, 7, 7, 6], marks=pytest.mark.slow)],
    ids=["luck", "guess"],
)
def test_a_lucky_batch_or_the_commonest_class_is_not_taken_for_learning(
    run, tmp_path, rows, shares
):
    labels = [label for label, count in enumerate(shares) for _ in range(count)]
    shards.converted(tmp_path / "data", CLASSES, train=[labels], validation=[[0, 1, 2, 3] * 8])
    values = checkpoint(run)
    checkpoints.save(str(run / "model.ckpt-400"), values | blind_model(values))
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["data"]["data_dir"], config["train"]["batch_size"] = str(tmp_path / "data"), 8
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    training = [{"step": step, "acc_top1": value} for step, value in enumerate(rows)]
    (run / "metrics.json").write_text(json.dumps({"training": training}))
    scores = tputrain("eval", model_dir=run, engine="strategy").json
    assert scores["acc_top1"] == 0.25 and "diagnosis" not in scores
