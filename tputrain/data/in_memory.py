"""An image that a Python caller holds, as the file that `convert` would have been given."""

import io
from typing import Any

import numpy as np
from PIL import Image

from hparams.errors import UserError
from input_pipeline import pixel_range
from input_pipeline.pixel_range import PixelRange
from tputrain.api.arguments import UnreadImage
from tputrain.data.convert import arrays
from tputrain.data.images import Unreadable

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def as_file(item: Any, name: str, scale: PixelRange | None) -> bytes:
    """`item` is a file's bytes, a Pillow image or an array. Raises `Unreadable`."""
    if isinstance(item, UnreadImage):
        raise Unreadable(item.reason)
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    if not isinstance(item, Image.Image):
        return _of_array(np.asarray(item), name, scale)
    if 0 in item.size:
        raise Unreadable("the image is empty")
    try:
        return _of_pillow_image(item)
    except ValueError as error:  # Pillow cannot convert every mode.
        raise Unreadable(str(error)) from error


def _of_pillow_image(image: Image.Image) -> bytes:
    stream = io.BytesIO()
    if image.mode.startswith(("I", "F")):
        image.save(stream, "TIFF")
        return stream.getvalue()
    exif = image.info.get("exif", b"")
    if image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.save(stream, "PNG", compress_level=1, exif=exif)
    return stream.getvalue()


def _of_array(values: np.ndarray, name: str, scale: PixelRange | None) -> bytes:
    is_image = values.ndim == 2 or values.ndim == 3 and {1, 3, 4} & {*values.shape[::2]}
    if not (is_image and values.size and values.dtype.kind in "biuf" and np.isfinite(values).all()):
        raise UserError(
            f"{name} ({values.dtype}, shape {values.shape}) is no image. Give a path, a file's "
            "bytes, a Pillow image, or finite numbers as (height, width) or (height, width, "
            "channels), with 1, 3 or 4 channels.",
            code="bad_image_array",
        )
    (pixels,) = arrays.channels_last(values[None], name)
    if pixels.dtype == np.uint8:
        return arrays.png(pixels).read()
    levels = pixel_range.measure(pixels)
    usual = (0, 65535) if pixels.dtype == np.uint16 else pixel_range.usual(levels)  # As in a file.
    if not (scale := scale or usual):
        raise UserError(
            f"{name} has {levels}. Give it as it was before any normalisation.",
            code="unknown_pixel_range",
        )
    pixel_range.warn_of_blank({name: levels}, scale, "give them as uint8")
    return arrays.png(pixels, scale).read()
