"""Removes transparency."""

from __future__ import annotations

import tensorflow as tf


def composite_on_white(colour: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Blends an image onto a white background. Both are uint8, and `alpha` has one channel."""
    # 255 - round((255 - colour) * alpha / 255), in integers.
    darkness = tf.cast(tf.bitwise.invert(colour), tf.int32) * tf.cast(alpha, tf.int32)
    return tf.bitwise.invert(tf.cast((darkness + 127) // 255, tf.uint8))
