"""Stateless random numbers for augmentation.

A value depends only on an example's seed and on `purpose`, a name for what it is used for. The
name is hashed into the seed, so changing one changes the augmentation of every stored run.
"""

from __future__ import annotations

import hashlib
import struct

import tensorflow as tf


def fold_in(seed: tf.Tensor, purpose: str) -> tf.Tensor:
    """Derives an independent seed for one purpose, like `jax.random.fold_in`."""
    salt = struct.unpack("<2q", hashlib.sha256(purpose.encode()).digest()[:16])
    return tf.bitwise.bitwise_xor(seed, tf.constant(salt, tf.int64))


def integers(seed: tf.Tensor, purpose: str, limit: int, shape: tuple[int, ...] = ()) -> tf.Tensor:
    """Returns uniform integers in [0, limit)."""
    # The raw op is one kernel, where `tf.random` runs several.
    return tf.raw_ops.StatelessRandomUniformInt(
        shape=tf.constant(shape, tf.int32), seed=fold_in(seed, purpose), minval=0, maxval=limit
    )


def uniform(seed: tf.Tensor, purpose: str, shape: tuple[int, ...] = ()) -> tf.Tensor:
    """Returns uniform floats in [0, 1)."""
    return tf.raw_ops.StatelessRandomUniform(
        shape=tf.constant(shape, tf.int32), seed=fold_in(seed, purpose)
    )
