"""The TPU "double transpose" trick.

A TPU wants the batch to be the last axis of an image tensor. The host transposes the images to
that layout, and flattens them so that nothing reorders them on the way. The training step
transposes them back to NHWC. XLA then adds its own transpose to the TPU's layout, and those two
cancel, so the device does no work.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from hparams.image_shape import ImageShape

# In benchmarks/transpose_layouts.py this beats HWNC even at 8 images a core.
HWCN = (1, 2, 3, 0)


def on_host(images: tf.Tensor) -> tf.Tensor:
    """Transposes NHWC images to HWCN, and flattens them."""
    # That is the transpose of a matrix with a row to each image, which is faster than four axes.
    rows = tf.reshape(images, [images.shape[0], -1])
    return tf.reshape(tf.transpose(rows), [-1])


def on_device(flat: tf.Tensor, batch_size: int, shape: ImageShape) -> tf.Tensor:
    """Undoes `on_host`, and returns NHWC images."""
    nhwc_shape = (batch_size, *shape)
    transposed = tf.reshape(flat, [nhwc_shape[axis] for axis in HWCN])
    return tf.transpose(transposed, np.argsort(HWCN))
