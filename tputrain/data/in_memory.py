"""Encodes the images that Python callers pass in memory: bytes, Pillow images and arrays.

They get the same checks and preprocessing as image files.
"""

import io
from typing import Any

import numpy as np
from PIL import Image

from hparams.errors import UserError
from input_pipeline import pixel_range
from tputrain.api.arguments import UnreadImage
from tputrain.data import array_images
from tputrain.data.image_errors import BlankedByAlpha, Unreadable
from tputrain.data.images import Options
from tputrain.data.raster import Bands

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")  # Pillow's modes that PNG stores unchanged.
_CHANNEL_COUNTS = (1, 3, 4)


def is_array(item: Any) -> bool:
    """Whether `item` is for `encode_array`, rather than for `as_file`."""
    return not isinstance(item, UnreadImage | bytes | bytearray | Image.Image)


def as_file(item: UnreadImage | bytes | bytearray | Image.Image) -> bytes:
    """Returns an image file that holds all of `item`. Raises `Unreadable` for a broken image."""
    if isinstance(item, UnreadImage):
        raise Unreadable(item.reason)
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if item.width == 0 or item.height == 0:
        raise Unreadable("the image is empty")
    try:
        return _encode_pillow_image(item)
    except ValueError as error:  # Pillow cannot convert every mode.
        raise Unreadable(str(error)) from error


def _encode_pillow_image(image: Image.Image) -> bytes:
    """Encodes an image without loss, as PNG or, if it has over 8 bits a channel, as TIFF."""
    stream = io.BytesIO()
    if image.mode.startswith(("I", "F")):  # Pillow's modes of wide integers and floats.
        image.save(stream, "TIFF")
        return stream.getvalue()
    exif = image.info.get("exif", b"")  # It holds the orientation, which is applied later.
    if image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.save(stream, "PNG", compress_level=1, exif=exif)
    return stream.getvalue()


def encode_array(item: Any, name: str, options: Options) -> bytes:
    """Returns an opaque 8-bit PNG of the array's chosen bands, scaled unless they are uint8.

    `name` identifies the image in messages. Raises `Unreadable` where a file of these pixels would
    be, and `UserError` for an array that is not an image.
    """
    values = np.asarray(item)
    bands = options.bands
    if not _is_image_array(values, bands):
        raise UserError(
            f"{name} ({values.dtype}, shape {values.shape}) is not an image. Give a path, a file's "
            "bytes, a Pillow image, or an array of finite numbers with the shape (height, width) "
            "or (height, width, channels), with 1, 3 or 4 channels.",
            code="bad_image_array",
        )
    [pixels] = array_images.channels_last(values[np.newaxis], name, bands)
    image = array_images.to_raster(pixels)

    scale = None
    if image.is_deep:
        levels = image.levels(bands)
        scale = options.scale or array_images.lone_range(pixels, levels)
        if not scale:
            raise UserError(
                f"{name} has {levels}, so the values of black and white are not known. Give the "
                "image as it was before any normalisation.",
                code="unknown_pixel_range",
            )
        pixel_range.warn_of_blank({name: levels}, scale, "give them as uint8")
    if image.blanked_by(bands, scale) == "alpha":
        raise BlankedByAlpha
    return _encode_pillow_image(image.picture(bands, scale))


def _is_image_array(values: np.ndarray, bands: Bands | None) -> bool:
    """Returns whether an array holds finite numbers as [H, W], [H, W, C] or [C, H, W]."""
    if values.ndim not in (2, 3) or values.size == 0:
        return False
    if values.ndim == 3 and not bands:
        has_channels = values.shape[0] in _CHANNEL_COUNTS or values.shape[2] in _CHANNEL_COUNTS
        if not has_channels:
            return False
    is_numeric = values.dtype.kind in "biuf"  # Boolean, integer, unsigned or float.
    return is_numeric and bool(np.isfinite(values).all())
