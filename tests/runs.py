"""Short runs of the toy model, and ways to compare what they leave."""

import time

import numpy as np
import pytest
import tensorflow as tf

from tests.conftest import start, tputrain

BASE = "train.batch_size=16,train.epochs=2,eval.batch_size=64,eval.cost_share=0"
# Everything that is random, or that carries state from step to step.
BUSY = (
    "data.preprocessing=default,data.augname=randaug,data.mixup_alpha=0.2,data.cutmix_alpha=0.2,"
    "model.dropout_rate=0.2,train.ema_decay=0.9,train.optimizer=rmsprop,train.gclip=1,"
    "eval.every_steps=0"
)
# RandAugment is left out, since tracing it takes most of a short run's time.
BUSY_BUT_QUICK = f"{BUSY},data.augname=None"

# In place of the `engine` fixture: the quick test takes the cheapest engine, on both stacks.
quick_on_strategy = pytest.mark.parametrize(
    "engine",
    [
        "strategy",
        pytest.param("estimator", marks=[pytest.mark.estimator, pytest.mark.slow]),
        pytest.param("jax", marks=[pytest.mark.jax, pytest.mark.slow]),
    ],
)


def flags(shapes, folder, hparams="", **more):
    """Returns the flags that train the toy model on `shapes`, into `folder`."""
    named = {"data_dir": shapes / "data", "model_dir": folder, "model_name": "toy"}
    return named | {"hparam_str": f"{BASE},{hparams}"} | more


def train(*arguments, **more):
    return tputrain("train", **flags(*arguments, **more))


def start_training(*arguments, **more):
    return start("train", **flags(*arguments, **more))


def checkpoint(folder, step=None):
    """Reads the variables of a run's checkpoint, by default its latest."""
    prefix = f"{folder}/model.ckpt-{step}" if step is not None else str(folder)
    reader = tf.train.load_checkpoint(prefix)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def assert_same(ours, theirs, tolerance=1e-5):
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        np.testing.assert_allclose(value, theirs[name], rtol=0, atol=tolerance, err_msg=name)


def snapshot(folder):
    """Maps each path under `folder` to its content, or to None if it is a folder."""
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def events(folder):
    """Maps each TensorBoard tag to the steps at which it has a value."""
    steps_by_tag = {}
    for path in sorted(folder.glob("events.out.*")):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            for value in event.summary.value:
                steps_by_tag.setdefault(value.tag, []).append(event.step)
    return steps_by_tag


def wait_for(condition, *processes):
    """Waits until `condition()` is true. Fails if one of the processes ends before that."""
    deadline = time.monotonic() + 300
    while not condition():
        for process in processes:
            assert process.poll() is None or condition(), process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)
