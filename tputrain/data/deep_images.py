"""Image files of over 8 bits to a sample, with all of their bits."""

from __future__ import annotations

import io
import re
import sys
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from input_pipeline.pixel_range import PixelRange, to_eight_bit

_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class DeepImage(NamedTuple):
    values: np.ndarray  # [height, width] or [height, width, 3].
    alpha: np.ndarray | None  # uint8 [height, width].

    def scaled(self, pixel_range: PixelRange) -> Image.Image:
        image = Image.fromarray(to_eight_bit(self.values, pixel_range))
        if self.alpha is not None:
            image.putalpha(Image.fromarray(self.alpha))
        return image


def read(image: Image.Image, content: bytes) -> DeepImage | None:
    """`image` is `content`, decoded. None if it has 8 bits or fewer."""
    if image.mode.startswith(("I", "F")):
        return _keyed(np.asarray(image), image.info.get("transparency"))
    if image.format not in ("PNG", "TIFF"):
        return None
    # Of 16-bit colour, Pillow keeps the high bytes. Told the other byte order, it keeps the low.
    again: Any = Image.open(io.BytesIO(content), formats=[image.format])
    arguments = again.tile[0].args
    layout, *rest = [arguments] if isinstance(arguments, str) else arguments
    if layout == "LA;16B":  # It has no other byte order, but its four bytes pass for RGBA.
        other = "RGBA"
    elif match := re.fullmatch("(RGB[AX]?;16)([BLN])", layout):
        other = match[1] + _OTHER_BYTE_ORDER[match[2]]
    else:
        return None
    again.tile = [tile._replace(args=(other, *rest) if rest else other) for tile in again.tile]
    high, low = np.asarray(image, np.uint16), np.asarray(again)
    values = high[..., 0] << 8 | low[..., 1] if other == "RGBA" else (high << 8 | low)[..., :3]
    if image.mode == "RGBA":
        return DeepImage(values, np.asarray(image.getchannel("A")))
    return _keyed(values, again.info.get("transparency"))


def _keyed(values: np.ndarray, clear: int | tuple[int, ...] | None) -> DeepImage:
    """A PNG may mark one colour as transparent."""
    if clear is None:
        return DeepImage(values, None)
    return DeepImage(values, np.atleast_3d(values != clear).max(axis=2).astype(np.uint8) * 255)
