"""The report's curves of recall against false alarms, and its confusions of several labels."""

import numpy as np
import pytest
from sklearn.metrics import auc, roc_curve

from tputrain.reports import answers, recall_curves
from tputrain.reports.answers import Answer


def test_a_curve_is_scikit_learns_even_among_ties():
    random = np.random.default_rng(0)
    labels = random.integers(0, 3, 5000)  # No image has class 3.
    probabilities = (random.random((5000, 4)) + 0.3 * np.eye(4)[labels]).round(2)
    rows = [
        Answer("", [label], 0, 0.0, None, probabilities=row)
        for label, row in zip(labels, probabilities, strict=True)
    ]
    (curve,) = recall_curves.curves(rows, [[3], [0, 2], [0, 1, 2]])
    scores = probabilities[:, [0, 2]].sum(axis=1)
    false_alarms, recalls, _ = roc_curve(labels != 1, scores, drop_intermediate=False)
    assert curve.false_alarm_rates == pytest.approx(false_alarms)
    assert curve.recalls == pytest.approx(recalls)
    assert curve.false_alarm_rate_at(0.95) == pytest.approx(false_alarms[recalls >= 0.95].min())
    assert auc(*np.transpose(curve.points())) == pytest.approx(
        auc(false_alarms, recalls), abs=0.002
    )


@pytest.mark.parametrize(
    ("given", "cells"),
    [
        ([0, 1, 2], [(0, 0), (1, 1)]),
        ([1, 2], [(0, 2), (1, 1)]),
        ([1], [(0, answers.NO_LABEL), (1, 1)]),
    ],
)
def test_several_labels_are_confused_as_their_recall_counts_them(given, cells):
    answer = Answer("", [0, 1], 1, 0.9, None, predicted_labels=given)
    assert list(answers._confusion_cells(answer)) == cells
