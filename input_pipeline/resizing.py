"""The three ways to resize. Each takes and gives uint8, rounded to the nearest level."""

from __future__ import annotations

import tensorflow as tf

from input_pipeline.branching import bound, switch


def bilinear(image: tf.Tensor, size: int) -> tf.Tensor:
    """The kernel reads floats faster than bytes, which repays the cast of a small image."""
    is_small = tf.size(image) <= 2 * 3 * size**2
    return switch(is_small, [bound(_bilinear, size, t) for t in (tf.uint8, tf.float32)], image)


def _bilinear(size: int, dtype: tf.DType, image: tf.Tensor) -> tf.Tensor:
    image = tf.cast(image, dtype)
    resized = tf.raw_ops.ResizeBilinear(
        images=tf.expand_dims(image, 0), size=[size, size], half_pixel_centers=True
    )
    return tf.reshape(tf.cast(resized + 0.5, tf.uint8), [size, size, 3])


def legacy_bicubic(image: tf.Tensor, size: int) -> tf.Tensor:
    """TensorFlow 1's, which takes a pixel's corner for its place."""
    resized = tf.raw_ops.ResizeBicubic(images=tf.expand_dims(image, 0), size=[size, size])
    return tf.reshape(_levels(resized), [size, size, 3])


def smooth(image: tf.Tensor, shape: tf.Tensor, method: str) -> tf.Tensor:
    """Pillow's `bicubic` or `bilinear`, which are antialiased."""
    return _levels(tf.image.resize(image, shape, method, antialias=True))


def within(shape: tf.Tensor, most_pixels: int) -> tf.Tensor:
    """A height and width in the proportions of `shape`, with up to that many pixels."""
    shape = tf.cast(shape, tf.float64)
    scaled = tf.floor(shape * tf.sqrt(most_pixels / tf.reduce_prod(shape)))
    return tf.cast(tf.clip_by_value(scaled, 1, most_pixels), tf.int32)


def _levels(values: tf.Tensor) -> tf.Tensor:
    return tf.saturate_cast(tf.round(values), tf.uint8)
