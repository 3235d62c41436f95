"""A run has one model, which validation chooses, and which every command takes."""

import json
import shutil

import numpy as np
import pytest

from hparams import make_config
from tests import shards
from tests.conftest import ROOT, tputrain
from tests.runs import checkpoint
from tests.tputrain.second_run import folders
from tests.tputrain.second_run.folders import ENGINE, SGD
from tputrain.api.results import TrainedRun
from tputrain.commands.train import describe
from training import initial
from training.evaluation import metrics
from training.monitor import Monitor
from training.run import archive
from training.run.folder import Run

RUIN = {"epochs": 1, "lr": 1}


@pytest.fixture(scope="module")
def ruined(trained, tmp_path_factory):
    """A run whose tuning ended far below its probe, and what `train` answered."""
    root = tmp_path_factory.mktemp("ruined")
    photos = folders.draw_folder(root / "photos")
    return root / "run", folders.train(photos, root / "run", SGD, init_from=trained, **RUIN).json


def test_train_reports_the_model_and_says_what_chose_it(ruined):
    _, result = ruined
    assert (result["step"], result["model_step"], result["eval"]["step"]) == (3, 1, 1)
    assert result["eval"]["loss"] == result["probe"]["loss"] < result["last"]["loss"]
    assert result["eval"]["chose_model"]
    assert "was selected on" in describe(TrainedRun.from_json(result))


def test_every_command_takes_the_model(ruined, tmp_path):
    run, result = ruined
    scores = tputrain("eval", model_dir=run, **ENGINE).json
    assert scores["loss"] == pytest.approx(result["probe"]["loss"]) and scores["chose_model"]
    last = tputrain("eval", model_dir=run, checkpoint="last", **ENGINE).json
    assert last["loss"] == pytest.approx(result["last"]["loss"]) and "chose_model" not in last

    flags = {"export_dir": tmp_path / "export", "export_format": "keras"}
    assert tputrain("export", init_from=run, checkpoint="last", **flags).json["step"] == 3
    assert tputrain("export", model_dir=run, **flags).json["step"] == 1
    (own_shards,) = run.glob("shards/*/")
    assert tputrain("eval", export_dir=tmp_path / "export", data_dir=own_shards).json["chose_model"]

    assert tputrain("report", model_dir=run, output=tmp_path / "page.html").json
    page = (tmp_path / "page.html").read_text()
    assert "on which the best checkpoint was selected" in page

    weights = initial.load(str(run)).weights
    np.testing.assert_array_equal(weights["classifier/bias"], checkpoint(run, 1)["classifier/bias"])


def test_other_images_did_not_choose_it(ruined, tmp_path):
    fresh = folders.draw_folder(tmp_path / "validation", per_class=2, seed=50)
    scores = tputrain("eval", model_dir=ruined[0], data_dir=fresh, **ENGINE).json
    assert scores["step"] == 1 and "chose_model" not in scores


@pytest.mark.slow
def test_a_resume_takes_the_last_step_and_without_validation_so_does_the_run(ruined, tmp_path):
    run = shutil.copytree(ruined[0], tmp_path / "run")
    flags = {"epochs": 2, "lr": 0, "hparam_str": "eval.every_steps=0", **ENGINE}
    assert tputrain("train", model_dir=run, **flags).json["model_step"] == 6
    assert Run(run).checkpoint().endswith("-6") and Run(run).checkpoint(1)
    kernels = [checkpoint(run, step)["classifier/kernel"] for step in (3, 6)]
    np.testing.assert_array_equal(*kernels)


@pytest.mark.slow
def test_the_last_step_competes_with_what_a_watcher_has_chosen(tmp_path, monkeypatch):
    run, begin = tmp_path / "run", Monitor.begin

    def as_a_watcher_would(monitor, until):
        scores = {"step": 0, "split": "validation", "acc_top1": 0.0}
        Run(run).archive.update_best(f"{run}/model.ckpt-0", scores, "basis", "acc_top1")
        begin(monitor, until)

    monkeypatch.setattr(Monitor, "begin", as_a_watcher_would)
    photos = folders.draw_folder(tmp_path / "photos")
    result = folders.train(photos, run, "eval.every_steps=0").json
    assert result["model_step"] == result["eval"]["step"] == 6


def test_a_test_split_chooses_nothing(trained, tmp_path):
    folders.draw_folder(tmp_path / "photos/train", per_class=8)
    folders.draw_folder(tmp_path / "photos/test", per_class=4, seed=50)
    run = tmp_path / "run"
    result = folders.train(tmp_path / "photos", run, SGD, init_from=trained, **RUIN).json
    assert result["eval"]["split"] == "test" and result["probe"]["loss"] < result["eval"]["loss"]
    assert result["model_step"] == result["eval"]["step"] == 3
    assert "chose_model" not in result["eval"] and Run(run).checkpoint("best").endswith("-3")

    flags = {"export_dir": tmp_path / "export", "export_format": "keras", "calibrate": True}
    assert tputrain("export", model_dir=run, **flags).refusal == "fitting_on_test_split"


def test_test_files_are_a_test_split_whatever_pattern_takes_them(tmp_path):
    shards.converted(tmp_path, train=[[0, 1, 2]], validation=[[0, 1]], test=[[2]])
    assert shards.opened(tmp_path, "data.splits.eval.files=test*").eval.name == "test"


@pytest.mark.parametrize("split, step", [("validation", 4), ("test", 9), ("train", 9)])
def test_an_older_runs_best_is_its_model_only_if_validation_chose_it(tmp_path, split, step):
    run = shutil.copytree(ROOT / "tests/released/format-4/run", tmp_path / "run")
    for path in run.glob("model.ckpt-4.*"):
        shutil.copy(path, run / path.name.replace("ckpt-4", "ckpt-9"))
    best = run / "archive/best.json"
    best.write_text(json.dumps(json.loads(best.read_text()) | {"split": split}))
    assert Run(run).checkpoint().endswith(f"-{step}")
    assert Run(run).checkpoint("best").endswith("-4")


def test_untrained_weights_are_no_model(tmp_path):
    run = shutil.copytree(ROOT / "tests/released/format-4/run", tmp_path / "run")
    shutil.rmtree(run / "archive")
    for path in run.glob("model.ckpt-4.*"):
        path.unlink()
    assert (
        tputrain("export", model_dir=run, export_dir=tmp_path / "a").refusal
        == "no_trained_checkpoint"
    )


def test_several_labels_are_chosen_by_mean_ap(tmp_path, monkeypatch):
    for split in ("train", "validation"):
        shards.write(tmp_path / f"data/{split}-0", shards.rows([[0, 1], [2], [1, 2], [0]] * 2))
    figures = iter([{"acc_top1": 0.1, "mean_ap": 0.9}, {"acc_top1": 0.9, "mean_ap": 0.1}])
    scores = metrics.scores
    monkeypatch.setattr(metrics, "scores", lambda *given: scores(*given) | next(figures))
    result = folders.train(tmp_path / "data", tmp_path / "run", "eval.every_steps=1").json
    assert (result["step"], result["model_step"]) == (2, 1)
    config = make_config("toy", "data.multiclass=true")
    assert archive.best_metric(config, {"mean_ap": None, "global_ap": 0.5}) == "global_ap"


def test_images_that_were_trained_on_have_no_say():
    flattered = {"acc_top1": 0.9, "without_seen": {"acc_top1": 0.5}}
    honest = {"acc_top1": 0.8, "without_seen": {"acc_top1": 0.7}}
    assert archive.ranking_score(honest, "acc_top1") > archive.ranking_score(flattered, "acc_top1")
