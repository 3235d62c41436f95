"""The ways to resize. Each takes and gives uint8, rounded to the nearest level."""

from __future__ import annotations

import tensorflow as tf

from input_pipeline import cropping
from input_pipeline.branching import bound, switch

# An image with one side over this many times the other is a strip. The usual ways would enlarge
# its short side along all of its length, and a file of a hundred bytes could then fill the memory.
STRIP_ASPECT = 32
_KERNELS = {"bilinear": "triangle", "bicubic": "keyscubic"}
_KERNEL_RADIUS = 2  # Bicubic's, which is the wider.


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


def smooth_bilinear(image: tf.Tensor, size: int) -> tf.Tensor:
    """Where nothing shrinks there is nothing to antialias, and the plain kernel is far quicker."""
    shrinks = tf.reduce_max(tf.shape(image)[:2]) > size
    branches = [bound(_bilinear, size, tf.float32), bound(smooth_square, size, "bilinear")]
    return switch(shrinks, branches, image)


def smooth_square(size: int, method: str, image: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(smooth(image, [size, size], method), [size, size, 3])


def smooth(image: tf.Tensor, shape: tf.Tensor, method: str) -> tf.Tensor:
    """Pillow's `bicubic` or `bilinear`, which are antialiased."""
    shape = tf.convert_to_tensor(shape)
    height, width, _ = tf.unstack(tf.shape(image))
    is_flat_strip = (width // STRIP_ASPECT > height) & (shape[0] > height)
    branches = [bound(_height_first, method), bound(_width_first, method)]
    return switch(is_flat_strip, branches, image, shape)


def _height_first(method: str, image: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    # In float64: TensorFlow may multiply by a constant's reciprocal, and float32 would show that.
    scale = tf.cast(shape, tf.float64) / tf.cast(tf.shape(image)[:2], tf.float64)
    return _resampled(image, shape, scale, tf.zeros([2]), method)


def _width_first(method: str, image: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    resized = _height_first(method, tf.transpose(image, [1, 0, 2]), shape[::-1])
    return tf.transpose(resized, [1, 0, 2])


def smooth_window(
    image: tf.Tensor, shape: tf.Tensor, corner: tf.Tensor, size: int, method: str
) -> tf.Tensor:
    """The square at `corner` of the image resized to `shape`. Both are int64.

    The two ways differ in rounding, so only a strip takes the one that spares memory.
    """
    is_strip = tf.reduce_max(shape) // STRIP_ASPECT > tf.reduce_min(shape)
    branches = [bound(_window_of_resized, size, method), bound(_resized_window, size, method)]
    return tf.ensure_shape(switch(is_strip, branches, image, shape, corner), [size, size, 3])


def _window_of_resized(
    size: int, method: str, image: tf.Tensor, shape: tf.Tensor, corner: tf.Tensor
) -> tf.Tensor:
    resized = smooth(image, tf.cast(shape, tf.int32), method)
    return cropping.crop(resized, tf.concat([tf.cast(corner, tf.int32), [size, size]], 0))


def _resized_window(
    size: int, method: str, image: tf.Tensor, shape: tf.Tensor, corner: tf.Tensor
) -> tf.Tensor:
    """First cuts out what the filter reaches: the op's float32 cannot count far along a strip."""
    sides, corner = tf.cast(tf.shape(image)[:2], tf.float64), tf.cast(corner, tf.float64)
    scale = tf.cast(shape, tf.float64) / sides
    reach = _KERNEL_RADIUS * tf.maximum(1 / scale, 1)
    start = tf.maximum(tf.floor(corner / scale - reach), 0)
    stop = tf.minimum(tf.math.ceil((corner + size) / scale + reach), sides)
    part = cropping.crop(image, tf.cast(tf.concat([start, stop - start], 0), tf.int32))
    return _resampled(part, tf.constant([size, size]), scale, start * scale - corner, method)


def _resampled(
    image: tf.Tensor, shape: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor, method: str
) -> tf.Tensor:
    """The op behind `tf.image.resize`. A point of the image lands at `point * scale + shift`."""
    resized = tf.raw_ops.ScaleAndTranslate(
        images=tf.expand_dims(image, 0),
        size=shape,
        scale=tf.cast(scale, tf.float32),
        translation=tf.cast(shift, tf.float32),
        kernel_type=_KERNELS[method],
        antialias=True,
    )
    return _levels(tf.squeeze(resized, 0))


def within(shape: tf.Tensor, most_pixels: int) -> tf.Tensor:
    """A height and width in the proportions of `shape`, with up to that many pixels."""
    shape = tf.cast(shape, tf.float64)
    scaled = tf.floor(shape * tf.sqrt(most_pixels / tf.reduce_prod(shape)))
    return tf.cast(tf.clip_by_value(scaled, 1, most_pixels), tf.int32)


def _levels(values: tf.Tensor) -> tf.Tensor:
    return tf.saturate_cast(tf.round(values), tf.uint8)
