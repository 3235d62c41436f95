"""Labels that a linear probe doubts, judged by fits that did not see the image."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from training.probe import linear

_RANKED = 100  # At least. All that are believed wrong are ranked too.
_SET_ASIDE_FROM = 3  # The odds of a suggestion over the label, from which no second fit learns it.


class Suspect(NamedTuple):
    image: int
    suggested: list[int]
    confidence: float  # The probability that the label is wrong.
    believed_wrong: bool


class Verdict(NamedTuple):
    suspects: list[Suspect]  # Worst first.
    accuracy: float | None  # The probe's, out of fold, on the labels as they are.


class _Doubts(NamedTuple):
    of_label: np.ndarray  # Its probability.
    suggested: np.ndarray  # Marks, as `hot` has them.
    of_suggested: np.ndarray
    usual: np.ndarray  # What the probe gives that answer, on average, where it is the label.


def judge(values: np.ndarray, hot: np.ndarray, groups: np.ndarray, multi_label: bool) -> Verdict:
    """A group is held out whole, so that no twin vouches for a label that it shares."""
    units = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-30)
    fit = functools.partial(linear.fit, units, hot, sigmoid=multi_label, all_folds=True)
    doubts_of = _doubts_of_marks if multi_label else _doubts_of_class
    first = fit(groups=groups)
    # Where no other fold has an image's class, the probe cannot but disagree.
    judged = np.flatnonzero(first.shares)
    if not len(judged) or (hot.any(0).sum() < 2 and not multi_label):
        return Verdict([], None)
    # Wrong labels make the first fit timid, and a fit without them is too sure. Both have a say.
    doubts = doubts_of(first.probabilities, hot)
    is_plausible = doubts.of_suggested < _SET_ASIDE_FROM * doubts.of_label
    second = fit(is_plausible.astype(float), groups)
    doubts = doubts_of((first.probabilities + second.probabilities)[judged] / 2, hot[judged])

    # Confident learning (Northcutt et al., 2021).
    is_wrong = (doubts.of_suggested > 0.5) & (doubts.of_suggested >= doubts.usual)
    suspects = [
        Suspect(
            int(judged[row]),
            np.flatnonzero(doubts.suggested[row]).tolist(),
            1 - float(doubts.of_label[row]),
            bool(is_wrong[row]),
        )
        for rank, row in enumerate(np.argsort(doubts.of_label, kind="stable"))
        if rank < _RANKED or is_wrong[row]
    ]
    return Verdict(suspects, first.accuracy)


def _doubts_of_class(probabilities: np.ndarray, hot: np.ndarray) -> _Doubts:
    """The likeliest other class is suggested."""
    best = np.where(hot, -1, probabilities).argmax(1)
    suggested = best[:, None] == np.arange(hot.shape[1])
    usual = _mean(probabilities, hot)[best]
    return _Doubts(probabilities[hot], suggested, probabilities[suggested], usual)


def _doubts_of_marks(probabilities: np.ndarray, hot: np.ndarray) -> _Doubts:
    """The least likely mark, present or absent, is turned."""
    agreement = np.where(hot, probabilities, 1 - probabilities)
    turned = agreement.argmin(1)[:, None] == np.arange(hot.shape[1])
    usual = np.where(hot, _mean(agreement, ~hot), _mean(agreement, hot))
    return _Doubts(agreement[turned], hot ^ turned, 1 - agreement[turned], usual[turned])


def _mean(values: np.ndarray, where: np.ndarray) -> np.ndarray:
    return (values * where).sum(0) / np.maximum(where.sum(0), 1)
