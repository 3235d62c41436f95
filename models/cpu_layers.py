"""Cheaper ways for TensorFlow's CPU kernels to train stock layers, equal within float32 rounding.

XLA makes such choices itself, so TPUs and the JAX engine have no use for these.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import activations, layers

from models import winograd
from models.cloning import replace_layers

Function = Callable[[tf.Tensor], tf.Tensor]

# Each of these takes five or more passes over memory, with its gradient, unless it is fused.
_SMOOTH: dict[Function, Function] = {
    activations.swish: lambda x: x * tf.sigmoid(x),
    activations.gelu: lambda x: x * (0.5 + 0.5 * tf.math.erf(x * 0.5**0.5)),
}
_LEAST_FUSED = 2**18  # Elements. XLA compiles for each size, which smaller tensors do not repay.


def for_cpu(model: keras.Model) -> keras.Model:
    """A model that computes the same from the same variables."""
    return replace_layers(model, _substitute)


def _substitute(layer: layers.Layer) -> layers.Layer:
    kind = type(layer)  # A subclass may compute something else.
    if kind not in (layers.Activation, layers.Conv2D) or layer.compute_dtype != "float32":
        return layer
    if kind is layers.Conv2D:
        return _Substitute(layer, _convolve) if _is_plain(layer) else layer
    return _Substitute(layer, _activate) if layer.activation in _SMOOTH else layer


class _Substitute(layers.Layer):
    """Calls `compute(layer, x)` for `layer(x)`, wherever the whole shape of `x` is known."""

    def __init__(self, layer: layers.Layer, compute: Callable[[Any, tf.Tensor], tf.Tensor]) -> None:
        super().__init__(name=layer.name, dtype="float32")
        self._layer, self._compute = layer, compute

    @tf.autograph.experimental.do_not_convert
    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self._compute(self._layer, x) if x.shape.is_fully_defined() else self._layer(x)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self._layer.compute_output_shape(input_shape)


def _is_plain(layer: layers.Conv2D) -> bool:
    return (
        layer.strides == layer.dilation_rate == (1, 1)
        and layer.groups == 1
        and layer.data_format == "channels_last"
    )


def _convolve(layer: layers.Conv2D, x: tf.Tensor) -> tf.Tensor:
    kernel, padding = tf.convert_to_tensor(layer.kernel), int(layer.padding == "same")
    if layer.kernel_size == (1, 1):  # oneDNN's convolution would reorder the kernel in each call.
        y = tf.reshape(x, [-1, x.shape[-1]]) @ tf.reshape(kernel, kernel.shape[2:])
        y = tf.reshape(y, [*x.shape[:-1], -1])
    elif winograd.is_faster(x, kernel, padding):
        y = winograd.conv2d(x, kernel, padding)
    else:
        return layer(x)
    return layer.activation(tf.nn.bias_add(y, layer.bias) if layer.use_bias else y)


def _activate(layer: layers.Activation, x: tf.Tensor) -> tf.Tensor:
    if x.shape.num_elements() < _LEAST_FUSED:
        return layer(x)
    return tf.reshape(_fused(_SMOOTH[layer.activation])(tf.reshape(x, [-1])), x.shape)


@functools.cache
def _fused(function: Function) -> Function:
    """An elementwise function of a vector, in one pass over memory, and its gradient in another."""

    def gradient(x: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
        return tf.gradients(function(x), x, upstream)[0]

    vector = tf.TensorSpec([None])
    forward = tf.function(function, [vector], autograph=False, jit_compile=True)
    backward = tf.function(gradient, [vector, vector], autograph=False, jit_compile=True)
    return tf.custom_gradient(lambda x: (forward(x), lambda upstream: backward(x, upstream)))
