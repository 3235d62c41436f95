"""Encodes the images that Python callers pass in memory: bytes, Pillow images and arrays.

Once encoded, they get the same checks and preprocessing as image files.
"""

import io
from typing import Any

import numpy as np
from PIL import Image

from hparams.errors import UserError
from input_pipeline import pixel_range
from input_pipeline.pixel_range import PixelRange
from tputrain.api.arguments import UnreadImage
from tputrain.data import array_images
from tputrain.data.images import Unreadable

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")  # Pillow's modes that PNG stores unchanged.
_CHANNEL_COUNTS = (1, 3, 4)


def as_file(item: Any, name: str, scale: PixelRange | None) -> bytes:
    """Returns the bytes of an image file for `item`: a file's bytes, a Pillow image or an array.

    `name` identifies the image in messages. `scale` gives the values of black and white for an
    array that is not uint8; if it is None, they are inferred.

    Raises `Unreadable` for a broken image, and `UserError` for an array that is not an image.
    """
    if isinstance(item, UnreadImage):
        raise Unreadable(item.reason)
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if not isinstance(item, Image.Image):
        return _encode_array(np.asarray(item), name, scale)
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


def _encode_array(values: np.ndarray, name: str, scale: PixelRange | None) -> bytes:
    """Encodes an array as an 8-bit PNG file, scaling its values unless they are uint8."""
    if not _is_image_array(values):
        raise UserError(
            f"{name} ({values.dtype}, shape {values.shape}) is not an image. Give a path, a file's "
            "bytes, a Pillow image, or an array of finite numbers with the shape (height, width) "
            "or (height, width, channels), with 1, 3 or 4 channels.",
            code="bad_image_array",
        )
    batch = array_images.channels_last(values[np.newaxis], name)
    pixels = batch[0]
    if pixels.dtype == np.uint8:
        return _encode_pillow_image(Image.fromarray(pixels))

    levels = pixel_range.measure(pixels)
    scale = scale or array_images.lone_range(pixels, levels)
    if not scale:
        raise UserError(
            f"{name} has {levels}, so the values of black and white are not known. Give the image "
            "as it was before any normalisation.",
            code="unknown_pixel_range",
        )
    pixel_range.warn_of_blank({name: levels}, scale, "give them as uint8")
    return _encode_pillow_image(Image.fromarray(pixel_range.to_eight_bit(pixels, scale)))


def _is_image_array(values: np.ndarray) -> bool:
    """Returns whether an array holds finite numbers as [H, W], [H, W, C] or [C, H, W]."""
    if values.ndim not in (2, 3) or values.size == 0:
        return False
    if values.ndim == 3:
        has_channels = values.shape[0] in _CHANNEL_COUNTS or values.shape[2] in _CHANNEL_COUNTS
        if not has_channels:
            return False
    is_numeric = values.dtype.kind in "biuf"  # Boolean, integer, unsigned or float.
    return is_numeric and bool(np.isfinite(values).all())
