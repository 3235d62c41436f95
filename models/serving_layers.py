"""Convolutions and batch norms for a SavedModel, which are fast on a batch of one image too.

With oneDNN, such a batch is fast only if a convolution's kernel is a constant: see
`training.batch_of_one`. But a SavedModel's constants take twenty times their size in memory. So
only the first kernels become constants. The other convolutions become matrix products, which is
cheap late in a network, where the maps have few patches to copy.
"""

from __future__ import annotations

import math
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from models import naming
from models.cloning import replace_layers
from models.layers import BatchNorm

_MAX_CONSTANT_WEIGHTS = 3_000_000


def for_serving(model: keras.Model) -> keras.Model:
    """Returns a float32 model that computes the same result, with the weights as they are now."""
    replacements: dict[layers.Layer, layers.Layer] = {}
    num_weights = 0
    for conv in filter(_is_plain_conv, naming.all_layers(model)):
        num_weights += math.prod(conv.kernel.shape)
        replacements[conv] = _ServingConv(conv, is_constant=num_weights <= _MAX_CONSTANT_WEIGHTS)
    for norm in filter(_is_plain_norm, naming.all_layers(model)):
        replacements[norm] = _ServingNorm(norm)
    return replace_layers(model, lambda layer: replacements.get(layer, layer))


def _is_plain_conv(layer: layers.Layer) -> bool:
    # The type is compared exactly, since a subclass may compute something else.
    return (
        type(layer) is layers.Conv2D
        and layer.built
        and layer.groups == 1
        and layer.dilation_rate == (1, 1)
        and layer.data_format == "channels_last"
    )


def _is_plain_norm(layer: layers.Layer) -> bool:
    return type(layer) is BatchNorm and layer.built and layer.axis == -1


class _ServingNorm(layers.Layer):
    """Batch norm as a product with a constant, and a bias.

    TensorFlow folds that product into a constant kernel. It can then fuse the convolution with
    the bias, a residual sum and the activation.
    """

    def __init__(self, norm: BatchNorm) -> None:
        super().__init__(name=norm.name, dtype="float32")
        gain, offset = norm.gain_and_offset(norm.moving_mean, norm.moving_variance)
        self._gain = gain.numpy()
        self._offset = offset.numpy()

    @tf.autograph.experimental.do_not_convert
    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return tf.nn.bias_add(x * self._gain, self._offset)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


class _ServingConv(layers.Layer):
    def __init__(self, conv: layers.Conv2D, is_constant: bool) -> None:
        super().__init__(name=conv.name, dtype="float32")
        self._conv = conv
        self._matrix = None
        if is_constant:
            self._constant = conv.kernel.numpy()
        else:
            self._matrix = tf.Variable(tf.reshape(conv.kernel, [-1, conv.filters]), trainable=False)

    @tf.autograph.experimental.do_not_convert
    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        conv = self._conv
        if self._matrix is None:
            y = tf.nn.conv2d(x, self._constant, conv.strides, conv.padding.upper())
        else:
            patches = _patches(x, conv)
            y = tf.reshape(patches, [-1, patches.shape[-1]]) @ self._matrix
            # A model inside a user's model may leave its height and width open.
            y = tf.reshape(y, tf.concat([tf.shape(patches)[:-1], [conv.filters]], axis=0))
        if conv.use_bias:
            y = tf.nn.bias_add(y, conv.bias)
        return conv.activation(y)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self._conv.compute_output_shape(input_shape)


def _patches(x: tf.Tensor, conv: layers.Conv2D) -> tf.Tensor:
    """Returns, at each pixel of the convolution's output, the inputs that it depends on."""
    if conv.kernel_size == (1, 1) and conv.strides == (1, 1):
        return x
    return tf.image.extract_patches(
        x,
        sizes=[1, *conv.kernel_size, 1],
        strides=[1, *conv.strides, 1],
        rates=[1, 1, 1, 1],
        padding=conv.padding.upper(),
    )
