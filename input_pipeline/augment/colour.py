"""The colour operations, as Pillow defines them."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from input_pipeline.branching import switch

_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)


def invert(image: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.invert(image)


def posterize(image: tf.Tensor, bits: tf.Tensor) -> tf.Tensor:
    """Keeps the top `bits` bits, and at least one."""
    mask = 256 - 2 ** (8 - tf.clip_by_value(bits, 1, 8))
    return tf.bitwise.bitwise_and(image, tf.cast(mask, tf.uint8))


def solarize(image: tf.Tensor, threshold: tf.Tensor) -> tf.Tensor:
    """Inverts the values from `threshold` up, so none if it is over 255."""
    return switch(threshold > 255, [_invert_from, _unchanged], image, threshold)


def _invert_from(image: tf.Tensor, threshold: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(image, tf.cast(image >= _byte(threshold), tf.uint8) * 255)


def _unchanged(image: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    return image


def solarize_add(image: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    """Adds `amount` to the values under 128."""
    values = tf.cast(image, tf.float32)
    added = tf.cast(values < 128, tf.float32) * tf.cast(amount, tf.float32)
    return tf.cast(tf.minimum(values + added, 255), tf.uint8)


def auto_contrast(image: tf.Tensor) -> tf.Tensor:
    """Stretches each channel to the full range."""
    rows = _float_rows(image)
    low = tf.reduce_min(tf.reshape(tf.reduce_min(rows, 0), [-1, 3]), 0)
    high = tf.reduce_max(tf.reshape(tf.reduce_max(rows, 0), [-1, 3]), 0)
    low, span = tf.where(high > low, low, 0), tf.where(high > low, high - low, 255)
    width = image.shape[1]
    # Slightly over 255, or rounding error would leave the brightest value at 254.
    rows = tf.nn.bias_add(rows, tf.tile(-low, [width])) * tf.tile(255.001 / span, [width])
    return tf.reshape(tf.cast(rows, tf.uint8), image.shape)


def equalize(image: tf.Tensor) -> tf.Tensor:
    """Flattens each channel's histogram."""
    height, width, _ = image.shape
    rows = tf.cast(tf.reshape(image, [height, -1]), tf.int32)
    bins = tf.nn.bias_add(rows, np.tile(np.array([0, 256, 512], np.int32), width))
    counts = tf.raw_ops.Bincount(arr=bins, size=3 * 256, weights=tf.zeros([0], tf.int32))
    counts = tf.reshape(counts, [3, 256])
    below = tf.cumsum(counts, 1, exclusive=True)
    step = tf.reduce_max(below * tf.sign(counts), 1, keepdims=True) // 255
    table = tf.where(step > 0, (below + step // 2) // tf.maximum(step, 1), tf.range(256))
    # The op calls memmove for each integer that it takes, but copies a half's bits directly.
    table = tf.bitcast(tf.cast(_byte(table), tf.int16), tf.half)
    looked_up = tf.gather_nd(tf.reshape(table, [-1]), tf.reshape(bins, [-1, 1]))
    return tf.reshape(tf.cast(tf.bitcast(looked_up, tf.int16), tf.uint8), image.shape)


def brightness(image: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """Like the three below, this moves the image `factor` times as far from a base: black."""
    return tf.cast(tf.minimum(tf.cast(image, tf.float32) * factor, 255), tf.uint8)


def contrast(image: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """The base is flat grey of the mean luminance."""
    rows = _float_rows(image)
    means = tf.reduce_mean(tf.reshape(tf.reduce_mean(rows, 0), [-1, 3]), 0)
    grey = tf.round(tf.reduce_sum(means * _LUMINANCE))
    return _pixels(rows * factor + grey * (1 - factor), image)


def saturation(image: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """The base is the image in grey."""
    together = math.gcd(image.shape[0] * image.shape[1], 8)  # Pixels to a row of the product.
    to_grey = np.kron(np.eye(together), np.outer(_LUMINANCE, np.ones(3))).astype(np.float32)
    blend = to_grey + factor * (np.eye(3 * together, dtype=np.float32) - to_grey)
    pixels = tf.cast(tf.reshape(image, [-1, 3 * together]), tf.float32)
    return _pixels(tf.matmul(pixels, blend), image)


def sharpness(image: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """The base is a 3 x 3 blur with weights of 1 around a 5. The outermost pixels stay."""
    rows = _float_rows(image)
    columns = rows[:-2] + rows[1:-1] + rows[2:]
    box = columns[:, :-6] + columns[:, 3:-3] + columns[:, 6:]
    detail = tf.pad(rows[1:-1, 3:-3] * 9 - box, [[1, 1], [3, 3]])  # 13 times (image - base).
    return _pixels(rows + detail * ((factor - 1) / 13), image)


def _float_rows(image: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(image, [image.shape[0], -1]), tf.float32)


def _pixels(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.cast(tf.clip_by_value(values, 0, 255), tf.uint8), like.shape)


def _byte(value: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.minimum(value, 255), tf.uint8)
