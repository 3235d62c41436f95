"""Signals, kills, damage, divergence and stalls: a run loses nothing, and goes on."""

import functools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests import shards
from tests.conftest import ROOT, finish, start, tputrain
from tests.runs import (
    BUSY_BUT_QUICK,
    assert_same,
    checkpoint,
    quick_on_strategy,
    snapshot,
    start_training,
    train,
    wait_for,
)
from tpu_utils import checkpoints
from training.monitor import Display

LONG = f"{BUSY_BUT_QUICK},train.epochs=10,runtime.save_checkpoints_steps=5"
LONG += ",runtime.keep_checkpoint_max=0"


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    @functools.cache
    def folder_of(engine):
        folder = tmp_path_factory.mktemp("unbroken")
        assert train(shapes, folder, LONG, engine=engine).json["step"] == 100
        return folder

    return folder_of


def terminate_from_step_13(display, step, readings):
    if step >= 13:
        os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.slow
@quick_on_strategy
def test_a_run_that_is_stopped_and_killed_ends_as_an_unbroken_one(
    shapes, tmp_path, engine, unbroken, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Display, "update", terminate_from_step_13)
        stopped = train(shapes, tmp_path, LONG, engine=engine)
    step = 13 if engine == "estimator" else 15  # The next loop boundary.
    assert (stopped.code, stopped.error_code) == (75, "interrupted")
    assert f"step {step} " in stopped.err

    process = start_training(shapes, tmp_path, LONG, engine=engine)
    wait_for((tmp_path / "model.ckpt-25.index").exists, process)
    process.send_signal(signal.SIGSTOP)
    second = train(shapes, tmp_path, LONG, engine=engine)
    assert second.refusal == "folder_in_use" and f"{process.pid}" in second.error
    process.kill()
    assert finish(process).code == -signal.SIGKILL and max(checkpoints.steps(str(tmp_path))) < 100

    assert train(shapes, tmp_path, LONG, engine=engine).json["step"] == 100
    assert_same(checkpoint(tmp_path), checkpoint(unbroken(engine)))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_from_outside_saves_and_exits_75(shapes, tmp_path, engine, number):
    process = start_training(shapes, tmp_path, f"{LONG},train.epochs=1000", engine=engine)
    wait_for((tmp_path / "model.ckpt-10.index").exists, process)
    process.send_signal(number)
    outcome = finish(process)
    assert outcome.code == 75 and f"step {checkpoint(tmp_path)['global_step']} is" in outcome.err


@pytest.mark.slow
def test_train_survives_20_kills(shapes, tmp_path, unbroken):
    rng, folder = random.Random(0), tmp_path / "run"
    for attempt in range(20):
        engine = "auto" if attempt % 2 else "strategy"
        process = start_training(shapes, folder, LONG, engine=engine)
        # The first kills come as the folder is set up, the rest as a checkpoint is written.
        pattern = "*" if attempt < 3 else f"model.ckpt-{5 * (attempt - 3)}[._]*"
        seen = set(folder.glob(pattern)) if attempt < 3 else set()
        wait_for(lambda: set(folder.glob(pattern)) - seen, process)  # noqa: B023
        time.sleep(rng.expovariate(300))
        process.kill()
        finish(process)
        for step in checkpoints.steps(str(folder)):
            assert checkpoints.find_damage(f"{folder}/model.ckpt-{step}") is None
    assert train(shapes, folder, LONG).json["step"] == 100
    assert_same(checkpoint(folder), checkpoint(unbroken("strategy")))
    assert not [path for path in folder.iterdir() if "partial" in path.name or "temp" in path.name]


@pytest.mark.slow
def test_export_survives_20_kills(trained, tmp_path):
    rng, flags = random.Random(0), {"model_dir": trained, "export_dir": tmp_path}
    for _ in range(20):
        seen, process = set(tmp_path.iterdir()), start("export", engine="strategy", **flags)
        wait_for(lambda: any(map(Path.is_dir, set(tmp_path.iterdir()) - seen)), process)  # noqa: B023
        time.sleep(rng.expovariate(200))
        process.kill()
        finish(process)
    assert tputrain("export", engine="strategy", **flags).json
    listings = {
        tuple(sorted(file.relative_to(version) for file in version.rglob("*")))
        for version in tmp_path.iterdir()
    }
    assert len(listings) == 1


