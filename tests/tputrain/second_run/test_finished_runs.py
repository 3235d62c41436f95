"""A second `train` never passes a stale result off as new."""

import re
import shlex
import shutil
import signal

import pytest
import yaml

from tests.conftest import ROOT, command_line, tputrain
from tests.runs import assert_same, checkpoint
from tests.tputrain.second_run import folders
from tests.tputrain.second_run.folders import ENGINE, contents
from tputrain import cli
from training import advice
from training.probe import features
from training.run.folder import Run


@pytest.fixture(scope="module")
def first(tmp_path_factory, trained):
    """`photos`, with some wrong labels; a finished `run` of them, and a `probe`."""
    root = tmp_path_factory.mktemp("first")
    photos = folders.draw_folder(root / "photos")
    folders.relabel(photos, "blue", "red", 6)
    assert folders.train(photos, root / "run").json
    assert folders.probe(photos, root / "probe", trained).json
    return root


@pytest.fixture
def root(first, tmp_path):
    return shutil.copytree(first, tmp_path / "copy")


def correct_labels(root):
    folders.relabel(root / "photos", "red", "blue", 6)


def as_format_4(run):
    """Rewrites a run's config as the last release stored it, in a folder that is gone."""
    stored = yaml.safe_load((run / "config.yaml").read_text())
    for name in ("run_id", "weights_id", "data_set_ids"):
        del stored[name]
    stored["data"] |= {"resize": None, "tfds_split": None}
    stored["model"]["local_pooling"] = False
    stored["runtime"] |= {"use_async_checkpointing": False, "strategy": None}
    stored["data"]["data_dir"] = "/gone/run/" + stored["data"]["data_dir"].removeprefix("./")
    (run / "config.yaml").write_text(yaml.safe_dump(stored | {"format_version": 4}))


