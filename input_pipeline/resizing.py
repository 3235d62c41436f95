"""Resizes uint8 RGB images. Results are rounded to the nearest uint8 value.

A `size` is a (height, width) that is known when the graph is built.
"""

from __future__ import annotations

import math

import tensorflow as tf

from input_pipeline import cropping
from input_pipeline.branching import cached_partial, switch

Size = tuple[int, int]

# A strip is an image with one side more than this many times the other. Resizing it in the usual
# way enlarges the short side along the whole length, so a file of 100 bytes could fill the memory.
STRIP_ASPECT = 32
_KERNELS = {"bilinear": "triangle", "bicubic": "keyscubic"}
_MAX_AREA_RATIO_TO_CAST = 5
_MAX_KERNEL_RADIUS = 2  # That of the bicubic kernel.


def bilinear(image: tf.Tensor, size: Size) -> tf.Tensor:
    """Resizes bilinearly and without antialiasing."""
    # The op reads floats faster than bytes. For a small image, that is worth a cast.
    is_small = tf.size(image) <= _MAX_AREA_RATIO_TO_CAST * 3 * math.prod(size)
    branches = [
        cached_partial(_bilinear, size, tf.uint8),
        cached_partial(_bilinear, size, tf.float32),
    ]
    return switch(is_small, branches, image)


def _bilinear(size: Size, input_dtype: tf.DType, image: tf.Tensor) -> tf.Tensor:
    image = tf.cast(image, input_dtype)
    resized = tf.raw_ops.ResizeBilinear(
        images=tf.expand_dims(image, 0), size=size, half_pixel_centers=True
    )
    return tf.reshape(tf.cast(resized + 0.5, tf.uint8), [*size, 3])


def legacy_bicubic(image: tf.Tensor, size: Size) -> tf.Tensor:
    """Resizes as TensorFlow 1 did: bicubic, without half-pixel centres."""
    resized = tf.raw_ops.ResizeBicubic(images=tf.expand_dims(image, 0), size=size)
    return tf.reshape(_round_to_uint8(resized), [*size, 3])


def antialiased_bilinear(image: tf.Tensor, size: Size) -> tf.Tensor:
    """Resizes bilinearly and with antialiasing."""
    # Upscaling needs no antialiasing, and the plain op is much faster.
    is_downscaling = tf.reduce_any(tf.shape(image)[:2] > size)
    branches = [
        cached_partial(_bilinear, size, tf.float32),
        cached_partial(antialiased_to_size, size, "bilinear"),
    ]
    return switch(is_downscaling, branches, image)


def antialiased_to_size(size: Size, method: str, image: tf.Tensor) -> tf.Tensor:
    """Resizes as Pillow does. `method` is "bicubic" or "bilinear"."""
    return tf.ensure_shape(antialiased(image, list(size), method), [*size, 3])


def antialiased(image: tf.Tensor, shape: tf.Tensor, method: str) -> tf.Tensor:
    """Resizes to (height, width) with antialiasing, like Pillow's "bicubic" or "bilinear"."""
    shape = tf.convert_to_tensor(shape)
    height, width, _ = tf.unstack(tf.shape(image))
    # The op resizes the height first, which would make a wide strip huge in between.
    enlarges_wide_strip = (width // STRIP_ASPECT > height) & (shape[0] > height)
    branches = [
        cached_partial(_resize_height_first, method),
        cached_partial(_resize_width_first, method),
    ]
    return switch(enlarges_wide_strip, branches, image, shape)


def _resize_height_first(method: str, image: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    # In float64: TensorFlow may turn the division into a product, which in float32 moves pixels.
    scale = tf.cast(shape, tf.float64) / tf.cast(tf.shape(image)[:2], tf.float64)
    return _scale_and_translate(image, shape, scale, tf.zeros([2]), method)


def _resize_width_first(method: str, image: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    resized = _resize_height_first(method, tf.transpose(image, [1, 0, 2]), shape[::-1])
    return tf.transpose(resized, [1, 0, 2])


def antialiased_resize_and_crop(
    image: tf.Tensor, shape: tf.Tensor, corner: tf.Tensor, size: Size, method: str
) -> tf.Tensor:
    """Resizes the image to `shape`, and returns the part of `size` whose top left is at `corner`.

    `shape` and `corner` are int64.
    """
    # Cropping first saves memory, but rounds some pixels differently, so only strips do it.
    is_strip = tf.reduce_max(shape) // STRIP_ASPECT > tf.reduce_min(shape)
    branches = [
        cached_partial(_resize_then_crop, size, method),
        cached_partial(_crop_then_resize, size, method),
    ]
    return tf.ensure_shape(switch(is_strip, branches, image, shape, corner), [*size, 3])


def _resize_then_crop(
    size: Size, method: str, image: tf.Tensor, shape: tf.Tensor, corner: tf.Tensor
) -> tf.Tensor:
    resized = antialiased(image, tf.cast(shape, tf.int32), method)
    return cropping.crop(resized, tf.concat([tf.cast(corner, tf.int32), size], 0))


def _crop_then_resize(
    size: Size, method: str, image: tf.Tensor, shape: tf.Tensor, corner: tf.Tensor
) -> tf.Tensor:
    """Cuts out the source pixels that the crop depends on, and resizes only those."""
    # The op could crop by itself, but its float32 coordinates are inexact far along a strip.
    source_shape = tf.cast(tf.shape(image)[:2], tf.float64)
    corner = tf.cast(corner, tf.float64)
    scale = tf.cast(shape, tf.float64) / source_shape
    radius = _MAX_KERNEL_RADIUS * tf.maximum(1 / scale, 1)  # In source pixels.
    start = tf.maximum(tf.floor(corner / scale - radius), 0)
    stop = tf.minimum(tf.math.ceil((corner + size) / scale + radius), source_shape)
    region = cropping.crop(image, tf.cast(tf.concat([start, stop - start], 0), tf.int32))
    translation = start * scale - corner
    return _scale_and_translate(region, tf.constant(size), scale, translation, method)


def _scale_and_translate(
    image: tf.Tensor, shape: tf.Tensor, scale: tf.Tensor, translation: tf.Tensor, method: str
) -> tf.Tensor:
    """Runs the op behind `tf.image.resize`. A point moves to `point * scale + translation`."""
    resized = tf.raw_ops.ScaleAndTranslate(
        images=tf.expand_dims(image, 0),
        size=shape,
        scale=tf.cast(scale, tf.float32),
        translation=tf.cast(translation, tf.float32),
        kernel_type=_KERNELS[method],
        antialias=True,
    )
    return _round_to_uint8(tf.squeeze(resized, 0))


def shape_with_area(shape: tf.Tensor, max_pixels: int) -> tf.Tensor:
    """Returns the largest (height, width) of the same aspect ratio with up to `max_pixels`."""
    shape = tf.cast(shape, tf.float64)
    scaled = tf.floor(shape * tf.sqrt(max_pixels / tf.reduce_prod(shape)))
    return tf.cast(tf.clip_by_value(scaled, 1, max_pixels), tf.int32)


def _round_to_uint8(values: tf.Tensor) -> tf.Tensor:
    return tf.saturate_cast(tf.round(values), tf.uint8)
