"""From one image to the square that a model sees. Evaluation and serving share one function.

An image is an encoded file (a scalar string) or uint8 [height, width, 3].
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from hparams.config import Config
from input_pipeline import cropping, draws, resizing
from input_pipeline.augment.policies import augment
from input_pipeline.branching import bound, switch
from input_pipeline.decode import decode
from input_pipeline.decoders import jpeg
from input_pipeline.pixel_range import PixelRange

_SQUASH_FROM = 320  # From this size up, the default family evaluates the whole image.
_Choose = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # From a shape and a seed to a window.


@tf.autograph.experimental.do_not_convert
def for_training(image: tf.Tensor, config: Config, seed: tf.Tensor) -> tf.Tensor:
    """A random view, uint8 [size, size, 3], which follows from `seed`, int64 [2]."""
    size, seed = config.train_size, tf.convert_to_tensor(seed, tf.int64)
    if config.preprocessing == "small":
        image = _shift_and_flip(_fit(_pixels(image, _scale(config)), size), config.data.flip, seed)
    else:
        resize = resizing.legacy_bicubic if config.preprocessing == "legacy" else resizing.bilinear
        image = resize(random_crop(image, config, seed), size)
        if config.data.flip:
            image = switch(draws.integers(seed, "flip", 2), [tf.identity, _mirror], image)
    return augment(image, config.data, seed)


@tf.autograph.experimental.do_not_convert
def for_evaluation(image: tf.Tensor, config: Config) -> tf.Tensor:
    """The fixed view, uint8 [size, size, 3], from the whole image at its full size."""
    image, size, family = _pixels(image, _scale(config)), config.eval.isize, config.preprocessing
    if family == "small":
        return _fit(image, size)
    if family == "timm":
        return _as_timm(image, size, config.data.crop_pct)
    if family == "legacy" or (family == "default" and size < _SQUASH_FROM):
        image = cropping.crop(image, cropping.centre_window(family, size, tf.shape(image)[:2]))
    return (resizing.legacy_bicubic if family == "legacy" else resizing.bilinear)(image, size)


def random_crop(image: tf.Tensor, config: Config, seed: tf.Tensor) -> tf.Tensor:
    """The training crop, not yet resized. Of an upright JPEG, nothing else is decoded."""
    image, size, family = tf.convert_to_tensor(image), config.train_size, config.preprocessing
    least_area = config.data.min_crop_area or cropping.LEAST_AREA[family]
    choose = bound(cropping.random_window, family, least_area, size)
    if image.dtype != tf.string:
        return _crop_pixels(choose, None, image, seed)
    branches = [bound(_crop_pixels, choose, _scale(config)), bound(_crop_jpeg, choose, size)]
    return switch(jpeg.is_upright(image), branches, image, seed)


def _crop_pixels(
    choose: _Choose, scale: PixelRange | None, image: tf.Tensor, seed: tf.Tensor
) -> tf.Tensor:
    image = _pixels(image, scale)
    return cropping.crop(image, choose(tf.shape(image)[:2], seed))


def _crop_jpeg(choose: _Choose, size: int, content: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    content, shape = jpeg.checked_shape(content)
    return jpeg.decode_window(content, choose(shape, seed), least_side=size)


def _scale(config: Config) -> PixelRange | None:
    ends = config.data.pixel_range
    return (ends[0], ends[1]) if ends else None


def _pixels(image: tf.Tensor, scale: PixelRange | None) -> tf.Tensor:
    image = tf.convert_to_tensor(image)
    return decode(image, scale) if image.dtype == tf.string else image


def _mirror(image: tf.Tensor) -> tf.Tensor:
    return tf.reverse(image, [1])


def _as_timm(image: tf.Tensor, size: int, crop_pct: float) -> tf.Tensor:
    shape = tf.shape(image, tf.int64)[:2]
    scaled = tf.cast(shape * math.floor(size / crop_pct) // tf.reduce_min(shape), tf.int32)
    corner = tf.cast(tf.round((scaled - size) / 2), tf.int32)
    image = resizing.smooth_bicubic(image, scaled)
    window = tf.concat([corner, [size, size]], 0)
    return tf.ensure_shape(cropping.crop(image, window), [size, size, 3])


def _fit(image: tf.Tensor, size: int) -> tf.Tensor:
    fits = tf.reduce_all(tf.equal(tf.shape(image), [size, size, 3]))
    image = switch(fits, [bound(_squash, size), tf.identity], image)
    return tf.ensure_shape(image, [size, size, 3])


def _squash(size: int, image: tf.Tensor) -> tf.Tensor:
    return resizing.smooth_bicubic(image, [size, size])


def _shift_and_flip(image: tf.Tensor, flip: bool, seed: tf.Tensor) -> tf.Tensor:
    """One draw picks which rows to take, and which columns, past reflected edges."""
    size = image.shape[0]
    reflected = np.pad(np.arange(size, dtype=np.int32), size // 16, "reflect")
    rows = np.lib.stride_tricks.sliding_window_view(reflected, size)
    columns = np.concatenate([rows, rows[:, ::-1]]) if flip else rows
    view = draws.integers(seed, "shift", len(rows) * len(columns))
    image = tf.gather(image, tf.gather(rows, view // len(columns)))
    return tf.gather(image, tf.gather(columns, view % len(columns)), axis=1)
