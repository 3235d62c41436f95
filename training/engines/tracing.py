"""Traces a step to HLO, the input of XLA. The JAX engine runs it, and preflight compiles it."""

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

Shape = tuple[tuple[int, ...], str]  # The dimensions, and the name of the dtype.


class Hlo(NamedTuple):
    """A serialised program and its shapes, which a process without TensorFlow can use.

    The program's inputs are the replica's id, the batch's tensors and the captured tensors. Its
    outputs are the step's results, then the new values of the captured tensors. XLA then repeats
    those that were assigned to, which can be ignored.
    """

    program: bytes
    batch: tuple[Shape, ...]
    captured: tuple[Shape, ...]
    results: tuple[Shape, ...]


class Traced(NamedTuple):
    hlo: Hlo
    captured: list[tf.Variable | tf.Tensor]  # The variables, and any large constant.
    results: Any  # The structure of the step's result.

    @property
    def is_rows(self) -> list[bool]:
        """For each result of an evaluation step, whether it is concatenated rather than summed."""
        return [metrics.is_rows(name) for name in sorted(self.results)]


class UnsupportedOps(UserError):
    """The step has ops that XLA lacks, so that it runs on no TPU."""


def trace_train_step(
    config: Config,
    num_images: int,
    state: TrainState,
    num_replicas: int,
    spec: Any,
    for_jax: bool = True,
) -> Traced:
    """Traces the training step of one replica. `spec` is the `element_spec` of its batches."""

    def step(replica_id: tf.Tensor, batch: Batch) -> tf.Tensor:
        replica = replicas.on_tpu(config.model, num_replicas, _placeholder_sum, replica_id)
        return train_step(config, num_images, state, replica, batch)

    # The optimizers' ops take only a slot's handle, so the graph does not list the slots itself.
    return _trace(step, spec, for_jax, extra_variables=state.saved.values())


def trace_eval_step(
    config: Config, num_examples: int, model: keras.Model, spec: Any, for_jax: bool = True
) -> Traced:
    """Traces the evaluation step of one replica. `spec` is the `element_spec` of its batches."""

    def step(_: tf.Tensor, batch: Batch) -> dict[str, tf.Tensor]:
        return metrics.eval_step(config, num_examples, model, batch)

    return _trace(step, spec, for_jax)


def _placeholder_sum(x: tf.Tensor, groups: list[list[int]]) -> tf.Tensor:
    """Stands in for CrossReplicaSum, which only TensorFlow's TPU build can lower to HLO.

    It emits a custom call, which `jax_programs` replaces with an all-reduce.
    """

    def custom_call(value: tf.Tensor) -> tf.Tensor:
        return xla.custom_call([value], "cross_replica_sum", str(groups), value.dtype, value.shape)

    @tf.custom_gradient
    def cross_replica_sum(value: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        return custom_call(value), custom_call  # The gradient is summed across replicas too.

    return cross_replica_sum(x)


def _trace(
    step: Callable[[tf.Tensor, Batch], Any],
    spec: Any,
    for_jax: bool,
    extra_variables: Iterable[tf.Variable] = (),
) -> Traced:
    """Traces `step(replica_id, batch)` to HLO.

    With `for_jax`, the program returns the new value of every captured tensor. Without it, the
    program only updates them in place, as under TensorFlow's engines.
    """

    # To get HLO from TensorSpecs, rather than from real tensors, the arguments must be flat.
    def flat_step(replica_id: tf.Tensor, *batch: tf.Tensor) -> Any:
        return step(replica_id, tf.nest.pack_sequence_as(spec, batch))

    batch_specs = tf.nest.flatten(spec)
    argument_specs = [tf.TensorSpec([], tf.int32), *batch_specs]
    function = tf.function(flat_step, autograph=False).get_concrete_function(*argument_specs)
    variables = [*function.variables, *extra_variables]
    variable_by_handle = {id(variable.handle): variable for variable in variables}
    captured = [variable_by_handle.get(id(tensor), tensor) for tensor in function.captured_inputs]
    results = function.structured_outputs

    @tf.function(jit_compile=True, autograph=False)
    def with_state(*tensors: tf.Tensor) -> Any:
        outputs = function(*tensors)
        new_values = [tf.convert_to_tensor(tensor) for tensor in captured] if for_jax else []
        return outputs, new_values

    try:
        program = with_state.experimental_get_compiler_ir(*argument_specs)("hlo_serialized")
    except (ValueError, tf.errors.OpError) as error:
        missing_ops = re.findall(r"No registered '(\w+)' OpKernel", str(error))
        if not missing_ops:
            raise
        raise UnsupportedOps(
            f"XLA, and so a TPU, cannot run the op {', '.join(dict.fromkeys(missing_ops))}. Take "
            "it out of the model, or train on a CPU with --engine=strategy.",
            code="unsupported_ops",
        ) from error
    hlo = Hlo(program, _shapes(batch_specs), _shapes(captured), _shapes(tf.nest.flatten(results)))
    return Traced(hlo, captured, results)


def _shapes(tensors: Sequence[Any]) -> tuple[Shape, ...]:
    return tuple(
        (tuple(tensor.shape), np.dtype(tensor.dtype.as_numpy_dtype).name) for tensor in tensors
    )
