"""Logistic regression, with its L2 penalty chosen by cross-validation. No TensorFlow.

The objective is the weighted mean of the examples' losses plus `l2 / 2` times the squared distance
of the kernel from a prior, which is zero unless one is given.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special
from threadpoolctl import ThreadpoolController

FOLDS = 5
_ENOUGH_HELD_OUT = 5000  # To choose a penalty by. A large set leaves its other folds untried.
_PENALTIES = 10 ** np.arange(2, -5.1, -0.5)  # For features whose mean variance is 1.
_USUAL_PENALTY = 0.1  # Where no class has enough examples for cross-validation.
_PATIENCE = 2  # Penalties in a row that score worse, before the search ends.
_BIAS_PENALTY = 1e-6  # Keeps the bias of a class without examples finite.
_WORTH_THREADS = 10**8  # Multiply-adds. In smaller products, BLAS's threads only wait for work.
_LBFGS = {"maxiter": 300, "maxcor": 5, "gtol": 1e-5, "ftol": 1e-6}


class Classifier(NamedTuple):
    kernel: np.ndarray  # [features, classes]
    bias: np.ndarray


@dataclass(frozen=True)
class Fit:
    """The classifier fitted to all examples, and the out-of-fold answers of those held out."""

    kernel: np.ndarray
    bias: np.ndarray
    l2: float
    held_out: np.ndarray  # Row indexes, rising. The rest have a row for each.
    logits: np.ndarray
    probabilities: np.ndarray
    losses: np.ndarray
    # What each counts for in the scores: its weight, or 0 if its class was in no other fold.
    shares: np.ndarray
    correct: np.ndarray

    @property
    def loss(self) -> float:
        return float(self.shares @ self.losses)

    @property
    def accuracy(self) -> float | None:
        return float(self.shares @ self.correct) if self.shares.any() else None


def memory(examples: int, width: int, classes: int) -> int:
    """Roughly the most bytes that `fit` and its input take up."""
    return 4 * examples * (5 * width + 8 * classes) + 8 * 32 * width * classes


def fit(
    values: np.ndarray,
    hot: np.ndarray,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    *,
    sigmoid: bool = False,
    seed: int = 0,
    all_folds: bool = False,
    prior: Classifier | None = None,
    has_bias: bool = True,
    between_fits: Callable[[], None] = lambda: None,
) -> Fit:
    """`hot` marks each row's classes. `sigmoid` takes each class as a question of its own."""
    count, hot = len(values), hot.astype(bool)
    weights = np.ones(count) if weights is None else weights
    fold_of = folds(hot, np.arange(count) if groups is None else groups, seed)
    tried = np.unique(fold_of)
    if not all_folds:
        before = np.searchsorted(np.sort(fold_of), tried)
        tried = tried[before < _ENOUGH_HELD_OUT]
    held_out = np.flatnonzero(np.isin(fold_of, tried))
    shares = weights[held_out].astype(np.float64)
    for fold in tried:
        learnt = hot[(fold_of != fold) & (weights > 0)].any(0)
        hopeless = ~learnt.any() if sigmoid else ~hot[held_out][:, learnt].any(1)
        shares[(fold_of[held_out] == fold) & hopeless] = 0
    shares /= shares.sum() or 1

    problem = _Problem(values, hot, sigmoid, prior, has_bias)
    solutions = dict.fromkeys(tried, problem.start)
    best, worse = None, 0
    for penalty in _PENALTIES if shares.any() else [_USUAL_PENALTY]:
        logits = np.empty((len(held_out), hot.shape[1]), np.float32)
        for fold, start in solutions.items():
            solutions[fold] = problem.solve(weights * (fold_of != fold), penalty, start)
            logits[fold_of[held_out] == fold] = problem.logits(solutions[fold])[fold_of == fold]
            between_fits()
        losses, probabilities = _losses(logits, problem.targets[held_out], sigmoid)
        if best is None or shares @ losses < shares @ best[0]:
            best, worse = (losses, logits, probabilities, penalty, solutions[tried[0]]), 0
        elif (worse := worse + 1) == _PATIENCE:
            break
    assert best is not None
    losses, logits, probabilities, penalty, start = best
    return Fit(
        *problem.classifier(problem.solve(weights, penalty, start)),
        l2=float(penalty * problem.scale**2),
        held_out=held_out,
        logits=logits,
        probabilities=probabilities,
        losses=losses,
        shares=shares,
        correct=hot[held_out, logits.argmax(1)],
    )


