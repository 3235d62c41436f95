"""Stateless random numbers that are the same under XLA and under TensorFlow's own kernels.

Both produce the same Philox bits, but convert them to floats differently. So we convert them here.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf


def uniform(shape: Sequence[int] | tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Returns float32 values that are uniform in [0, 1)."""
    bits = tf.random.stateless_uniform(shape, seed, None, None, tf.uint32, alg="philox")
    mantissa = tf.bitwise.right_shift(bits, tf.constant(9, tf.uint32))
    return tf.cast(tf.cast(mantissa, tf.int32), tf.float32) * 2.0**-23


def normal(shape: Sequence[int] | tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Returns float32 values from the standard normal distribution."""
    # Half a step is added, because the inverse CDF is infinite at 0.
    return tf.math.ndtri(uniform(shape, seed) + 2.0**-24)
