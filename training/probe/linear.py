"""Logistic regression, with its L2 penalty chosen by cross-validation. It needs no TensorFlow.

The objective is the weighted mean of the examples' losses, plus `l2 / 2` times the squared distance
between the kernel and a prior. The prior is zero unless one is given.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special
from threadpoolctl import ThreadpoolController

FOLDS = 5
_ENOUGH_HELD_OUT = 5000  # Once this many examples have been held out, no more folds are used.
_PENALTIES = 10 ** np.arange(2, -5.1, -0.5)  # For features that are scaled to a mean variance of 1.
_DEFAULT_PENALTY = 0.1  # If no class has enough examples for cross-validation.
_PATIENCE = 2  # The search ends after this many penalties in a row without improvement.
_BIAS_PENALTY = 1e-6  # Keeps the bias of a class without examples finite.
_MIN_WORK_FOR_THREADS = 10**8  # Multiply-adds. For less, BLAS's threads mostly wait.
_LBFGS_OPTIONS = {"maxiter": 300, "maxcor": 5, "gtol": 1e-5, "ftol": 1e-6}


class Classifier(NamedTuple):
    kernel: np.ndarray  # [features, classes]
    bias: np.ndarray


@dataclass(frozen=True)
class Fit:
    """The classifier fitted to all examples, and the out-of-fold results of cross-validation."""

    kernel: np.ndarray
    bias: np.ndarray
    l2: float
    held_out: np.ndarray  # The sorted indexes of the held-out examples.
    # The arrays below have a row for each held-out example.
    logits: np.ndarray
    probabilities: np.ndarray
    losses: np.ndarray
    # The examples' weights in the scores. They sum to 1, and are 0 if no other fold has the class.
    shares: np.ndarray
    correct: np.ndarray  # Whether the top-1 prediction is right.

    @property
    def loss(self) -> float:
        return float(self.shares @ self.losses)

    @property
    def accuracy(self) -> float | None:
        return float(self.shares @ self.correct) if self.shares.any() else None


class _Trial(NamedTuple):
    """The out-of-fold results of one penalty."""

    penalty: float
    mean_loss: float
    losses: np.ndarray
    logits: np.ndarray
    probabilities: np.ndarray
    solution: np.ndarray  # Of the first fold, as a warm start for the final fit.


def memory(examples: int, width: int, classes: int) -> int:
    """Estimates the peak bytes of `fit` and its input, for `width` features per example."""
    return 4 * examples * (5 * width + 8 * classes) + 8 * 32 * width * classes


def fit(
    values: np.ndarray,
    targets: np.ndarray,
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
    """Fits a classifier to the features `values` and the multi-hot `targets`.

    Examples with the same value in `groups` stay in the same fold. `sigmoid` fits a binary
    classifier to each class, in place of one softmax. `all_folds` holds out every example once,
    even in a large data set.
    """
    targets = targets.astype(bool)
    if weights is None:
        weights = np.ones(len(values))
    if groups is None:
        groups = np.arange(len(values))

    fold_ids = folds(targets, groups, seed)
    used_folds = np.unique(fold_ids)
    if not all_folds:
        examples_in_earlier_folds = np.searchsorted(np.sort(fold_ids), used_folds)
        used_folds = used_folds[examples_in_earlier_folds < _ENOUGH_HELD_OUT]
    held_out = np.flatnonzero(np.isin(fold_ids, used_folds))
    shares = _scoring_weights(targets, weights, fold_ids, held_out, sigmoid)

    problem = _Problem(values, targets, sigmoid, prior, has_bias)
    best = _search_penalty(problem, weights, fold_ids, held_out, shares, between_fits)
    classifier = problem.classifier(problem.solve(weights, best.penalty, best.solution))
    return Fit(
        kernel=classifier.kernel,
        bias=classifier.bias,
        l2=float(best.penalty * problem.scale**2),
        held_out=held_out,
        logits=best.logits,
        probabilities=best.probabilities,
        losses=best.losses,
        shares=shares,
        correct=targets[held_out, best.logits.argmax(axis=1)],
    )


def _scoring_weights(
    targets: np.ndarray,
    weights: np.ndarray,
    fold_ids: np.ndarray,
    held_out: np.ndarray,
    sigmoid: bool,
) -> np.ndarray:
    """Normalises the held-out examples' weights. One whose class is in no other fold gets 0."""
    shares = weights[held_out].astype(np.float64)
    for fold in np.unique(fold_ids[held_out]):
        is_trained_class = targets[(fold_ids != fold) & (weights > 0)].any(axis=0)
        if sigmoid:  # Absent labels can be scored too, as long as something was learnt.
            is_unlearnable = ~is_trained_class.any()
        else:
            is_unlearnable = ~targets[held_out][:, is_trained_class].any(axis=1)
        shares[(fold_ids[held_out] == fold) & is_unlearnable] = 0
    return _normalize(shares)


