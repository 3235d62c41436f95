"""Finds images that are blank, dark, blurred or unlike all others."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tputrain.data.near_duplicates import BLANK_CONTRAST
from tputrain.data.neighbours import Neighbours

# An image is dark or blurred under these, and under half of the set's median. So a set of night
# scenes or of soft X-rays is not flagged whole.
_DARK_BRIGHTNESS = 64
_BLURRED_SHARPNESS = 0.6
_OUTLIER_NEIGHBOURS = 3
_OUTLIER_FENCE = 2  # Interquartile ranges above the third quartile.
MIN_IMAGES_FOR_OUTLIERS = 20


class Quality(NamedTuple):
    contrast: float  # The widest range of levels in a channel.
    brightness: float  # The 99th percentile of the pixels' brightest channel.
    sharpness: float  # About 1.1 in a sharp photo, and 0.4 after a blur of three pixels.


def quality(pixels: np.ndarray) -> Quality:
    channels = np.ascontiguousarray(np.moveaxis(pixels, -1, 0))
    cumulative_counts = np.bincount(channels.max(axis=0).ravel()).cumsum()
    grey = channels.sum(axis=0, dtype=np.float32)
    slopes = _edge_strength(grey, order=1)
    curvatures = _edge_strength(grey, order=2)
    return Quality(
        contrast=float(np.ptp(channels, axis=(1, 2)).max()),
        brightness=float(np.searchsorted(cumulative_counts, 0.99 * cumulative_counts[-1])),
        sharpness=curvatures / slopes if slopes else 0,
    )


def _edge_strength(grey: np.ndarray, order: int) -> float:
    """The 4-norm of differences. The strongest edges decide, so a soft background is no blur."""
    total = sum(np.square(np.square(np.diff(grey, order, axis))).sum() for axis in (0, 1))
    return float(total) ** 0.25


def low_quality(qualities: np.ndarray) -> dict[str, dict[int, float]]:
    """Returns the blank, the dark and the blurred images with their measures, worst first.

    `qualities` has a `Quality` in each row. An image gets only the first flaw that fits it.
    """
    contrast, brightness, sharpness = qualities.T
    checks = [
        ("blank", contrast, BLANK_CONTRAST),
        ("dark", brightness, min(_DARK_BRIGHTNESS, np.median(brightness) / 2)),
        ("blurred", sharpness, min(_BLURRED_SHARPNESS, np.median(sharpness) / 2)),
    ]
    found = {}
    has_flaw = np.zeros(len(qualities), bool)
    for flaw, measures, limit in checks:
        images = np.flatnonzero(~has_flaw & (measures < limit))
        worst_first = images[np.argsort(measures[images], kind="stable")]
        found[flaw] = {int(image): float(measures[image]) for image in worst_first}
        has_flaw[images] = True
    return found


def outliers(nearest: Neighbours, duplicate_set: np.ndarray) -> dict[int, float]:
    """Returns the images that are far from their neighbours, with that distance, worst first.

    An image's near-duplicates do not count as its neighbours.
    """
    is_other = duplicate_set[nearest.indexes] != duplicate_set[:, None]
    is_counted = is_other & (is_other.cumsum(axis=1) <= _OUTLIER_NEIGHBOURS)
    distances = (nearest.distances * is_counted).sum(axis=1) / np.maximum(is_counted.sum(axis=1), 1)
    low, high = np.percentile(distances, [25, 75])
    images = np.flatnonzero(distances > high + _OUTLIER_FENCE * (high - low))
    worst_first = images[np.argsort(-distances[images], kind="stable")]
    return {int(image): float(distances[image]) for image in worst_first}