@pytest.mark.parametrize("is_older", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_probe_is_fitted_again_after_labels_are_corrected(root, trained, is_older):
    before = folders.examples(root / "probe", "train")
    if is_older:
        as_format_4(root / "probe")
    correct_labels(root)
    result = folders.probe(root / "photos", root / "probe", trained).json
    assert not result["already_done"] and result["eval"]["acc_top1"] == 1
    assert "chose_model" not in result["eval"]
    assert folders.examples(root / "probe", "train").keys() == before.keys()
    (own_shards,) = root.glob("probe/shards/*/")
    assert folders.probe(own_shards, root / "new", trained).json
    assert_same(checkpoint(root / "probe"), checkpoint(root / "new"))
    assert_same(checkpoint(root / "probe/archive"), checkpoint(root / "new"))


def test_a_probe_of_the_same_images_is_not_fitted_again(root, trained, monkeypatch):
    monkeypatch.setattr(features, "extract", None)
    path = next(root.glob("photos/green/*"))
    path.rename(path.with_name("renamed.png"))
    moved = shutil.copytree(trained, root / "moved-weights")
    assert folders.probe(root / "photos", root / "probe", moved).json["already_done"]
    shutil.rmtree(moved)
    assert tputrain("train", model_dir=root / "probe", **ENGINE).json["already_done"]


@pytest.mark.parametrize("change", ["class", "size", "weights"])
@pytest.mark.slow
def test_a_probe_follows_whatever_it_depends_on(root, trained, change):
    weights, flags = trained, {}
    if change == "class":
        (root / "photos/green").rename(root / "photos/lime")
    elif change == "size":
        flags = {"image_size": 20}
    else:  # The same arrays, with other preprocessing.
        weights = shutil.copytree(trained, root / "edited")
        stored = yaml.safe_load((weights / "config.yaml").read_text())
        stored["model"]["normalization"] = "tf"
        (weights / "config.yaml").write_text(yaml.safe_dump(stored))
    assert not folders.probe(root / "photos", root / "probe", weights, **flags).json["already_done"]
    (own_shards,) = root.glob("probe/shards/*/")
    assert folders.probe(own_shards, root / "new", weights, **flags).json
    assert_same(checkpoint(root / "probe"), checkpoint(root / "new"))
    assert ("lime" in Run(root / "probe").read().config.data.class_names) == (change == "class")


@pytest.mark.slow
def test_a_probe_outlives_a_second_fit_that_is_stopped(root, trained, monkeypatch):
    before = tputrain("eval", model_dir=root / "probe", **ENGINE).json
    correct_labels(root)
    monkeypatch.setattr(
        advice.SpeedEstimator, "after_loop", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    assert folders.probe(root / "photos", root / "probe", trained).code == 75
    assert tputrain("eval", model_dir=root / "probe", **ENGINE).json == before


def test_a_probes_text_has_each_score_once_and_no_steps(root, trained, capsys):
    flags = {"data_dir": root / "photos", "model_dir": root / "new", "init_from": trained, **ENGINE}
    assert cli.main(command_line("train", dataset_cfg="probe", **flags)) == 0
    out, err = capsys.readouterr()
    assert len(re.findall(r"top-1 \d", out + err)) == 1 and "\r" not in err
    assert not re.search(r"(?i)step \d|raw weights|top-5", out + err)


def test_a_probe_is_not_passed_off_as_fine_tuning(root, trained):
    flags = {"data_dir": root / "photos", "init_from": trained, "epochs": 5}
    assert tputrain("train", model_dir=root / "probe", **flags).refusal == "run_is_probe"


@pytest.mark.parametrize(
    "change", ["labels", "older labels", "class", "images", "lr", "size", "weights"]
)
def test_a_finished_run_refuses_changes_and_stays_as_it_is(root, trained, change):
    flags = {"lr": {"lr": 0.5}, "size": {"image_size": 20}, "weights": {"init_from": trained}}
    if change == "older labels":
        as_format_4(root / "run")
    if change.endswith("labels"):
        correct_labels(root)
    if change == "class":
        (root / "photos/green").rename(root / "photos/lime")
    if change == "images":  # These make more steps, but at the very end of the schedule.
        folders.draw_folder(root / "photos", seed=500)
    before = contents(root / "run")
    refusal = folders.train(root / "photos", root / "run", **flags.get(change, {})).error
    assert contents(root / "run") == before
    offered = shlex.split(refusal.splitlines()[-1])
    assert {f"--model_dir={root}/run-2", f"--init_from={root}/run"} < set(offered)


@pytest.mark.slow
def test_the_offered_command_learns_the_corrected_labels(root):
    correct_labels(root)
    offered = shlex.split(folders.train(root / "photos", root / "run").error.splitlines()[-1])
    result = tputrain(*offered[1:]).json
    assert result["eval"]["acc_top1"] == 1 and result["eval"]["num_seen"] == 0


@pytest.mark.slow
def test_a_finished_run_says_that_it_did_nothing_and_goes_on_with_more_epochs(root):
    again = folders.train(root / "photos", root / "run", "train.max_steps=2").json
    assert again["already_done"] and again["step"] == 6
    assert folders.train(root / "photos", root / "run", lr=0.5).code == 2
    correct_labels(root)
    longer = folders.train(root / "photos", root / "run", epochs=3, lr=0.05).json
    assert not longer["already_done"] and longer["step"] == 9
    assert list(Run(root / "run").read().data_set_ids) == [0, 6]


def test_an_older_finished_run_is_not_taken_for_one_of_todays_labels(tmp_path):
    release = shutil.copytree(ROOT / "tests/released/format-4", tmp_path / "release")
    flags = {"data_dir": release / "data", "hparam_str": "train.max_steps=4", **ENGINE}
    outcome = tputrain("train", model_dir=release / "run", **flags)
    assert outcome.refusal == "finished_run_unknown_labels"


def test_a_new_run_adopts_no_archive_and_removes_no_folder(root):
    (root / "run/refit").mkdir()
    assert folders.train(root / "photos", root / "run").json and (root / "run/refit").exists()
    for path in root.glob("run/model.ckpt-*"):
        path.unlink()
    assert folders.train(root / "photos", root / "run").refusal == "lost_checkpoints"


@pytest.mark.slow
def test_an_unfinished_run_takes_new_labels_and_settings(root):
    assert folders.train(root / "photos", root / "new", "train.max_steps=2").json["step"] == 2
    correct_labels(root)
    assert folders.train(root / "photos", root / "new", lr=0.05).json["step"] == 6


@pytest.mark.parametrize("data", ["images", "shards"])
def test_a_run_that_would_train_further_refuses_other_initial_weights(root, trained, data):
    run = root / "run"
    data_dir = root / "photos" if data == "images" else Run(run).read().config.data.data_dir
    correct_labels(root)
    before = contents(run)
    outcome = folders.train(data_dir, run, epochs=3, init_from=trained)
    assert outcome.refusal == "other_initial_weights"
    assert contents(run) == before


@pytest.mark.slow
def test_an_unfinished_run_resumes_when_its_initial_weights_have_only_moved(root, trained):
    def train(weights, hparams=""):
        return folders.train(root / "photos", root / "new", hparams, init_from=weights)

    assert train(root / "run", "train.max_steps=2").json["step"] == 2
    assert train(trained).refusal == "other_initial_weights"
    assert train((root / "run").rename(root / "moved")).json["step"] == 6


@pytest.mark.parametrize("is_older", [False, True])
def test_a_run_that_has_moved_is_evaluated_on_its_own_shards(first, root, is_older):
    if is_older:
        as_format_4(root / "run")
    moved = (root / "run").rename(root / "moved")
    assert str(first) not in (moved / "config.yaml").read_text()
    assert Run(moved).read().config.data.data_dir.startswith(f"{moved}/")
    scores = tputrain("eval", model_dir=moved, **ENGINE).json
    assert scores == tputrain("eval", model_dir=first / "run", **ENGINE).json


def test_a_released_run_keeps_the_data_folder_that_it_named():
    data_dir = Run(ROOT / "tests/released/format-4/run").read().config.data.data_dir
    assert data_dir.endswith("/kept/data") and not data_dir.startswith(str(ROOT))