def _search_penalty(
    problem: _Problem,
    weights: np.ndarray,
    fold_ids: np.ndarray,
    held_out: np.ndarray,
    shares: np.ndarray,
    between_fits: Callable[[], None],
) -> _Trial:
    """Tries ever smaller penalties, and returns the one with the lowest held-out loss."""
    penalties = _PENALTIES if shares.any() else [_DEFAULT_PENALTY]
    used_folds = np.unique(fold_ids[held_out])
    # Each fold starts from its solution for the previous penalty.
    solutions = dict.fromkeys(used_folds, problem.zero_solution)
    best = None
    trials_since_best = 0
    for penalty in penalties:
        logits = np.empty((len(held_out), problem.targets.shape[1]), np.float32)
        for fold in used_folds:
            in_fold = fold_ids == fold
            solutions[fold] = problem.solve(weights * ~in_fold, penalty, solutions[fold])
            logits[in_fold[held_out]] = problem.logits(solutions[fold])[in_fold]
            between_fits()
        losses, probabilities = _cross_entropy(logits, problem.targets[held_out], problem.sigmoid)
        mean_loss = shares @ losses
        if best is None or mean_loss < best.mean_loss:
            solution = solutions[used_folds[0]]
            best = _Trial(penalty, mean_loss, losses, logits, probabilities, solution)
            trials_since_best = 0
        else:
            trials_since_best += 1
            if trials_since_best == _PATIENCE:
                break
    assert best is not None
    return best


