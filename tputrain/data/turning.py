"""Turns images upright. A JPEG that EXIF turns is stored as a JPEG of about its own size.

With the file's own quantisation tables, turned too, each block gets its old coefficients back.
That fails where blocks shift: a mirrored side ends in a part of one, or oblong ones are turned.
Blocks of subsampled colour are 16 pixels long.
"""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageStat, JpegImagePlugin

Turn = Image.Transpose
TO_UPRIGHT = {  # By the value of the tag Orientation.
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_270,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_90,
}
SWAPS_SIDES = {Turn.TRANSPOSE, Turn.TRANSVERSE, Turn.ROTATE_90, Turn.ROTATE_270}
_MIRRORS_X = {Turn.FLIP_LEFT_RIGHT, Turn.ROTATE_180, Turn.TRANSVERSE, Turn.ROTATE_90}
_MIRRORS_Y = {Turn.FLIP_TOP_BOTTOM, Turn.ROTATE_180, Turn.TRANSVERSE, Turn.ROTATE_270}
_BLOCK = 8
_MOST_ERROR = 0.9  # Grey levels, on average. A bicubic resize can add a little to it.
_DIVISORS = (1, 2, 4, 8, 16, 255)  # Of the tables.
_LARGE_PIXELS = 4_000_000


def turn_array(values: np.ndarray, turn: Turn | None) -> np.ndarray:
    """Does to [height, width, bands] what `Image.transpose` does to an image."""
    if turn in _MIRRORS_X:
        values = values[:, ::-1]
    if turn in _MIRRORS_Y:
        values = values[::-1]
    return values.swapaxes(0, 1) if turn in SWAPS_SIDES else values


def has_tables(image: Image.Image) -> bool:
    """Whether `upright_jpeg` can take it."""
    return (
        isinstance(image, JpegImagePlugin.JpegImageFile)
        and image.mode in ("RGB", "L")
        and all(table in image.quantization for *_, table in image.layer)
    )


def may_drift(image: Any, turn: Turn | None) -> bool:
    """Whether `upright_jpeg` may be over a grey level away. Finer tables would make a large photo
    whose blocks shift half as large again, so it keeps its own."""
    if image.width * image.height <= _LARGE_PIXELS or not has_tables(image):
        return False
    across, down = _BLOCK * np.max([factors for _, *factors, _ in image.layer], 0)
    return bool(
        (turn in _MIRRORS_X and image.width % across)
        or (turn in _MIRRORS_Y and image.height % down)
        or (turn in SWAPS_SIDES and across != down)
    )


def upright_jpeg(image: Any, turn: Turn | None, num_bytes: int) -> bytes:
    """`image` is a decoded JPEG file of `num_bytes`. If its own tables move it by a grey level, it
    gets all of its colour, and then finer tables."""
    upright = image.transpose(turn)
    upright.info = {}
    tables = np.reshape([image.quantization[table] for *_, table in image.layer], (-1, 8, 8))
    tables = (tables.swapaxes(1, 2) if turn in SWAPS_SIDES else tables).reshape(-1, 64)

    def saved(divisor: int, **options: Any) -> bytes:
        stream = io.BytesIO()
        upright.save(stream, "JPEG", qtables=(tables // divisor).clip(1, 255).tolist(), **options)
        return stream.getvalue()

    # To optimise, Pillow needs the file to fit in two bytes to a pixel.
    fits = num_bytes < image.width * image.height
    coding = {"optimize": fits, "progressive": fits and "progressive" in image.info}
    content = saved(1, subsampling=JpegImagePlugin.get_sampling(image), **coding)
    for divisor in () if may_drift(image, turn) else _DIVISORS:
        difference = ImageChops.difference(upright, Image.open(io.BytesIO(content)))
        if np.mean(ImageStat.Stat(difference).mean) <= _MOST_ERROR:
            break
        content = saved(divisor, subsampling="4:4:4")
    return content
