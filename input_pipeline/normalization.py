"""From pixels to a model's input. This runs on the device, so that the host sends bytes."""

from __future__ import annotations

import tensorflow as tf

# What each mode subtracts and then divides by, in grey levels.
_MODES = {
    "centered": ((128.0,) * 3, (128.0,) * 3),
    "tf": ((127.5,) * 3, (127.5,) * 3),
    "torch": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": ((103.939, 116.779, 123.68), (1.0,) * 3),  # Blue, green, red.
    "none": ((0.0,) * 3, (1.0,) * 3),
}


def normalize(pixels: tf.Tensor, mode: str) -> tf.Tensor:
    """`pixels` is float32 RGB from 0 to 255, channels last; `mode` is `model.normalization`."""
    mean, deviation = _MODES[mode]
    if mode == "caffe":
        pixels = tf.reverse(pixels, [-1])
    return (pixels - tf.constant(mean)) / tf.constant(deviation)
