"""A faster `tf.switch_case`, in which the branches that are not taken cost nothing.

TensorFlow inlines the branches of `tf.cond` and `tf.switch_case` into one flat graph, and then
visits every node of every branch for every image. The raw `Case` op stays a function call. It also
lets a branch be traced once for the whole process, however many pipelines use it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

Branch = Callable[..., Any]  # Takes tensors, and returns a tensor or a tuple of tensors.


def switch(index: tf.Tensor, branches: Sequence[Branch], *inputs: tf.Tensor) -> Any:
    """Returns `branches[index](*inputs)`. A boolean index takes the first branch if it is False.

    A branch must get all its tensors through `inputs`, and not from an enclosing scope.
    """
    specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs)
    functions = [_trace(branch, specs) for branch in branches]
    if tf.executing_eagerly():
        # Run eagerly, the op blocks a thread, so nested switches could block all of them.
        return functions[int(index)](*inputs)

    for function in functions:
        function.add_to_graph()
    is_stateful = any(tensor.dtype == tf.resource for tensor in inputs)
    case_op = tf.raw_ops.Case if is_stateful else tf.raw_ops.StatelessCase
    output_dtypes = functions[0].output_dtypes
    outputs = case_op(
        branch_index=tf.cast(index, tf.int32),
        input=list(inputs),
        Tout=tf.nest.flatten(output_dtypes),
        branches=functions,
    )
    # The op infers no shapes. Each output gets the dimensions on which all branches agree.
    shapes_by_branch = [tf.nest.flatten(function.output_shapes) for function in functions]
    for output, *shapes in zip(outputs, *shapes_by_branch, strict=True):
        output.set_shape(functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes))
    return tf.nest.pack_sequence_as(output_dtypes, outputs)


@functools.cache
def cached_partial(function: Branch, *arguments: Any) -> Branch:
    """Like `functools.partial`, but equal arguments give the same object, which is traced once."""
    return functools.partial(function, *arguments)


@functools.cache
def _trace(branch: Branch, specs: tuple[tf.TensorSpec, ...]) -> Any:
    # In a fresh graph, since the trace would otherwise keep the device of its first caller.
    with tf.Graph().as_default():
        function = tf.function(lambda *inputs: branch(*inputs), autograph=False)
        return function.get_concrete_function(*specs)
