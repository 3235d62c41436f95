"""The classifier that is fitted again after every answer: logistic regression on the embeddings.

It has the objective and the solver of a probe's linear head. To be quick, it keeps one penalty,
computes no principal components, and starts each fit from the last one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from training.probe import linear

# Gives a classifier for these class names, which is known before any image is answered.
StartingRows = Callable[[Sequence[str]], linear.Classifier]

# On the sum of the losses, for embeddings that are scaled to a mean variance of 1.
_PENALTY = 10.0
_MAX_ITERATIONS = 100
_MAX_MULTIPLY_ADDS = 2e8  # Of a fit that starts from the last one. The next answer continues it.
_MIN_ITERATIONS = 3


class OnlineClassifier:
    """With `starting_rows`, it starts from those, and is penalised for its distance from them."""

    def __init__(self, multi_label: bool, starting_rows: StartingRows | None = None) -> None:
        self._multi_label = multi_label
        self._starting_rows = starting_rows
        self._class_names: list[str] = []
        self._prior: linear.Classifier | None = None
        self._solution = np.zeros((0, 0))  # The kernel minus the prior, with the bias below it.
        self._num_examples = 0
        self._fitted: linear.Classifier | None = None

    def fit(
        self,
        class_names: Sequence[str],
        values: np.ndarray,
        targets: np.ndarray,
        sample: np.ndarray,
    ) -> None:
        """Fits to `values` and their multi-hot `targets`. `sample` gives the embeddings' scale."""
        if list(class_names) != self._class_names:
            self._class_names = list(class_names)
            self._prior = self._starting_rows(class_names) if self._starting_rows else None
            self._solution = np.zeros((values.shape[1] + 1, len(class_names)))
            self._num_examples = 0
        if len(np.unique(np.packbits(targets, axis=1), axis=0)) < 2:
            self._fitted = self._prior  # All the answers are the same, so they teach nothing.
            return

        mean = sample.mean(axis=0)
        scale = float(np.sqrt(sample.var(axis=0).mean())) or 1.0
        penalties = np.append(np.full(values.shape[1], _PENALTY), linear.FEW_SHOT_BIAS_PENALTY)
        objective = linear.Objective(
            inputs=np.column_stack([(values - mean) / scale, np.ones(len(values), np.float32)]),
            prior_logits=self._prior.logits(values) if self._prior else np.float32(0),
            targets=targets.astype(np.float32),
            sigmoid=self._multi_label,
            weights=np.ones(len(values), np.float32),
            penalties=penalties[:, None],
        )
        options = {"maxiter": self._num_iterations(len(values)), "maxcor": 5, "ftol": 1e-5}
        self._solution = objective.minimize(self._solution, options)
        self._num_examples = len(values)

        kernel = self._solution[:-1] / scale
        bias = self._solution[-1] - mean @ kernel
        if self._prior:
            kernel, bias = kernel + self._prior.kernel, bias + self._prior.bias
        self._fitted = linear.Classifier(kernel.astype(np.float32), bias.astype(np.float32))

    def probabilities(self, values: np.ndarray) -> np.ndarray | None:
        """Returns None while there is nothing to go by."""
        if self._fitted is None:
            return None
        logits = self._fitted.logits(values)
        return special.expit(logits) if self._multi_label else special.softmax(logits, axis=1)

    def _num_iterations(self, num_examples: int) -> int:
        if num_examples >= 2 * self._num_examples:  # The last fit is a poor start.
            return _MAX_ITERATIONS
        affordable = _MAX_MULTIPLY_ADDS / (num_examples * self._solution.size)
        return int(np.clip(affordable, _MIN_ITERATIONS, _MAX_ITERATIONS))


def guesses(probabilities: np.ndarray, multi_label: bool) -> np.ndarray:
    """Returns each image's guessed classes, multi-hot."""
    if multi_label:
        return probabilities > 0.5
    return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])


def margins(probabilities: np.ndarray, multi_label: bool) -> np.ndarray:
    """Returns how much likelier each guess is than the next best one, from 0 to 1."""
    if multi_label:
        return np.abs(2 * probabilities - 1).min(axis=1)
    if probabilities.shape[1] < 2:
        return np.zeros(len(probabilities))
    second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
    return first - second
