"""Measures how well a model's probabilities match its accuracy.

That is shown by a reliability diagram, and by the accuracy and coverage that the model has when it
answers only above a confidence threshold.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tputrain.reports import figures
from tputrain.reports.answers import Answer
from training.evaluation import metrics

_TABLE_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_NUM_CURVE_POINTS = 200
_MIN_IMAGES_PER_BIN = 10


class Coverage(NamedTuple):
    threshold: float
    answered: float  # The fraction of images whose top probability reaches the threshold.
    accuracy: float | None  # The top-1 accuracy on those images. None if there are none.


class Confidence:
    """Computes the charts and the table of a report's Confidence section."""

    colours = {"this model": figures.colour(1), "perfectly calibrated": "#9aa3b2"}

    def __init__(self, answers: Sequence[Answer]) -> None:
        self._num_images = len(answers)
        finite = [answer for answer in answers if answer.predicted is not None]
        self._probabilities = np.array([answer.probability for answer in finite], np.float32)
        self._is_correct = np.array([answer.top1_is_a_label for answer in finite], bool)

    def coverage(self, threshold: float) -> Coverage:
        """Returns the result of answering only when the top probability reaches `threshold`."""
        is_correct = self._is_correct[self._probabilities >= threshold]
        accuracy = is_correct.mean() if len(is_correct) else None
        return Coverage(threshold, len(is_correct) / self._num_images, accuracy)

    def table(self) -> list[Coverage]:
        return [self.coverage(threshold) for threshold in _TABLE_THRESHOLDS]

    def reliability(self) -> figures.Points:
        """Returns the reliability diagram: (mean probability, accuracy) for each confidence bin.

        The bins are those of the expected calibration error. Sparse ones are merged with their
        neighbours, since the accuracy of a few images is mostly noise.
        """
        bins = metrics.confidence_bin(self._probabilities).numpy()
        points = []
        first_bin = 0
        for last_bin in np.unique(bins):
            in_range = (first_bin <= bins) & (bins <= last_bin)
            num_remaining = (bins > last_bin).sum()
            both_are_large_enough = min(in_range.sum(), num_remaining) >= _MIN_IMAGES_PER_BIN
            if num_remaining == 0 or both_are_large_enough:
                mean_probability = float(self._probabilities[in_range].mean())
                points.append((mean_probability, self._is_correct[in_range].mean()))
                first_bin = last_bin + 1
        return points

    def charts(self) -> list[figures.Chart]:
        """Returns the reliability diagram and the accuracy-coverage curve, unless one is a dot."""
        if len(self._probabilities) == 0:
            return []
        charts = []
        reliability = self.reliability()
        if len(reliability) > 1:
            lines = {"perfectly calibrated": [(0, 0), (1, 1)], "this model": reliability}
            charts.append(figures.chart("Accuracy", lines, ".0%", "predicted probability", ".0%"))
        curve = self._coverage_curve()
        if len(curve) > 1:
            lines = {"this model": curve}
            charts.append(figures.chart("Accuracy", lines, ".0%", "fraction answered", ".0%"))
        return charts

    def _coverage_curve(self) -> figures.Points:
        quantiles = np.linspace(0, 1, _NUM_CURVE_POINTS)
        thresholds = np.unique(np.quantile(self._probabilities, quantiles, method="lower"))
        rows = [self.coverage(threshold) for threshold in thresholds]
        return [(row.answered, row.accuracy or 0) for row in rows]
