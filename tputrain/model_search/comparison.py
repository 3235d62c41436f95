"""Scores candidates on held-out training images, and chooses between them.

Two candidates are compared on the images that both have predictions for. Images of one group are
not independent, so standard errors come from resampling whole groups.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from tputrain.model_search.candidates import Candidate, Measured, Trial
from training.evaluation import intervals
from training.evaluation.sample_f1 import sample_f1
from training.probe.out_of_fold import OutOfFold

TOP_1 = "acc_top1"
BALANCED = "balanced_accuracy"
SAMPLE_F1 = "sample_f1"  # For multi-label data: each image's F1, averaged over the images.

# With few images a standard error is many points, which is too much to give up for a cheaper model.
_MAX_TIE = 0.02


class ImageScores(NamedTuple):
    """Each array has a row for each held-out image."""

    indexes: np.ndarray  # In the training split.
    groups: np.ndarray
    weights: np.ndarray
    values: np.ndarray  # From 0 to 1.
    squared_errors: np.ndarray  # Of the probabilities. Their mean is the Brier score.

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))


class Difference(NamedTuple):
    mean: float
    standard_error: float

    @property
    def is_tie(self) -> bool:
        return abs(self.mean) <= min(self.standard_error, _MAX_TIE)


class Entry(NamedTuple):
    """A finished candidate."""

    trial: Trial
    model: Measured
    scores: ImageScores

    @property
    def candidate(self) -> Candidate:
        return self.trial.candidate

    @property
    def cost(self) -> tuple[float, int]:
        return self.model.latency_ms or math.inf, self.model.num_bytes


def image_scores(predictions: OutOfFold, metric: str) -> ImageScores:
    labels, logits = predictions.labels, predictions.logits
    weights = np.ones(len(labels))
    targets = (labels[:, :, None] == np.arange(logits.shape[1])).any(axis=1)
    if metric == SAMPLE_F1:
        probabilities = special.expit(logits)
        values = sample_f1(targets, logits > 0)
    else:
        probabilities = special.softmax(logits, axis=1)
        classes = labels[:, 0]
        values = (logits.argmax(axis=1) == classes).astype(float)
        if metric == BALANCED:
            weights = 1 / np.bincount(classes)[classes]
    values = np.where(np.isfinite(logits).all(axis=1), values, 0.0)
    squared_errors = np.nan_to_num((probabilities - targets) ** 2, nan=1).sum(axis=1)
    return ImageScores(predictions.indexes, predictions.groups, weights, values, squared_errors)


def interval(scores: ImageScores) -> list[float]:
    return intervals.share(scores.values, scores.groups, scores.weights)


def difference(one: ImageScores, other: ImageScores) -> Difference:
    """Returns how much better `one` is than `other`, on the images that they share."""
    _, rows, other_rows = np.intersect1d(one.indexes, other.indexes, return_indices=True)
    if len(rows) == 0:
        return Difference(0.0, 1.0)
    gains = one.values[rows] - other.values[other_rows]
    weights = one.weights[rows]
    mean = float(np.average(gains, weights=weights))
    return Difference(mean, intervals.standard_error(gains, one.groups[rows], weights))


def choose(entries: Sequence[Entry]) -> Entry:
    """Returns the cheapest entry that cannot be told apart from the best: the one-standard-error
    rule. Of entries that cost the same, it takes the higher score."""
    remaining = []
    for entry in entries:
        if not any(_loses_by_brier_score(entry.scores, other.scores) for other in entries):
            remaining.append(entry)
    by_cost = sorted(remaining or entries, key=lambda entry: (entry.cost, -entry.scores.mean))
    best = max(by_cost, key=lambda entry: entry.scores.mean)
    # With large data, two probes may hold out different images. Their gap can then have any sign.
    for entry in by_cost:
        gap = difference(entry.scores, best.scores)
        if gap.is_tie or gap.mean > 0:
            return entry
    return best


def winner(leading_probe: Entry | None, trained: Sequence[Entry]) -> Entry | None:
    """The probes were scored on five times as many images, so one of them is chosen first. A
    trained network then has to beat that one."""
    if leading_probe:
        trained = [entry for entry in trained if _beats(entry, leading_probe)]
    return choose(trained) if trained else leading_probe


def _loses_by_brier_score(one: ImageScores, other: ImageScores) -> bool:
    """With few images, the scores of a good and a poor model can look alike. Their probabilities
    may still tell them apart."""
    gap = difference(one, other)
    if gap.standard_error <= _MAX_TIE or abs(gap.mean) > gap.standard_error:
        return False
    excess = difference(
        one._replace(values=one.squared_errors), other._replace(values=other.squared_errors)
    )
    return excess.mean > 2 * excess.standard_error


def _beats(trained: Entry, probe: Entry) -> bool:
    gain = difference(trained.scores, probe.scores)
    if trained.cost == probe.cost:
        return gain.mean >= 0  # It began as that probe, and training seldom makes it worse.
    if gain.standard_error > _MAX_TIE:
        # So few images would also show a tie for a much worse model.
        return gain.mean > 2 * gain.standard_error
    if gain.is_tie:
        return trained.cost < probe.cost
    return gain.mean > 0
