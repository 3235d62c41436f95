"""Faster implementations of convolutions and activations, for training on a CPU with TensorFlow.

The results are equal within float32 rounding. XLA makes such optimisations itself, so TPUs and the
JAX engine do not use these.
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

Elementwise = Callable[[tf.Tensor], tf.Tensor]

# Unless it is fused, each of these and its gradient take five or more passes over memory.
_FUSABLE_ACTIVATIONS: dict[Elementwise, Elementwise] = {
    activations.swish: lambda x: x * tf.sigmoid(x),
    activations.gelu: lambda x: x * (0.5 + 0.5 * tf.math.erf(x * 0.5**0.5)),
}
# XLA compiles again for each tensor size, which costs more than it saves on small tensors.
_MIN_ELEMENTS_TO_FUSE = 2**18


def for_cpu(model: keras.Model) -> keras.Model:
    """Returns a model that shares this one's variables, and computes the same result faster."""
    return replace_layers(model, _faster_layer)


def _faster_layer(layer: layers.Layer) -> layers.Layer:
    """Returns a faster wrapper of the layer, or the layer itself if there is none."""
    # Types are compared exactly, since a subclass may compute something else.
    if type(layer) is layers.Conv2D and _is_simple_conv(layer):
        implementation = _fast_conv
    elif type(layer) is layers.Activation and layer.activation in _FUSABLE_ACTIVATIONS:
        implementation = _fast_activation
    else:
        return layer
    if layer.compute_dtype != "float32":
        return layer
    return _FastLayer(layer, implementation)


class _FastLayer(layers.Layer):
    """Calls `implementation(layer, x)` in place of `layer(x)`, if the shape of `x` is static."""

    def __init__(
        self, layer: layers.Layer, implementation: Callable[[Any, tf.Tensor], tf.Tensor]
    ) -> None:
        super().__init__(name=layer.name, dtype="float32")
        self._layer = layer
        self._implementation = implementation

    @tf.autograph.experimental.do_not_convert
    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if x.shape.is_fully_defined():
            return self._implementation(self._layer, x)
        return self._layer(x)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self._layer.compute_output_shape(input_shape)


def _is_simple_conv(layer: layers.Conv2D) -> bool:
    return (
        layer.strides == (1, 1)
        and layer.dilation_rate == (1, 1)
        and layer.groups == 1
        and layer.data_format == "channels_last"
    )


def _fast_conv(layer: layers.Conv2D, x: tf.Tensor) -> tf.Tensor:
    """Computes a 1x1 convolution as a matrix product, and a 3x3 one by Winograd where faster."""
    kernel = tf.convert_to_tensor(layer.kernel)
    padding = 1 if layer.padding == "same" else 0
    if layer.kernel_size == (1, 1):  # oneDNN's convolution would reorder the kernel in each call.
        y = tf.reshape(x, [-1, x.shape[-1]]) @ tf.reshape(kernel, kernel.shape[2:])
        y = tf.reshape(y, [*x.shape[:-1], -1])
    elif winograd.is_faster(x, kernel, padding):
        y = winograd.conv2d(x, kernel, padding)
    else:
        return layer(x)
    if layer.use_bias:
        y = tf.nn.bias_add(y, layer.bias)
    return layer.activation(y)


def _fast_activation(layer: layers.Activation, x: tf.Tensor) -> tf.Tensor:
    if x.shape.num_elements() < _MIN_ELEMENTS_TO_FUSE:
        return layer(x)
    activation = _fuse(_FUSABLE_ACTIVATIONS[layer.activation])
    return tf.reshape(activation(tf.reshape(x, [-1])), x.shape)


@functools.cache
def _fuse(function: Elementwise) -> Elementwise:
    """Compiles a function of a vector with XLA, so that it and its gradient each take one pass."""

    def gradient(x: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
        return tf.gradients(function(x), x, upstream)[0]

    vector = tf.TensorSpec([None])
    forward = tf.function(function, [vector], autograph=False, jit_compile=True)
    backward = tf.function(gradient, [vector, vector], autograph=False, jit_compile=True)

    @tf.custom_gradient
    def fused(x: tf.Tensor) -> tuple[tf.Tensor, Elementwise]:
        return forward(x), lambda upstream: backward(x, upstream)

    return fused
