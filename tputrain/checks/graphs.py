"""Checks that TensorFlow can make: one step on this CPU, and TPUEstimator's graphs."""

from __future__ import annotations

import dataclasses
import importlib.util
import math
from collections.abc import Iterator

import tensorflow as tf

from hparams import overrides
from input_pipeline.datasets import train_dataset
from tpu_utils import checkpoints
from tpu_utils.runtime import Device
from tputrain.checks.checks import Check
from tputrain.checks.lowering import for_probe
from training import initial
from training.device_settings import on_device
from training.plan import Plan
from training.replicas import Replica
from training.run.folder import Run
from training.state import READINGS, check_one_model
from training.step import train_step

_CPU_BATCH = 8  # A TPU core's batch could exhaust a laptop's memory.
_MOST_HOSTS = 4  # More only repeat the input's part of the graph, at seconds each.


def cpu_step(plan: Plan, device: Device, run: Run | None) -> Iterator[Check]:
    """Starts from the weights that the run would start from."""
    train = plan.config.train
    passes = train.grad_accum_steps
    wanted = min(train.batch_size // device.replicas, _CPU_BATCH)
    size = max(math.ceil(wanted / passes), 2) * passes  # Never one: see training/lone_images.py.
    config = overrides.apply(plan.config, {"runtime.mixed_precision": False})
    config = on_device(config, Device("strategy"))
    check_one_model(config, plan.image_sizes)
    state = initial.state(config, plan.weights)
    if run and run.has_trained():
        checkpoint = run.checkpoint("last")
        checkpoints.check_fit(checkpoint, state.saved)
        checkpoints.restore(checkpoint, state.saved)
    number = int(state.step) + 1
    step = tf.function(
        lambda batch: train_step(config, plan.num_images, state, Replica(), batch), autograph=False
    )
    readings = step(next(iter(train_dataset(config, plan.source, batch_size=size))))
    loss = readings[READINGS.index("loss/xent")]
    detail = f"Step {number:,}, on {size} real images in float32, gave a loss of {loss:.3g}"
    if state.diverged_at < 0:
        yield Check("CPU step", "passed", f"{detail}.")
    else:
        fix = "Check the model, its initial weights and the examples' weights."
        yield Check("CPU step", "failed", f"{detail}, and not all of its results are finite.", fix)


def estimator_graphs(plan: Plan, device: Device) -> Iterator[Check]:
    if device.engine != "estimator":
        return
    if not importlib.util.find_spec("tensorflow_estimator") or not tf.__version__.startswith(
        "2.15"
    ):
        detail = f"The TPU will run TPUEstimator, which TensorFlow {tf.__version__} lacks."
        yield Check("TPU graph", "skipped", detail, "Run preflight on TensorFlow 2.15.")
        return
    from tputrain.checks import tpu_graph

    hosts = min(device.hosts, _MOST_HOSTS)
    part = dataclasses.replace(
        device, hosts=hosts, replicas=device.replicas // device.hosts * hosts
    )
    batches = {
        name: overrides.get(plan.config, name) // device.replicas * part.replicas
        for name in ("train.batch_size", "eval.batch_size")
    }
    config = overrides.apply(on_device(plan.config, device), batches, {"train.stages": 0})
    modes = ["train", "eval"] if plan.evaluates else ["train"]
    for mode in modes:
        tpu_graph.build(config, plan.source, part, mode)
    if config.train.probe:
        tpu_graph.build(config, for_probe(plan.source), part, "eval")
    which = f"{hosts} of the {device.hosts}" if hosts < device.hosts else hosts
    detail = f"TPUEstimator built {' and '.join(modes)} for {which} host(s), {part.replicas} cores."
    yield Check("TPU graph", "passed", detail)
