"""95% confidence intervals for accuracies."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import Any

_Z_95 = statistics.NormalDist().inv_cdf(0.975)


def wilson(proportion: float, num_trials: int) -> list[float]:
    """Returns [low, high]: the Wilson score interval for a proportion of independent trials."""
    z2_over_n = _Z_95**2 / num_trials
    centre = (proportion + z2_over_n / 2) / (1 + z2_over_n)
    spread = math.sqrt(z2_over_n * proportion * (1 - proportion) + z2_over_n**2 / 4)
    half_width = spread / (1 + z2_over_n)
    low = max(0.0, centre - half_width)
    high = min(1.0, centre + half_width)
    # At 0 and 1, rounding error could put the proportion itself just outside.
    return [min(low, proportion), max(high, proportion)]


def for_accuracies(scores: Mapping[str, Any] | None) -> dict[str, list[float]]:
    """Returns the intervals of top-1 and top-5, the only scores that are proportions of images.

    There are none if the model was trained on some of the images, which are then a biased sample.
    """
    if not scores or scores.get("num_seen"):
        return {}
    return {key: wilson(scores[key], scores["num_examples"]) for key in ("acc_top1", "acc_top5")}
