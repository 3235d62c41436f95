"""Fits the threshold at which an image is flagged, so that new images reach a target recall.

An image's score is the sum of the flagged classes' probabilities. It is a positive if it has one of
those classes. The images of one group, such as the photos of one part, tend to be missed together.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hparams import Config, errors
from hparams.errors import UserError
from training.evaluation import intervals

_MAX_FOLDS = 100  # Up to this many groups, cross-validation leaves out one at a time.
_ROUNDING = 1e-9  # 1 - 0.9 is not exactly 0.1.


class Sample(NamedTuple):
    """Images that the model was not trained on. Each array has a value for each image."""

    scores: np.ndarray
    is_positive: np.ndarray
    groups: np.ndarray

    def subset(self, selected: np.ndarray) -> Sample:
        return Sample(*(values[selected] for values in self))


class ThresholdFit(NamedTuple):
    threshold: float
    recall: float
    recall_interval: list[float]
    false_alarm_rate: float
    false_alarm_interval: list[float]


def class_mask(config: Config, flag_classes: Sequence[str]) -> np.ndarray:
    """Returns float32 [classes], with a 1 for each class that --flag_classes names."""
    class_names = config.data.class_names or ()
    mask = np.zeros(len(class_names), np.float32)
    for value in flag_classes:
        names = [value] if value in class_names else [name.strip() for name in value.split(",")]
        for name in names:
            if name not in class_names:
                raise errors.unknown("class", name, class_names)
            mask[class_names.index(name)] = 1
    if mask.all() and not config.data.multiclass:
        raise UserError(
            "--flag_classes names every class, so every image would be flagged. Leave out the "
            "classes that need no attention.",
            code="all_classes_flagged",
        )
    return mask


def has_flagged_class(labels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns which images are positives. `labels` has each one's class ids, padded with -1."""
    return np.isin(labels, np.flatnonzero(mask)).sum(axis=-1) > 0


def num_positives_needed(target_recall: float) -> int:
    """Returns the fewest independent positives among which one miss still meets the target."""
    return math.ceil(1 / (1 - target_recall) - _ROUNDING)


def num_independent_positives(sample: Sample) -> int:
    """Returns the number of groups with a positive. Groups of uneven size count as fewer."""
    groups = sample.groups[sample.is_positive]
    if len(groups) == 0:
        return 0
    return math.floor(len(groups) / _typical_group_size(groups) + _ROUNDING)


def fit(sample: Sample, target_recall: float) -> ThresholdFit:
    """Fits the threshold on all the images, and measures its results by cross-validation."""
    _, group_indexes = np.unique(sample.groups, return_inverse=True)
    # The groups with positives are dealt out first, so that no fold gets all of them.
    has_positive = np.bincount(group_indexes, sample.is_positive) > 0
    positions = np.argsort(np.argsort(~has_positive, kind="stable"))
    folds = positions[group_indexes] % _MAX_FOLDS

    is_flagged = np.zeros(len(folds), bool)
    for fold in np.unique(folds):
        is_held_out = folds == fold
        fold_threshold = threshold(sample.subset(~is_held_out), target_recall)
        is_flagged[is_held_out] = sample.scores[is_held_out] >= fold_threshold

    is_caught = is_flagged[sample.is_positive]
    is_false_alarm = is_flagged[~sample.is_positive]
    # The misses come from a handful of groups, too few to show how alike a group's images are. So
    # for recall, as for the threshold, a group is one trial.
    num_positive_trials = num_independent_positives(sample)
    num_negative_trials = intervals.effective_size(
        is_false_alarm, sample.groups[~sample.is_positive]
    )
    recall = float(is_caught.mean())
    false_alarm_rate = float(is_false_alarm.mean())
    return ThresholdFit(
        threshold=threshold(sample, target_recall),
        recall=recall,
        recall_interval=_prediction_interval(recall, num_positive_trials),
        false_alarm_rate=false_alarm_rate,
        false_alarm_interval=_prediction_interval(false_alarm_rate, num_negative_trials),
    )


def threshold(sample: Sample, target_recall: float) -> float:
    """Returns a threshold whose expected recall on new groups is at least the target.

    A threshold that just meets the target on the sample falls short on new images. So this is
    conformal risk control: the sample must meet the target even with
    one more group of positives, all of them missed.
    """
    positives = sample.subset(sample.is_positive)
    extra_misses = _typical_group_size(positives.groups)
    max_misses = (1 - target_recall) * (len(positives.scores) + extra_misses) - extra_misses
    lowest_to_catch = np.sort(positives.scores)[max(0, math.floor(max_misses + _ROUNDING))]

    # Down to the next negative, a lower threshold catches more and raises no more false alarms.
    # Halfway there, a runtime's rounding moves neither image across it.
    negatives = sample.scores[~sample.is_positive]
    highest_to_pass = negatives[negatives < lowest_to_catch].max(initial=0)
    halfway = (lowest_to_catch + highest_to_pass) / 2
    return float(max(halfway, np.nextafter(highest_to_pass, lowest_to_catch)))


def _typical_group_size(groups: np.ndarray) -> float:
    """Returns the mean size of the group that a random image is in."""
    _, sizes = np.unique(groups, return_counts=True)
    return float(np.sum(sizes**2) / np.sum(sizes))


def _prediction_interval(rate: float, num_trials: float) -> list[float]:
    """Returns [low, high], which holds the rate of as many new trials with probability 95%.

    The mean of the old rate and the new one lies in Wilson's interval for all the trials.
    """
    means = intervals.wilson(rate, 2 * num_trials)
    return [float(np.clip(2 * mean - rate, 0, 1)) for mean in means]
