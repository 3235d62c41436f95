"""Convolutions for a SavedModel, which are fast on a batch of one image too.

With oneDNN, such a batch is fast only if a convolution's kernel is a constant: see
`training.batch_of_one`. But a SavedModel's constants take twenty times their size in memory. So
only small kernels become constants, and the other convolutions become matrix products.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras import layers

from models.cloning import replace_layers

# Input channels times output channels. Wider kernels are in a network's last stages, whose maps
# have few patches to copy.
_MAX_CHANNEL_PAIRS_IN_CONSTANT = 256 * 256


def for_serving(model: keras.Model) -> keras.Model:
    """Returns a float32 model that computes the same result, with the weights as they are now."""
    return replace_layers(model, _serving_layer)


def _serving_layer(layer: layers.Layer) -> layers.Layer:
    # The type is compared exactly, since a subclass may compute something else.
    if type(layer) is layers.Conv2D and _is_plain(layer):
        return _ServingConv(layer)
    return layer


def _is_plain(conv: layers.Conv2D) -> bool:
    return conv.groups == 1 and conv.dilation_rate == (1, 1) and conv.data_format == "channels_last"


class _ServingConv(layers.Layer):
    def __init__(self, conv: layers.Conv2D) -> None:
        super().__init__(name=conv.name, dtype="float32")
        self._conv = conv
        _, _, in_channels, out_channels = conv.kernel.shape
        self._matrix = None
        if in_channels * out_channels > _MAX_CHANNEL_PAIRS_IN_CONSTANT:
            self._matrix = tf.Variable(tf.reshape(conv.kernel, [-1, out_channels]), trainable=False)
        else:
            self._constant = conv.kernel.numpy()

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
