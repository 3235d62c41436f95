"""Images that are blank, dark, blurred or unlike all others."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tputrain.data.neighbours import Neighbours

_BLANK_CONTRAST = 8
# An image is dark or blurred under these, and under half of the set's median. So a set of night
# scenes or of soft X-rays is not flagged whole.
_DARK_BRIGHTNESS = 64
_BLURRED_SHARPNESS = 0.6
_OUTLIER_NEIGHBOURS = 3
_OUTLIER_FENCE = 2  # Interquartile ranges above the third quartile.
FEWEST_FOR_OUTLIERS = 20


class Quality(NamedTuple):
    contrast: float  # The widest range of levels in a channel.
    brightness: float  # The level that 1% of the pixels pass, in their brightest channel.
    sharpness: float  # About 1.1 in a sharp photo, and 0.4 after a blur of three pixels.


def quality(pixels: np.ndarray) -> Quality:
    channels = np.ascontiguousarray(np.moveaxis(pixels, -1, 0))
    levels = np.bincount(channels.max(0).ravel()).cumsum()
    grey = channels.sum(0, np.float32)
    # Fourth powers let the strongest edges decide, so a soft background is no blur.
    slopes, bends = (
        sum(np.square(np.square(np.diff(grey, order, axis))).sum() for axis in (0, 1))
        for order in (1, 2)
    )
    return Quality(
        float(np.ptp(channels, (1, 2)).max()),
        float(np.searchsorted(levels, 0.99 * levels[-1])),
        float(bends / slopes) ** 0.25 if slopes else 0,
    )


def spoilt(qualities: np.ndarray) -> dict[str, dict[int, float]]:
    """From a `Quality` to a row: the images of each kind with their measure, worst first.

    An image is of the first kind that fits it.
    """
    contrast, brightness, sharpness = qualities.T
    found, is_sound = {}, np.ones(len(qualities), bool)
    for kind, values, limit in (
        ("blank", contrast, _BLANK_CONTRAST),
        ("dark", brightness, min(_DARK_BRIGHTNESS, np.median(brightness) / 2)),
        ("blurred", sharpness, min(_BLURRED_SHARPNESS, np.median(sharpness) / 2)),
    ):
        indexes = np.flatnonzero(is_sound & (values < limit))
        found[kind] = {int(i): float(values[i]) for i in sorted(indexes, key=values.__getitem__)}
        is_sound[indexes] = False
    return found


def outliers(near: Neighbours, twin_group: np.ndarray) -> dict[int, float]:
    """The images far from their nearest others, with that distance, worst first.

    An image's twins do not count as company.
    """
    is_other = twin_group[near.indexes] != twin_group[:, None]
    counts = is_other & (is_other.cumsum(1) <= _OUTLIER_NEIGHBOURS)
    distances = (near.distances * counts).sum(1) / np.maximum(counts.sum(1), 1)
    low, high = np.percentile(distances, [25, 75])
    far = np.flatnonzero(distances > high + _OUTLIER_FENCE * (high - low))
    return {int(i): float(distances[i]) for i in sorted(far, key=lambda i: -distances[i])}