def folds(hot: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Each row's fold. A group stays whole, and each class is spread as evenly as that allows."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    frequencies = hot.sum(0)
    rarest_first = np.argsort(frequencies, kind="stable")
    # A group goes by the rarest of its classes. One without labels has a stratum past the last.
    ranks = np.where(hot.any(1), hot[:, rarest_first].argmax(1), hot.shape[1])
    strata = np.full(len(sizes), hot.shape[1])
    np.minimum.at(strata, group_of, ranks)
    chance = np.random.default_rng(seed).random(len(sizes))
    filled, fold_of = np.zeros((hot.shape[1] + 1, FOLDS), int), np.empty(len(sizes), int)
    totals = np.zeros(FOLDS, int)
    for group in np.lexsort((chance, -sizes, strata)):
        fold = fold_of[group] = np.lexsort((totals, filled[strata[group]]))[0]
        filled[strata[group], fold] += sizes[group]
        totals[fold] += sizes[group]
    return fold_of[group_of]


class _Problem:
    """The examples along their principal axes, where rescaling each axis makes L-BFGS quick.

    A solution is the kernel's difference from the prior on those axes, over a row for the bias.
    """

    def __init__(
        self,
        values: np.ndarray,
        hot: np.ndarray,
        sigmoid: bool,
        prior: Classifier | None,
        has_bias: bool,
    ) -> None:
        self._sigmoid, self._prior = sigmoid, prior
        self._offsets = values @ prior.kernel + prior.bias if prior else np.float32(0)
        self.targets = hot.astype(np.float32)
        if not sigmoid:
            self.targets /= np.maximum(self.targets.sum(1, keepdims=True), 1)
        self._centre = values.mean(0, np.float64).astype(np.float32) * has_bias
        centred = (values - self._centre).astype(np.float32, copy=False)
        threads = None if values.size * hot.shape[1] >= _WORTH_THREADS else 1
        self._threads = functools.partial(
            ThreadpoolController().limit, limits=threads, user_api="blas"
        )
        with self._threads():
            left, lengths, self._axes = linalg.svd(centred, full_matrices=False, overwrite_a=True)
        self.scale = float(np.linalg.norm(lengths) / np.sqrt(values.size)) or 1.0
        left *= lengths / self.scale
        self._inputs = np.column_stack([left, np.full(len(values), has_bias, np.float32)])
        self._variances = np.append((lengths / self.scale) ** 2 / len(values), 1)[:, None]
        self.start = np.zeros((len(self._variances), hot.shape[1]))

    def logits(self, solution: np.ndarray) -> np.ndarray:
        return self._inputs @ solution.astype(np.float32) + self._offsets

    def solve(self, weights: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
        shares = (weights / (weights.sum() or 1)).astype(np.float32)
        penalties = np.append(np.full(len(start) - 1, penalty), _BIAS_PENALTY)[:, None]
        totals = 1 if self._sigmoid else self.targets.sum(1, keepdims=True)
        # The loss's curvature along an axis is near its variance times p(1 - p).
        units = 1 / np.sqrt(self._variances * 0.25 / start.shape[1] + penalties)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            solution = flat.reshape(start.shape) * units
            losses, probabilities = _losses(self.logits(solution), self.targets, self._sigmoid)
            slopes = shares[:, None] * (probabilities * totals - self.targets)
            gradient = self._inputs.T @ slopes + penalties * solution
            value = np.sum(shares * losses) + np.sum(penalties * solution**2) / 2
            return value, (gradient * units).ravel()

        first = (start / units).ravel()
        with self._threads():
            found = optimize.minimize(objective, first, jac=True, method="L-BFGS-B", options=_LBFGS)
        return found.x.reshape(start.shape) * units

    def classifier(self, solution: np.ndarray) -> Classifier:
        """For the features as they were given."""
        kernel = self._axes.T @ solution[:-1] / self.scale
        bias = solution[-1] - self._centre @ kernel
        if self._prior:
            kernel, bias = kernel + self._prior.kernel, bias + self._prior.bias
        return Classifier(kernel.astype(np.float32), bias.astype(np.float32))


def _losses(
    logits: np.ndarray, targets: np.ndarray, sigmoid: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's loss, and the probabilities."""
    if sigmoid:
        terms = np.logaddexp(0, logits) - targets * logits
        return terms.sum(1, np.float64), special.expit(logits)
    logs = special.log_softmax(logits, 1)
    return -(targets * logs).sum(1, np.float64), np.exp(logs)
