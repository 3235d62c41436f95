"""A report's curves of recall against false alarms (ROC curves), as the threshold is lowered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tputrain.reports import figures
from tputrain.reports.answers import Answer

TABLE_RECALLS = (0.8, 0.9, 0.95, 0.99)
_MAX_CURVES = 6
_GRID = 400  # A chart gets at most one point for each cell of a grid this wide and high.


class Curve(NamedTuple):
    """The results of flagging images by the sum of some classes' probabilities."""

    class_ids: Sequence[int]
    # Each has a value for each threshold, from the highest.
    false_alarm_rates: np.ndarray
    recalls: np.ndarray

    def false_alarm_rate_at(self, recall: float) -> float:
        """Returns the lowest rate of false alarms with which this recall is reached."""
        return float(self.false_alarm_rates[np.searchsorted(self.recalls, recall)])

    def points(self) -> figures.Points:
        points = np.column_stack([self.false_alarm_rates, self.recalls])
        _, kept = np.unique(np.rint(points * _GRID), axis=0, return_index=True)
        return [(x, y) for x, y in points[kept].tolist()]


def curves(answers: Sequence[Answer], class_sets: Sequence[Sequence[int]]) -> list[Curve]:
    """Returns curves for the first few sets of classes that some images have, and others lack."""
    # An image whose outputs are not finite is never flagged.
    probabilities = np.nan_to_num([answer.probabilities for answer in answers], nan=-1)
    found: list[Curve] = []
    for class_ids in class_sets:
        wanted = set(class_ids)
        is_positive = np.array([not wanted.isdisjoint(answer.labels) for answer in answers])
        if is_positive.any() and not is_positive.all():
            scores = probabilities[:, class_ids].sum(axis=1)
            found.append(Curve(class_ids, *_roc(scores, is_positive)))
        if len(found) == _MAX_CURVES:
            break
    return found


def _roc(scores: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the false-alarm rate and the recall at each threshold, starting from 0 and 0."""
    _, ranks = np.unique(-scores, return_inverse=True)  # Equal scores are flagged together.
    false_alarms = np.append(0, np.bincount(ranks, ~is_positive).cumsum())
    caught = np.append(0, np.bincount(ranks, is_positive).cumsum())
    return false_alarms / false_alarms[-1], caught / caught[-1]
