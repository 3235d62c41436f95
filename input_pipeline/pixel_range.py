"""Scales images of more than 8 bits to uint8.

A pixel range is the pair of values that become black and white. One range serves a whole data set.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hparams.errors import UserError, printable, warn

PixelRange = tuple[float, float]

_BIT_DEPTHS = [8, 10, 12, 14, *range(16, 33)]
# Rounding and resampling take float pixels past the ends of their range, by up to this fraction.
_FLOAT_TOLERANCE = 0.1
# An image counts as black or white if it stays within this fraction of the range from that end.
# It is just over 1/16, so that 12-bit data on a 16-bit scale counts as black.
_BLANK_MARGIN = 1 / 15
# Up to this fraction of a data set may really be black or white.
_MAX_BLANK_FRACTION = 0.01


class Levels(NamedTuple):
    """Statistics of the pixel values of one image, or of several."""

    least: float  # The minimum.
    dark: float  # The 1st percentile.
    bright: float  # The 99th percentile.
    most: float  # The maximum.
    is_integer: bool

    def __str__(self) -> str:
        return f"values from {self.least:.8g} to {self.most:.8g}"


def parse(text: str) -> PixelRange:
    """Parses the value of --pixel_range."""
    error = UserError(
        f"--pixel_range={text} must be the values of black and white, the lower first. For "
        "example: 0,4095 or -1,1.",
        code="bad_flag_value",
    )
    try:
        low, high = map(float, re.split("[,|]", text))
    except ValueError:
        raise error from None
    if not is_valid([low, high]):
        raise error
    return low, high


def is_valid(ends: object) -> bool:
    """Whether `ends` is two increasing numbers, by which float32 can scale without overflow."""
    match ends:
        case [int() | float() as low, int() | float() as high]:
            return -1e30 < low < high - 1e-30 < 1e30
    return False


def measure(values: np.ndarray) -> Levels:
    """Returns the statistics of one image. Raises ValueError if a value is not finite."""
    last = values.size - 1
    ranks = [0, last // 100, last - last // 100, last]
    minimum, dark, bright, maximum = map(float, np.partition(values, ranks, axis=None)[ranks])
    if not np.isfinite([minimum, maximum]).all():
        raise ValueError("values that are not finite")
    return Levels(minimum, dark, bright, maximum, is_integer=values.dtype.kind in "iu")


def overall(images: Collection[Levels]) -> Levels:
    """Combines the statistics of several images, by taking the most extreme of each."""
    return Levels(
        least=min(levels.least for levels in images),
        dark=min(levels.dark for levels in images),
        bright=max(levels.bright for levels in images),
        most=max(levels.most for levels in images),
        is_integer=any(levels.is_integer for levels in images),
    )


def standard_range(levels: Levels) -> PixelRange | None:
    """Returns the narrowest standard range that holds these values, or None if none does.

    The standard ranges are 0 to 2**bits - 1 for the common bit depths, and 0 to 1 for floats.
    """
    whites = [2.0**bits - 1 for bits in _BIT_DEPTHS]
    tolerance = 0.0
    if not levels.is_integer:
        whites.insert(0, 1.0)
        tolerance = _FLOAT_TOLERANCE
    if levels.least < -max(levels.most, 1) * tolerance:
        return None
    for white in whites:
        if levels.most <= white * (1 + tolerance):
            return 0.0, white
    return None


def find_blank_images(
    images: Mapping[str, Levels], pixel_range: PixelRange
) -> Iterator[tuple[str, Levels]]:
    """Checks whether this range would turn many of the images black, or white.

    For each of the two colours where it would, yields a sentence that says so, and the combined
    statistics of those images. `images` maps the images' names to their statistics.
    """
    low, high = pixel_range
    margin = (high - low) * _BLANK_MARGIN
    black = {}
    white = {}
    for name, levels in images.items():
        if levels.dark == levels.bright and levels.bright in pixel_range:
            continue  # It was pure black or white before scaling, so it loses nothing.
        if levels.bright <= low + margin:
            black[name] = levels
        if levels.dark >= high - margin:
            white[name] = levels

    for colour, affected in [("black", black), ("white", white)]:
        if len(affected) > _MAX_BLANK_FRACTION * len(images):
            cause = (
                f"{len(affected):,} of {len(images):,} images, such as {printable(min(affected))}, "
                f"come out nearly all {colour} on a scale of {low:.10g} to {high:.10g}."
            )
            yield cause, overall(affected.values())


def warn_of_blank(images: Mapping[str, Levels], pixel_range: PixelRange, fix: str) -> None:
    """Warns if this range turns many images black or white.

    `fix` is a format string, which gets the two ends of a range that would suit those images.
    """
    for cause, levels in find_blank_images(images, pixel_range):
        advice = fix.format(levels.dark, levels.bright)
        warn(
            f"{cause} If they should not, {advice}, or whichever values are black and white.",
            code="blank_images",
        )


def to_eight_bit(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Scales the range to 0 to 255, and clips. `decoders.png` does the same in a graph."""
    low, high = pixel_range
    scaled = (values - np.float32(low)) * np.float32(255 / (high - low))
    # In place, since an image may take hundreds of megabytes.
    np.clip(scaled, 0, 255, out=scaled)
    np.rint(scaled, out=scaled)
    return scaled.astype(np.uint8)
