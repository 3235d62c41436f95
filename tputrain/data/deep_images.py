"""Gets all the bits of an image of over 8 bits to a sample out of Pillow."""

from __future__ import annotations

import io
import re
import sys
from typing import Any

import numpy as np
from PIL import Image

_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def read(image: Image.Image, content: bytes) -> np.ndarray | None:
    """Returns [height, width, bands], alpha last. None if the image has 8 bits or fewer.

    `image` is `content`, decoded.
    """
    if image.mode.startswith(("I", "F")):
        values = np.atleast_3d(np.asarray(image))
        native = values.astype(values.dtype.newbyteorder("="), copy=False)
        return _keyed(native, image.info.get("transparency"))
    if image.format not in ("PNG", "TIFF"):
        return None
    # Of 16-bit colour, Pillow keeps the high bytes. Told the other byte order, it keeps the low.
    again = Image.open(io.BytesIO(content), formats=[image.format])
    layout = raw_mode(again)
    if layout == "LA;16B":  # It has no other byte order, but its four bytes pass for RGBA.
        set_raw_mode(again, "RGBA")
        return np.asarray(again).view(">u2").astype(np.uint16)
    match = re.fullmatch("(RGB[AaX]?;16)([BLN])", layout)
    if not match:
        return None
    set_raw_mode(again, match[1].upper() + _OTHER_BYTE_ORDER[match[2]])
    values = np.asarray(image, np.uint16) << 8 | np.asarray(again)
    return _keyed(values, again.info.get("transparency"))


def raw_mode(image: Any) -> str:
    """Returns Pillow's name for the layout of the file's samples. `image` is not yet decoded."""
    arguments = image.tile[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def set_raw_mode(image: Any, layout: str) -> None:
    image.tile = [
        tile._replace(args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:]))
        for tile in image.tile
    ]


def _keyed(values: np.ndarray, clear: int | tuple[int, ...] | None) -> np.ndarray:
    """A PNG may mark one colour as transparent."""
    if clear is None:
        return values
    alpha = (values != clear).any(axis=2, keepdims=True) * np.uint16(65535)
    return np.concatenate([values, alpha], axis=2).astype(np.uint16)
