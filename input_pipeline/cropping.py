"""Which part of an image is kept. A window is int32 (top, left, height, width)."""

from __future__ import annotations

import tensorflow as tf

from input_pipeline import draws

# The smallest share of the area that a training crop keeps.
LEAST_AREA = {"default": 0.05, "legacy": 0.1, "timm": 0.08, "transformers": 0.08}
CENTRE_MARGIN = 32  # Pixels of the resized image that a centre crop leaves out.


def random_window(
    family: str, least_area: float, size: int, shape: tf.Tensor, seed: tf.Tensor
) -> tf.Tensor:
    """A training crop of an image whose height and width are `shape`."""
    is_legacy = family == "legacy"
    corner, extent, _ = tf.raw_ops.StatelessSampleDistortedBoundingBox(
        image_size=tf.concat([shape, [3]], 0),
        bounding_boxes=tf.zeros([0, 0, 4]),
        min_object_covered=0.0,
        seed=draws.fork(seed, "crop"),
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(least_area, 1.0),
        max_attempts=10 if is_legacy else 100,
        use_image_if_no_bounding_boxes=True,
    )
    window = tf.concat([corner[:2], extent[:2]], 0)
    if is_legacy:
        is_whole = tf.reduce_all(tf.equal(extent[:2], shape))
        return tf.where(is_whole, centre_window(family, size, shape), window)
    return window


def whole_window(shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return tf.pad(shape, [[2, 0]])


def centre_window(family: str, size: int, shape: tf.Tensor) -> tf.Tensor:
    short_side = tf.cast(tf.reduce_min(shape), tf.int64)
    side = tf.maximum(tf.cast(short_side * size // (size + CENTRE_MARGIN), tf.int32), 1)
    corner = (shape - side + (1 if family == "legacy" else 0)) // 2
    return tf.concat([corner, [side, side]], 0)


def scaled(window: tf.Tensor, shape: tf.Tensor, new_shape: tf.Tensor) -> tf.Tensor:
    """The same part of the image, once that has been shrunk: at least a pixel, and inside it."""
    parts = tf.cast(tf.reshape(window, [2, 2]), tf.float64) * (new_shape / shape)
    corner, extent = tf.unstack(tf.cast(parts + 0.5, tf.int32))
    extent = tf.maximum(extent, 1)
    return tf.concat([tf.minimum(corner, new_shape - extent), extent], 0)


def crop(image: tf.Tensor, window: tf.Tensor) -> tf.Tensor:
    height, width, _ = tf.unstack(tf.shape(image))
    start, extent = tf.split(window * [1, 3, 1, 3], 2)
    rows = tf.slice(tf.reshape(image, [height, 3 * width]), start, extent)
    return tf.reshape(rows, [window[2], window[3], 3])
