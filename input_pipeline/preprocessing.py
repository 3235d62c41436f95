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
_PYTORCH_FAMILIES = ("timm", "transformers")  # They evaluate with Pillow's antialiased filters.
_Choose = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # From a shape and a seed to a window.


@tf.autograph.experimental.do_not_convert
def for_training(image: tf.Tensor, config: Config, seed: tf.Tensor) -> tf.Tensor:
    """A random view, uint8 [size, size, 3], which follows from `seed`, int64 [2]."""
    seed = tf.convert_to_tensor(seed, tf.int64)
    return varied(training_view(image, config, seed), config, seed)


def training_view(image: tf.Tensor, config: Config, seed: tf.Tensor) -> tf.Tensor:
    """The first half of `for_training`: the crop, resized."""
    if _shifts(config):
        return _fit(_pixels(image, _scale(config)), config.train_size)
    # With no crop to vary it, the image is resized as evaluation will resize it.
    resize = _whole if config.data.whole_image else _plain_resize
    return resize(random_crop(image, config, seed), config, config.train_size)


def varied(
    view: tf.Tensor, config: Config, seed: tf.Tensor, mirrored: tf.Tensor | None = None
) -> tf.Tensor:
    """The second half. `mirrored`, an int32 of 0 or 1, takes the place of the flip's draw."""
    if _shifts(config):
        view = _shift_and_flip(view, config.data.flip, mirrored, seed)
    elif config.data.flip:
        mirrored = draws.integers(seed, "flip", 2) if mirrored is None else mirrored
        view = switch(mirrored, [tf.identity, _mirror], view)
    return augment(view, config.data, seed)


def crops_at_random(config: Config) -> bool:
    return not (config.data.whole_image or config.preprocessing in ("small", "finetune"))


def usable_pixels(config: Config) -> int:
    """The pixels of an image whose smallest training crop just fills the view."""
    return math.ceil(config.train_size**2 / (_least_area(config) if crops_at_random(config) else 1))


def shrunk(image: tf.Tensor, config: Config, most_pixels: int) -> tuple[tf.Tensor, tf.Tensor]:
    """What `view_of_shrunk` needs of an image: its pixels, and its full height and width."""
    if not crops_at_random(config):
        view = training_view(image, config, tf.zeros([2], tf.int64))
        return view, tf.shape(view)[:2]
    if image.dtype == tf.string:
        branches = [bound(_full_size, _scale(config)), bound(_scaled_jpeg, most_pixels)]
        image, shape = switch(jpeg.is_upright(image), branches, image)
    else:
        image, shape = _full_size(None, image)
    fits = tf.size(image) // 3 <= most_pixels
    return switch(fits, [bound(_shrink, most_pixels), tf.identity], image), shape


def view_of_shrunk(
    image: tf.Tensor, shape: tf.Tensor, config: Config, seed: tf.Tensor
) -> tf.Tensor:
    """`training_view`, with the window that the image would have had at its full `shape`."""
    size = config.train_size
    if not crops_at_random(config):
        return tf.ensure_shape(image, [size, size, 3])
    window = cropping.scaled(_chooser(config)(shape, seed), shape, tf.shape(image)[:2])
    return _plain_resize(cropping.crop(image, window), config, size)


@tf.autograph.experimental.do_not_convert
def for_evaluation(image: tf.Tensor, config: Config) -> tf.Tensor:
    """The fixed view, uint8 [size, size, 3], from the whole image at its full size."""
    image, size, family = _pixels(image, _scale(config)), config.eval.isize, config.preprocessing
    if not evaluation_crops(config):
        return _whole(image, config, size)
    if family in _PYTORCH_FAMILIES:
        return _resize_and_crop(image, config, size)
    image = cropping.crop(image, cropping.centre_window(family, size, tf.shape(image)[:2]))
    return _plain_resize(image, config, size)


def evaluation_crops(config: Config) -> bool:
    """Whether the fixed view can leave a part of the image out."""
    family, data = config.preprocessing, config.data
    if data.whole_image or family in ("small", "finetune"):
        return False
    if family in _PYTORCH_FAMILIES:
        return data.crop_mode != "squash" or data.crop_pct < 1
    return family == "legacy" or config.eval.isize < _SQUASH_FROM


