"""How far a model's probabilities can be trusted: its reliability diagram, and the accuracy that
is left when it answers only above a threshold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tputrain.reports import figures
from tputrain.reports.answers import Answer
from training.evaluation import metrics

_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_CURVE_POINTS = 200
_FEWEST_IN_A_BIN = 10


class Coverage(NamedTuple):
    threshold: float
    answered: float  # The share of the images whose highest probability reaches the threshold.
    accuracy: float | None  # Among those.


class Confidence:
    colours = {"this model": figures.colour(1), "perfectly calibrated": "#9aa3b2"}

    def __init__(self, answers: Sequence[Answer]) -> None:
        self._count = len(answers)
        given = [answer for answer in answers if answer.guess is not None]
        self._probability = np.array([answer.probability for answer in given], np.float32)
        self._is_correct = np.array([answer.is_top1 for answer in given], bool)

    def at(self, threshold: float) -> Coverage:
        kept = self._is_correct[self._probability >= threshold]
        return Coverage(threshold, len(kept) / self._count, kept.mean() if len(kept) else None)

    def table(self) -> list[Coverage]:
        return list(map(self.at, _THRESHOLDS))

    def reliability(self) -> figures.Points:
        """The mean probability and the accuracy in each bin of the calibration error. Sparse bins
        are joined, since that of one image could only be at 0% or 100%."""
        bins = metrics.confidence_bin(self._probability).numpy()
        members, start = [], 0
        for last in np.unique(bins):
            inside, later = (start <= bins) & (bins <= last), (bins > last).sum()
            if not later or min(inside.sum(), later) >= _FEWEST_IN_A_BIN:
                members.append(inside)
                start = last + 1
        return [(float(self._probability[m].mean()), self._is_correct[m].mean()) for m in members]

    def charts(self) -> list[figures.Chart]:
        if not len(self._probability):
            return []
        levels = np.quantile(self._probability, np.linspace(0, 1, _CURVE_POINTS), method="lower")
        curve = [(row.answered, row.accuracy or 0) for row in map(self.at, np.unique(levels))]
        diagram = {"perfectly calibrated": [(0, 0), (1, 1)], "this model": self.reliability()}
        return [
            figures.chart("Accuracy", diagram, ".0%", "stated probability", ".0%"),
            figures.chart("Accuracy", {"this model": curve}, ".0%", "share answered", ".0%"),
        ]
