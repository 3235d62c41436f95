"""Which values are black and white in images of over 8 bits. One range serves a whole data set."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hparams.errors import UserError, printable, warn

PixelRange = tuple[float, float]

_WHITES = [2.0**bits - 1 for bits in (1, 8, 10, 12, 14, *range(16, 33))]
_OVERSHOOT = 0.1  # Of the range. Rounding and resampling take floats a little past its ends.
_NEARLY = 1 / 15  # Of the range: a little more than 12 bits take up of 16.
_FEW = 0.01  # Of the images. So many may well be dark or pale in truth.


class Levels(NamedTuple):
    """Of one image's values."""

    least: float
    dark: float  # The 1st percentile.
    bright: float  # The 99th.
    most: float
    is_integer: bool

    def __str__(self) -> str:
        return f"values from {self.least:.8g} to {self.most:.8g}"


def parse(text: str) -> PixelRange:
    try:
        low, high = map(float, re.split("[,|]", text))
    except ValueError:
        low = high = 0
    if not is_valid([low, high]):
        raise UserError(
            f"--pixel_range={text} must be the values of black and white, the lower first: 0,4095 "
            "or -1,1, say.",
            code="bad_flag_value",
        )
    return low, high


def is_valid(ends: object) -> bool:
    match ends:
        case [int() | float() as low, int() | float() as high]:
            return -1e30 < low < high - 1e-30 < 1e30  # So that float32 can scale by it.
    return False


def measure(values: np.ndarray) -> Levels:
    """Raises ValueError if a value is not finite."""
    last = values.size - 1
    ranks = [0, last // 100, last - last // 100, last]
    least, dark, bright, most = map(float, np.partition(values, ranks, axis=None)[ranks])
    if not np.isfinite([least, most]).all():
        raise ValueError("values that are not finite")
    return Levels(least, dark, bright, most, values.dtype.kind in "iu")


def overall(images: Collection[Levels]) -> Levels:
    least, dark, bright, most, is_integer = zip(*images, strict=True)
    return Levels(min(least), min(dark), max(bright), max(most), any(is_integer))


def usual(levels: Levels) -> PixelRange | None:
    """The narrowest that holds these: 0 to 1 for floats, or 0 to the top of a bit depth."""
    slack, whites = (0, _WHITES[1:]) if levels.is_integer else (_OVERSHOOT, _WHITES)
    white = next((white for white in whites if levels.most <= white * (1 + slack)), None)
    return (0.0, white) if white and levels.least >= -max(levels.most, 1) * slack else None


def blank(images: Mapping[str, Levels], pixel_range: PixelRange) -> Iterator[tuple[str, Levels]]:
    """Where many images come out black, or white: a sentence that says so, and their levels."""
    low, high = pixel_range
    margin = (high - low) * _NEARLY
    # What is plain black or white at its source has lost nothing.
    drawn = {name: x for name, x in images.items() if not x.dark == x.bright in pixel_range}
    for colour, found in (
        ("black", {name: x for name, x in drawn.items() if x.bright <= low + margin}),
        ("white", {name: x for name, x in drawn.items() if x.dark >= high - margin}),
    ):
        if len(found) > _FEW * len(images):
            cause = (
                f"{len(found):,} of {len(images):,} images, such as {printable(min(found))}, come "
                f"out nearly all {colour} on a scale of {low:.10g} to {high:.10g}."
            )
            yield cause, overall(found.values())


def warn_of_blank(images: Mapping[str, Levels], pixel_range: PixelRange, fix: str) -> None:
    for cause, levels in blank(images, pixel_range):
        advice = fix.format(levels.dark, levels.bright)
        warn(
            f"{cause} If they should not, {advice}, or whichever values are black and white.",
            code="blank_images",
        )


def to_eight_bit(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """`decoders.png` does the same in a graph."""
    low, high = pixel_range
    scaled = (values - np.float32(low)) * np.float32(255 / (high - low))
    return np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8)
