"""A choice between functions that costs nothing for those not taken.

TensorFlow lowers `tf.cond` and `tf.switch_case` into one flat graph, and then visits every node of
every branch for every image. The raw op stays a call. It also lets a branch be traced once for the
whole process, however many pipelines use it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

Branch = Callable[..., Any]  # From tensors to a tensor, or to a tuple of them.


def switch(index: tf.Tensor, branches: Sequence[Branch], *inputs: tf.Tensor) -> Any:
    """`branches[index](*inputs)`; False and True count as 0 and 1. Branches capture no tensor."""
    specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs)
    traced = [_trace(branch, specs) for branch in branches]
    if tf.executing_eagerly():  # The op would block a thread, and nested ones all the threads.
        return traced[int(index)](*inputs)
    for function in traced:
        function.add_to_graph()
    has_state = any(tensor.dtype == tf.resource for tensor in inputs)
    results = (tf.raw_ops.Case if has_state else tf.raw_ops.StatelessCase)(
        branch_index=tf.cast(index, tf.int32),
        input=list(inputs),
        Tout=tf.nest.flatten(traced[0].output_dtypes),
        branches=traced,
    )
    of_branches = [tf.nest.flatten(function.output_shapes) for function in traced]
    for result, *shapes in zip(results, *of_branches, strict=True):
        result.set_shape(functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes))
    return tf.nest.pack_sequence_as(traced[0].output_dtypes, results)


@functools.cache
def bound(function: Branch, *arguments: Any) -> Branch:
    """`functools.partial`, but the same object for the same arguments, so that it traces once."""
    return functools.partial(function, *arguments)


@functools.cache
def _trace(branch: Branch, specs: tuple[tf.TensorSpec, ...]) -> Any:
    with tf.Graph().as_default():  # Or the trace would keep its first caller's device.
        function = tf.function(lambda *inputs: branch(*inputs), autograph=False)
        return function.get_concrete_function(*specs)
