"""The area under the ROC curve: how often a positive example scores above a negative one."""

from __future__ import annotations

import numpy as np


def one_vs_rest(probabilities: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Averages the areas of the classes that have both positive and negative examples.

    Both arrays are [examples, classes]. Returns None if no class has both.
    """
    areas = []
    for column, mask in zip(probabilities.T, is_positive.T, strict=True):
        if mask.any() and not mask.all():
            areas.append(_area(column[mask], np.sort(column[~mask])))
    return float(np.mean(areas)) if areas else None


def _area(positives: np.ndarray, sorted_negatives: np.ndarray) -> float:
    """A tie counts as a half."""
    below = np.searchsorted(sorted_negatives, positives, side="left")
    below_or_tied = np.searchsorted(sorted_negatives, positives, side="right")
    return float(np.mean(below + below_or_tied) / 2 / len(sorted_negatives))