def random_crop(image: tf.Tensor, config: Config, seed: tf.Tensor) -> tf.Tensor:
    """The training crop, not yet resized. Of an upright JPEG, nothing else is decoded."""
    image, size, choose = tf.convert_to_tensor(image), config.train_size, _chooser(config)
    if image.dtype != tf.string:
        return _crop_pixels(choose, None, image, seed)
    branches = [bound(_crop_pixels, choose, _scale(config)), bound(_crop_jpeg, choose, size)]
    return switch(jpeg.is_upright(image), branches, image, seed)


def _shifts(config: Config) -> bool:
    return config.preprocessing == "small" and not config.data.whole_image


def _least_area(config: Config) -> float:
    return config.data.min_crop_area or cropping.LEAST_AREA[config.preprocessing]


def _chooser(config: Config) -> _Choose:
    if not crops_at_random(config):
        return cropping.whole_window
    family, size = config.preprocessing, config.train_size
    return bound(cropping.random_window, family, _least_area(config), size)


def _full_size(scale: PixelRange | None, image: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    image = _pixels(image, scale)
    return image, tf.shape(image)[:2]


def _scaled_jpeg(most_pixels: int, content: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    content, shape = jpeg.checked_shape(content)
    least_side = tf.reduce_min(resizing.within(shape, most_pixels))
    return jpeg.decode_window(content, tf.pad(shape, [[2, 0]]), least_side), shape


def _shrink(most_pixels: int, image: tf.Tensor) -> tf.Tensor:
    return resizing.smooth(image, resizing.within(tf.shape(image)[:2], most_pixels), "bilinear")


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


def _whole(image: tf.Tensor, config: Config, size: int) -> tf.Tensor:
    if config.preprocessing == "small":
        return _fit(image, size)
    if config.preprocessing in _PYTORCH_FAMILIES:
        return resizing.smooth_square(size, config.data.interpolation, image)
    return _plain_resize(image, config, size)


def _plain_resize(image: tf.Tensor, config: Config, size: int) -> tf.Tensor:
    if config.preprocessing == "legacy":
        if config.data.antialias:
            return resizing.smooth_square(size, "bicubic", image)
        return resizing.legacy_bicubic(image, size)
    if config.data.antialias:
        return resizing.smooth_bilinear(image, size)
    return resizing.bilinear(image, size)


def _resize_and_crop(image: tf.Tensor, config: Config, size: int) -> tf.Tensor:
    shape, short_side = tf.shape(image, tf.int64)[:2], math.floor(size / config.data.crop_pct)
    if config.data.crop_mode == "squash":
        scaled = tf.constant([short_side, short_side], tf.int64)
    else:
        scaled = shape * short_side // tf.reduce_min(shape)
    rounded = tf.round if config.preprocessing == "timm" else tf.floor
    corner = tf.cast(rounded((scaled - size) / 2), tf.int64)
    return resizing.smooth_window(image, scaled, corner, size, config.data.interpolation)


def _fit(image: tf.Tensor, size: int) -> tf.Tensor:
    fits = tf.reduce_all(tf.equal(tf.shape(image), [size, size, 3]))
    image = switch(fits, [bound(resizing.smooth_square, size, "bicubic"), tf.identity], image)
    return tf.ensure_shape(image, [size, size, 3])


def _shift_and_flip(
    image: tf.Tensor, flip: bool, mirrored: tf.Tensor | None, seed: tf.Tensor
) -> tf.Tensor:
    """One draw picks which rows to take, and which columns, past reflected edges."""
    size = image.shape[0]
    reflected = np.pad(np.arange(size, dtype=np.int32), size // 16, "reflect")
    rows = np.lib.stride_tricks.sliding_window_view(reflected, size)
    columns = np.concatenate([rows, rows[:, ::-1]]) if flip else rows
    view = draws.integers(seed, "shift", len(rows) * len(columns))
    across = view % len(columns) if mirrored is None else view % len(rows) + mirrored * len(rows)
    image = tf.gather(image, tf.gather(rows, view // len(columns)))
    return tf.gather(image, tf.gather(columns, across), axis=1)