def folds(targets: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Returns each example's fold, for stratified group k-fold cross-validation.

    A group is never split, and each class is spread over the folds as evenly as that allows.
    """
    num_classes = targets.shape[1]
    _, group_indexes, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    num_groups = len(group_sizes)

    # A group's stratum is the rank of its rarest class. Groups without labels form one more.
    rarest_first = np.argsort(targets.sum(axis=0), kind="stable")
    rarest_rank = targets[:, rarest_first].argmax(axis=1)
    example_strata = np.where(targets.any(axis=1), rarest_rank, num_classes)
    group_strata = np.full(num_groups, num_classes)
    np.minimum.at(group_strata, group_indexes, example_strata)

    # Stratum by stratum, and largest group first, each group joins the fold that has the fewest
    # examples of its stratum. (`np.lexsort` sorts by its last key first.)
    tie_breakers = np.random.default_rng(seed).random(num_groups)
    stratum_sizes = np.zeros((num_classes + 1, FOLDS), int)
    fold_sizes = np.zeros(FOLDS, int)
    group_folds = np.empty(num_groups, int)
    for group in np.lexsort((tie_breakers, -group_sizes, group_strata)):
        stratum = group_strata[group]
        fold = np.lexsort((fold_sizes, stratum_sizes[stratum]))[0]
        group_folds[group] = fold
        stratum_sizes[stratum, fold] += group_sizes[group]
        fold_sizes[fold] += group_sizes[group]
    return group_folds[group_indexes]


class _Problem:
    """The regression in the basis of the features' principal components.

    There, scaling each axis is a good preconditioner, so L-BFGS needs few iterations. A *solution*
    is a [components + 1, classes] array: the kernel minus the prior, with the bias as its last row.
    """

    def __init__(
        self,
        values: np.ndarray,
        targets: np.ndarray,
        sigmoid: bool,
        prior: Classifier | None,
        has_bias: bool,
    ) -> None:
        num_examples, num_classes = targets.shape
        self.sigmoid = sigmoid
        self.targets = targets.astype(np.float32)
        if not sigmoid:
            self.targets /= np.maximum(self.targets.sum(axis=1, keepdims=True), 1)
        self._prior = prior
        self._prior_logits = values @ prior.kernel + prior.bias if prior else np.float32(0)

        self._thread_pools = ThreadpoolController()
        self._max_threads = None if values.size * num_classes >= _MIN_WORK_FOR_THREADS else 1

        if has_bias:
            self._mean = values.mean(axis=0, dtype=np.float64).astype(np.float32)
        else:  # Only a bias could undo the centring.
            self._mean = np.zeros(values.shape[1], np.float32)
        centred = (values - self._mean).astype(np.float32, copy=False)
        with self._limited_threads():
            projected, singular_values, self._components = linalg.svd(
                centred, full_matrices=False, overwrite_a=True
            )
        # The features are divided by `scale`, so that their mean variance is 1.
        self.scale = float(np.linalg.norm(singular_values) / np.sqrt(values.size)) or 1.0
        projected *= singular_values / self.scale
        bias_input = np.full(num_examples, has_bias, np.float32)
        self._inputs = np.column_stack([projected, bias_input])
        variances = (singular_values / self.scale) ** 2 / num_examples
        self._variances = np.append(variances, 1)[:, None]
        self.zero_solution = np.zeros((len(self._variances), num_classes))

    def logits(self, solution: np.ndarray) -> np.ndarray:
        return self._inputs @ solution.astype(np.float32) + self._prior_logits

    def solve(self, weights: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
        """Minimises the objective with L-BFGS, starting from the solution `start`."""
        shares = _normalize(weights).astype(np.float32)
        penalties = np.append(np.full(len(start) - 1, penalty), _BIAS_PENALTY)[:, None]
        # With softmax, an example without a label has no loss and no gradient.
        target_sums = 1 if self.sigmoid else self.targets.sum(axis=1, keepdims=True)
        # The loss's curvature along an axis is about its variance times p(1 - p).
        preconditioner = 1 / np.sqrt(self._variances * 0.25 / start.shape[1] + penalties)

        def value_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            solution = parameters.reshape(start.shape) * preconditioner
            logits = self.logits(solution)
            losses, probabilities = _cross_entropy(logits, self.targets, self.sigmoid)
            logit_gradients = shares[:, None] * (probabilities * target_sums - self.targets)
            gradient = self._inputs.T @ logit_gradients + penalties * solution
            value = np.sum(shares * losses) + np.sum(penalties * solution**2) / 2
            return value, (gradient * preconditioner).ravel()

        with self._limited_threads():
            result = optimize.minimize(
                value_and_gradient,
                (start / preconditioner).ravel(),
                jac=True,
                method="L-BFGS-B",
                options=_LBFGS_OPTIONS,
            )
        return result.x.reshape(start.shape) * preconditioner

    def classifier(self, solution: np.ndarray) -> Classifier:
        """Converts a solution to a kernel and a bias for the original features."""
        kernel = self._components.T @ solution[:-1] / self.scale
        bias = solution[-1] - self._mean @ kernel
        if self._prior:
            kernel = kernel + self._prior.kernel
            bias = bias + self._prior.bias
        return Classifier(kernel.astype(np.float32), bias.astype(np.float32))

    def _limited_threads(self) -> contextlib.AbstractContextManager:
        return self._thread_pools.limit(limits=self._max_threads, user_api="blas")


def _normalize(weights: np.ndarray) -> np.ndarray:
    """Scales the weights to sum to 1, unless they are all 0."""
    return weights / (weights.sum() or 1)


def _cross_entropy(
    logits: np.ndarray, targets: np.ndarray, sigmoid: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each example's loss, and the probabilities."""
    if sigmoid:
        class_losses = np.logaddexp(0, logits) - targets * logits
        return class_losses.sum(axis=1, dtype=np.float64), special.expit(logits)
    log_probabilities = special.log_softmax(logits, axis=1)
    losses = -(targets * log_probabilities).sum(axis=1, dtype=np.float64)
    return losses, np.exp(log_probabilities)
