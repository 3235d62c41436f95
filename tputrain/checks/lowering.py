"""Lowers the engines' own steps to HLO, the TPU compiler's input. Nothing is run."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from hparams import Config, overrides
from input_pipeline.input_fn import Batch, eval_dataset, train_dataset
from tpu_utils.runtime import Device
from tputrain.checks.compiler.client import MOST_REPLICAS, Compiled, Rejected, compile_hlo
from training import metrics, replicas
from training.device_settings import on_device
from training.plan import Plan
from training.state import TrainState, model_for
from training.step import train_step


class Steps:
    """A run's steps as one TPU core runs them: in its precision, and with cross-replica sums.

    The training step is the last stage's, whose images are the largest.
    """

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan = plan
        self._replicas = min(device.replicas, MOST_REPLICAS)
        self.config: Config = on_device(plan.config, device)
        self.train_batch = self.config.train.batch_size // device.replicas
        self.eval_batch = self.config.eval.batch_size // device.replicas

    @functools.cached_property
    def _state(self) -> TrainState:
        return TrainState(self.config)

    @property
    def state_bytes(self) -> int:
        """The memory that no batch size changes: weights, optimizer slots and averages."""
        return sum(v.shape.num_elements() * v.dtype.size for v in self._state.saved.values())

    def train(self, batch_size: int, passes: int) -> bytes:
        config = overrides.apply(self.config, {"train.grad_accum_steps": passes})
        state = self._state

        def step(batch: Batch) -> tf.Tensor:
            replica = replicas.on_tpu(config.model, self._replicas, _marked_sum)
            return train_step(config, self._plan.num_images, state, replica, batch)

        return _hlo(step, train_dataset(config, self._plan.source, batch_size=batch_size))

    def eval(self) -> bytes:
        config = self.config
        model = model_for(config, config.eval.isize)
        dataset = eval_dataset(config, self._plan.source, batch_size=self.eval_batch)
        count = self._plan.num_eval_images
        return _hlo(lambda batch: metrics.eval_step(config, count, model, batch), dataset)

    def compiled(self, hlo: bytes, generation: str, what: str, passes: int = 1) -> Compiled:
        found = compile_hlo(hlo, generation, self._replicas, f"Compiling {what} for {generation}")
        # The passes are a loop, whose body the compiler counts once.
        return found._replace(flops=found.flops and found.flops * passes)


def _marked_sum(x: tf.Tensor, groups: list[list[int]]) -> tf.Tensor:
    """Only TensorFlow's TPU build lowers CrossReplicaSum. This leaves a mark in its place, which
    the compiler's process turns into the all-reduce that it would have become."""

    def mark(value: tf.Tensor) -> tf.Tensor:
        return xla.custom_call([value], "cross_replica_sum", str(groups), value.dtype, value.shape)

    return tf.custom_gradient(lambda value: (mark(value), mark))(x)


def _hlo(step: Callable[[Batch], Any], dataset: tf.data.Dataset) -> bytes:
    spec = dataset.element_spec

    @tf.function(jit_compile=True, autograph=False)
    def flat_step(*tensors: tf.Tensor) -> Any:  # Shapes may stand in for tensors only if flat.
        return step(tf.nest.pack_sequence_as(spec, tensors))

    try:
        return flat_step.experimental_get_compiler_ir(*tf.nest.flatten(spec))("hlo_serialized")
    except (ValueError, tf.errors.OpError) as error:
        if lacking := re.findall(r"No registered '(\w+)' OpKernel", str(error)):
            raise Rejected(f"TPUs lack the op {', '.join(dict.fromkeys(lacking))}.") from error
        raise
