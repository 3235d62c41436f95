"""One process drives two remote hosts, as on a pod. They share a bucket and nothing else."""

# ruff: noqa: F811
import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import ROOT, Outcome, command_line, finish, tputrain
from tests.runs import BASE, events, wait_for

HOST = """
import sys, tensorflow as tf
tf.distribute.Server({"worker": sys.argv[2:]}, "worker", int(sys.argv[1])).join()
"""
HPARAMS = (
    f"{BASE},train.epochs=4,data.augname=None,eval.every_steps=40,runtime.iterations_per_loop=2,"
    "runtime.save_checkpoints_steps=2,runtime.log_step_count_steps=20,"
    "runtime.mixed_precision=false,runtime.full_float32=false"
)
OWN = "/proc/self/cwd"  # One path, and another folder in each process.

pytestmark = pytest.mark.slow


@pytest.fixture
def drive(gcs, tmp_path_factory):
    """Starts the hosts, and gives a function that starts a driver for some commands."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        hosts = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (a, b)]
    pod = command_line(tpu=",".join(f"grpc://{host}" for host in hosts), engine="strategy")
    env = os.environ | {"TMPDIR": OWN, "XDG_CACHE_HOME": OWN, "PYTHONPATH": str(ROOT)}
    with contextlib.ExitStack() as stack:

        def python(*arguments, **pipes):
            folder = tmp_path_factory.mktemp("machine")
            process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=env, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        for index in range(2):
            python("-c", HOST, str(index), *hosts)

        def start_driver(*commands):
            lines = [json.dumps(words + pod) for words in commands]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            return python("-m", "tests.training.engines.pod_driver", *lines, **pipes)

        yield start_driver


def outcomes(driver):
    return [Outcome(*each) for each in finish(driver).json]


def download(gcs, name, folder):
    objects = gcs.objects
    for each in gcs.names(name):
        (folder / each).parent.mkdir(parents=True, exist_ok=True)
        (folder / each).write_bytes(objects[f"{name}/{each}"])
    return folder


def test_train_stop_resume_evaluate_and_export(gcs, drive, shapes, tmp_path):
    for path in (shapes / "data").iterdir():
        gcs.put(f"data/{path.name}", path.read_bytes())
    run = {"model_dir": gcs.url("run")}
    train = command_line("train", **run, data_dir=gcs.url("data"), model_name="toy")
    train += command_line(hparam_str=HPARAMS, export_dir=gcs.url("export"))

    gcs.delays = {r"POST .*model\.ckpt-0\.index": 1}  # The driver must wait for a slow host.
    driver = drive(train)
    wait_for(lambda: "model.ckpt-2.index" in gcs.names("run"), driver)
    driver.terminate()
    (stopped,) = outcomes(driver)
    assert stopped.code == 75, stopped.err

    noise = {"data_dir": "null", "hparam_str": "data.num_classes=4"}
    resumed, scored, refused = outcomes(
        drive(
            train,
            command_line("eval", **run),
            command_line("train", **noise, model_dir=gcs.url("noise"), model_name="toy"),
        )
    )
    assert resumed.json["step"] == 40 and "Going on from step" in resumed.err
    assert refused.refusal == "path_not_shared" and not gcs.names("noise")

    folder = download(gcs, "run", tmp_path / "run")
    assert events(folder)["loss/xent"] == [20, 40]
    assert events(folder / "eval")["eval/acc_top1"] == [40]
    alone = tputrain("eval", model_dir=folder, data_dir=shapes / "data").json
    for scores in (resumed.json["eval"], scored.json):
        assert scores["num_examples"] == 103 and scores["per_class"] == alone["per_class"]
        assert scores["loss"] == pytest.approx(alone["loss"], abs=1e-5)

    export = download(gcs, "export", tmp_path / "export")
    rows = tputrain("predict", shapes / "images/validation", export_dir=export).json["predictions"]
    right = [row["file"].split("/")[-2] == row["class_name"] for row in rows]
    assert sum(right) / 103 == pytest.approx(alone["acc_top1"])
