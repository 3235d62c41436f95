"""A step as HLO, the input of XLA. The JAX engine runs it, and preflight compiles it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from hparams import Config
from hparams.errors import UserError
from input_pipeline.datasets import Batch
from training import replicas
from training.evaluation import metrics
from training.state import TrainState
from training.step import train_step

Shape = tuple[tuple[int, ...], str]  # The dimensions, and the name of the type.


class Hlo(NamedTuple):
    """Plain data, for processes without TensorFlow.

    The program takes the replica's id, the batch's tensors and the captured ones. It gives its
    results, then the captured tensors' next values, then some of those once more.
    """

    program: bytes
    batch: tuple[Shape, ...]
    captured: tuple[Shape, ...]
    results: tuple[Shape, ...]


class Traced(NamedTuple):
    hlo: Hlo
    captured: list[tf.Variable | tf.Tensor]  # The variables, and any large constant.
    results: Any  # A nest in the shape of the step's result.

    @property
    def is_rows(self) -> list[bool]:
        """For each result of an evaluation step, whether replicas' values are joined, not added."""
        return [metrics.is_rows(name) for name in sorted(self.results)]


class UnsupportedOps(UserError):
    """The step has ops that XLA lacks, so that it runs on no TPU."""


def train(
    config: Config, num_images: int, state: TrainState, count: int, spec: Any, for_jax: bool = True
) -> Traced:
    """For one of `count` replicas. `spec` is the `element_spec` of its batches."""

    def step(replica_id: tf.Tensor, batch: Batch) -> tf.Tensor:
        replica = replicas.on_tpu(config.model, count, _marked_sum, replica_id)
        return train_step(config, num_images, state, replica, batch)

    # The optimizers' ops take a slot's bare handle, so the graph does not list the slot.
    return _trace(step, spec, for_jax, state.saved.values())


def evaluation(
    config: Config, num_examples: int, model: keras.Model, spec: Any, for_jax: bool = True
) -> Traced:
    def step(_: tf.Tensor, batch: Batch) -> dict[str, tf.Tensor]:
        return metrics.eval_step(config, num_examples, model, batch)

    return _trace(step, spec, for_jax)


def _marked_sum(x: tf.Tensor, groups: list[list[int]]) -> tf.Tensor:
    """Only TensorFlow's TPU build lowers CrossReplicaSum. This leaves a mark in its place, which
    `jax_programs` turns into the all-reduce that it would have become."""

    def mark(value: tf.Tensor) -> tf.Tensor:
        return xla.custom_call([value], "cross_replica_sum", str(groups), value.dtype, value.shape)

    return tf.custom_gradient(lambda value: (mark(value), mark))(x)


def _trace(
    step: Callable[[tf.Tensor, Batch], Any], spec: Any, for_jax: bool, known: Iterable = ()
) -> Traced:
    """Unless `for_jax`, the captured tensors are only updated in place, as TensorFlow's engines
    have it."""

    def flat_step(replica_id: tf.Tensor, *batch: tf.Tensor) -> Any:
        return step(replica_id, tf.nest.pack_sequence_as(spec, batch))

    # Shapes may stand in for tensors only if they are flat.
    arguments = tf.TensorSpec([], tf.int32), *tf.nest.flatten(spec)
    graph = tf.function(flat_step, autograph=False).get_concrete_function(*arguments)
    variables = {id(variable.handle): variable for variable in (*graph.variables, *known)}
    captured = [variables.get(id(tensor), tensor) for tensor in graph.captured_inputs]
    results = graph.structured_outputs

    @tf.function(jit_compile=True, autograph=False)
    def with_state(*tensors: tf.Tensor) -> Any:
        return graph(*tensors), [tf.convert_to_tensor(each) for each in captured if for_jax]

    try:
        program = with_state.experimental_get_compiler_ir(*arguments)("hlo_serialized")
    except (ValueError, tf.errors.OpError) as error:
        if lacking := re.findall(r"No registered '(\w+)' OpKernel", str(error)):
            raise UnsupportedOps(
                f"TPUs lack the op {', '.join(dict.fromkeys(lacking))}, as XLA does. Take "
                "it out of the model, or train on a CPU with --engine=strategy.",
                code="unsupported_ops",
            ) from error
        raise
    shapes = map(_shapes, (arguments[1:], captured, tf.nest.flatten(results)))
    return Traced(Hlo(program, *shapes), captured, results)


def _shapes(tensors: Sequence[Any]) -> tuple[Shape, ...]:
    return tuple((tuple(x.shape), np.dtype(x.dtype.as_numpy_dtype).name) for x in tensors)
