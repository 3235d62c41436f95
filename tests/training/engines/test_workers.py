"""Two real worker processes on loopback."""

import json
import socket

import pytest

from tests.conftest import finish, tputrain
from tests.runs import start_training, train, wait_for
from tpu_utils import checkpoints

HPARAMS = "data.augname=None,train.epochs=20,runtime.save_checkpoints_steps=10,eval.every_steps=200"


def start_workers(shapes, folder, engine="strategy", env=None, hparams=HPARAMS, **flags):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (a, b)]}
    tasks = ({"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2))
    more = {"export_dir": f"{folder}/export", "engine": engine, **flags}
    bound = {"JAX_COORDINATOR_BIND_ADDRESS": cluster["worker"][0], **(env or {})}
    return [
        start_training(
            shapes, f"{folder}/run", hparams, env=bound | {"TF_CONFIG": json.dumps(task)}, **more
        )
        for task in tasks
    ]


@pytest.mark.parametrize(
    ("engine", "kill", "device"),
    [
        pytest.param("strategy", False, "2 workers (CPU)", marks=pytest.mark.slow),
        pytest.param("strategy", True, "2 workers (CPU)", marks=pytest.mark.slow),
        pytest.param("jax", False, "2 CPU devices on 2 hosts", marks=pytest.mark.jax),
    ],
)
def test_two_workers_train_and_score_every_example_once(shapes, tmp_path, engine, kill, device):
    if kill:
        chief, other = start_workers(shapes, tmp_path)
        wait_for((tmp_path / "run/model.ckpt-20.index").exists, chief, other)
        other.kill()
        assert finish(other).code and finish(chief).code
        assert max(checkpoints.steps(str(tmp_path / "run"))) < 200
    chief, other = (finish(worker).json for worker in start_workers(shapes, tmp_path, engine))
    assert chief["step"] == 200 and chief["device"] == device
    assert chief["eval"] == other["eval"] and "export_path" not in other
    assert [path.name for path in (tmp_path / "export").iterdir()] == ["1"]
    alone = tputrain("eval", model_dir=tmp_path / "run", engine="strategy").json
    assert alone["num_examples"] == 103 and alone["per_class"] == chief["eval"]["per_class"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["strategy", pytest.param("jax", marks=pytest.mark.jax)])
def test_two_workers_fit_the_probe_that_one_fits(shapes, trained, tmp_path, engine):
    hparams = (
        "data.preprocessing=timm,train.max_steps=3"  # It crops, so it also tries without cropping.
    )
    workers = start_workers(shapes, tmp_path, engine, hparams=hparams, init_from=trained)
    chief, other = (finish(worker).json for worker in workers)
    alone = train(shapes, tmp_path / "alone", hparams, init_from=trained, engine="strategy").json
    assert chief["step"] == 3 and chief["eval"] == other["eval"]
    assert chief["probe"]["loss"] == pytest.approx(alone["probe"]["loss"], abs=1e-3)
    assert chief["probe"]["acc_top1"] > 0.5