@pytest.mark.parametrize("command", ["train", pytest.param("export", marks=pytest.mark.slow)])
@pytest.mark.both_stacks
def test_a_full_disk_leaves_nothing_that_looks_whole(trained, tmp_path, command):
    shutil.copytree(trained, tmp_path / "run")
    flags = {"model_dir": tmp_path / "run", "export_dir": tmp_path / "export"}
    flags |= {"hparam_str": "train.epochs=41", "engine": "strategy"}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limits[1]))
    try:
        outcome = tputrain(command, **flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (outcome.code, outcome.error_code) == (1, "disk_full")
    assert max(checkpoints.steps(str(tmp_path / "run"))) == 400 and not list(tmp_path.glob("*/1"))
    assert tputrain(command, **flags).json["export_path"] == str(tmp_path / "export/1")


def test_damaged_checkpoints_fall_back_to_the_one_before(shapes, tmp_path, unbroken):
    shutil.copytree(unbroken("strategy"), tmp_path, dirs_exist_ok=True)
    shards.flip_bit(tmp_path / "model.ckpt-100.data-00000-of-00001", 1000)
    shards.cut(tmp_path / "model.ckpt-95.index", 100)
    shards.cut(tmp_path / "model.ckpt-90.data-00000-of-00001", 100)
    (tmp_path / "model.ckpt-85.data-00000-of-00001").unlink()
    outcome = train(shapes, tmp_path, LONG, engine="strategy")
    assert outcome.warnings.count("damaged_checkpoint") == 4
    assert "Going on from step 80" in outcome.err
    assert_same(checkpoint(tmp_path), checkpoint(unbroken("strategy")))


@pytest.mark.estimator
@pytest.mark.slow
def test_a_checkpoint_that_estimator_saved_by_itself_is_passed_over(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    once = [lambda: checkpoints.write_state_file(f"{tmp_path}/model.ckpt-300")]
    monkeypatch.setattr(Display, "pause", lambda _: once.pop()())  # A second try would raise.
    flags = {"hparam_str": "train.epochs=41,eval.every_steps=0", "engine": "estimator"}
    assert tputrain("train", model_dir=tmp_path, **flags).json["step"] == 410


@quick_on_strategy
def test_divergence_names_step_and_rate_and_keeps_the_checkpoint(trained, tmp_path, engine):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    before = {path: value for path, value in snapshot(tmp_path).items() if "ckpt" in path.name}
    hparams = "train.epochs=50,train.lr_sched=constant,train.lr_base=1.6e31"
    outcome = tputrain("train", model_dir=tmp_path, hparam_str=hparams, engine=engine)
    assert (outcome.code, outcome.error_code) == (1, "diverged")
    assert "step 402," in outcome.err and "1e+30" in outcome.err
    assert before == {k: value for k, value in snapshot(tmp_path).items() if "ckpt" in k.name}


def test_a_fault_before_any_update_is_not_blamed_on_the_rate(shapes, tmp_path):
    outcome = train(
        shapes, tmp_path, "train.weight_decay=1e38,data.augname=None", engine="strategy"
    )
    assert (outcome.code, outcome.error_code) == (1, "initial_loss_not_finite")
    assert "at step 1," in outcome.err


def test_the_watchdog_ends_a_stalled_process():
    script = (
        "import threading\nfrom tpu_utils import guards\n"
        "with guards.watchdog(0.002, lambda: False): threading.Event().wait()"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, timeout=60)
    assert done.returncode == 1 and b"no progress for 0.002 minutes" in done.stderr


@pytest.mark.slow
def test_the_watchdog_guards_a_run(shapes, tmp_path):
    outcome = finish(start_training(shapes, tmp_path, "runtime.stall_minutes=0.001"))
    assert outcome.code == 1 and "runtime.stall_minutes" in outcome.err
