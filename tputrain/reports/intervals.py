"""Confidence intervals of scores, where there is a sound one."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import Any

_Z = statistics.NormalDist().inv_cdf(0.975)


def wilson(share: float, count: int) -> list[float]:
    """The ends of Wilson's 95% score interval, for a share of `count` independent trials."""
    extra = _Z**2 / count
    centre = (share + extra / 2) / (1 + extra)
    radius = math.sqrt(extra * share * (1 - share) + extra**2 / 4) / (1 + extra)
    return [min(share, max(0.0, centre - radius)), max(share, min(1.0, centre + radius))]


def of_scores(scores: Mapping[str, Any] | None) -> dict[str, list[float]]:
    """Only the accuracies are shares of images, and images trained on are no fair sample."""
    if not scores or scores.get("num_seen"):
        return {}
    return {key: wilson(scores[key], scores["num_examples"]) for key in ("acc_top1", "acc_top5")}
