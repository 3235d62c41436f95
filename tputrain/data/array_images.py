"""Turns an image that comes as an array into what records hold, as `images` does a file."""

from __future__ import annotations

import numpy as np

from hparams.errors import UserError
from input_pipeline import pixel_range
from input_pipeline.limits import MAX_PIXELS
from input_pipeline.pixel_range import Levels, PixelRange
from tputrain.data import images, raster
from tputrain.data.images import Checked, Options, StoredImage, Thumbnailer, TooLarge, Unreadable
from tputrain.data.raster import Bands, Raster

_CHANNEL_COUNTS = (1, 3, 4)


def check_array(
    values: np.ndarray, options: Options, *, thumbnail: Thumbnailer | None = None
) -> Checked:
    """Like `images.check`, for [height, width] or [height, width, channels] of any numeric type.

    It always gives `levels`, and needs no `scale`, so that one can be chosen from them.
    """
    image = to_raster(values)
    levels = image.levels(options.bands)
    scale = options.scale
    if image.is_deep and not scale:
        scale = pixel_range.standard_range(levels)
    height, width, file_format = images.stored_shape(image.values.shape[:2], options.max_side)
    return Checked(
        height,
        width,
        file_format,
        unchanged=False,
        levels=levels,
        pixel_digest=image.digest(),
        thumbnail=thumbnail(image.preview(options.bands, scale)) if thumbnail else None,
        blanked_by=image.blanked_by(options.bands, scale) if scale or not image.is_deep else None,
        num_bands=image.num_bands,
    )


def prepare_array(values: np.ndarray, options: Options) -> StoredImage:
    """Returns a PNG, or a JPEG if it was shrunk. A `scale` is applied even to uint8."""
    image = to_raster(values)
    levels = image.levels(options.bands)
    scale = options.scale
    if image.is_deep and not scale:
        scale = lone_range(values, levels)
        if not scale:
            raise images.UnknownRange(levels)
    height, width, file_format = images.stored_shape(image.values.shape[:2], options.max_side)
    content = images.encode(image.picture(options.bands, scale), height, width, file_format)
    return StoredImage(content, height, width, file_format, levels)


def lone_range(values: np.ndarray, levels: Levels) -> PixelRange | None:
    """For an array that comes without a data set's range. uint16 is read as a 16-bit file is."""
    return (0, 65535) if values.dtype == np.uint16 else pixel_range.standard_range(levels)


def channels_last(batch: np.ndarray, name: str, bands: Bands | None = None) -> np.ndarray:
    """Returns [images, height, width], or [images, height, width, channels] for over one channel.

    With `bands`, any number of channels will do. They are then on the shorter of the two axes.
    """
    shaped = batch[..., None] if batch.ndim == 3 else batch
    if batch.ndim == 4:
        first, last = batch.shape[1], batch.shape[3]
        if last not in _CHANNEL_COUNTS and (first in _CHANNEL_COUNTS or first < last):
            shaped = batch.transpose(0, 2, 3, 1)
    if shaped.ndim != 4 or not shaped.size or not (bands or shaped.shape[3] in _CHANNEL_COUNTS):
        raise UserError(
            f"{name} has the shape {batch.shape}. Reshape it to (images, height, width) or "
            "(images, height, width, channels). Unless it has 1, 3 or 4 channels, choose one or "
            "three of them with convert's --bands.",
            code="bad_array_shape",
        )
    return shaped[..., 0] if shaped.shape[3] == 1 else shaped


def to_raster(values: np.ndarray) -> Raster:
    """A fourth channel is alpha if it looks like transparency."""
    if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "biuf":
        raise Unreadable(f"an array of {values.dtype} with the shape {values.shape} is no image")
    if values.shape[0] * values.shape[1] > MAX_PIXELS:
        raise TooLarge(MAX_PIXELS)
    values = np.atleast_3d(values)
    if values.dtype == bool:
        values = values.astype(np.float32)  # So that true is white.
    if values.shape[2] == 4:
        return raster.with_possible_alpha(values)
    return Raster(values, needs_bands=values.shape[2] not in _CHANNEL_COUNTS)
