"""`eval` and `eval --watch` on a run's checkpoints."""

import shutil

import pytest

from tests.conftest import finish, start, tputrain
from tests.runs import checkpoint, events, train


@pytest.mark.slow
def test_watch_follows_a_run_from_before_its_start_to_its_end(shapes, tmp_path):
    watcher = start("eval", "--watch", model_dir=tmp_path / "run")
    assert "Waiting for a run" in watcher.stderr.readline()
    assert train(shapes, tmp_path / "run", "eval.every_steps=0", engine="strategy").json
    scores = finish(watcher).json
    assert (scores["step"], scores["num_examples"]) == (20, 103)
    assert checkpoint(tmp_path / "run/archive")["global_step"] == 20


def test_settings_for_evaluation_are_checked(trained):
    flags = {"model_dir": trained, "hparam_str": "data.augname=bogus"}
    assert tputrain("eval", **flags).refusal == "unknown_name"


def test_watch_ends_at_the_last_step(trained, tmp_path):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    outcome = tputrain("--mode=eval", use_tpu="false", model_dir=tmp_path)
    assert outcome.json["step"] == 400 and "probe" not in outcome.json
    assert f"{outcome.json['loss']:.4f}" not in outcome.err  # The result is not logged as well.
    assert events(tmp_path / "eval_watch")["eval/acc_top1"] == [400]
