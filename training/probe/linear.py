"""Logistic regression, with its L2 penalty chosen by cross-validation. It needs no TensorFlow.

The objective is the weighted mean of the examples' losses, plus `l2 / 2` times the squared distance
between the kernel and a prior. The prior is zero unless one is given. A bias is free, except in a
class that the prior knows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize
from threadpoolctl import ThreadpoolController

from training.probe.cross_validation import (
    CrossValidation,
    Validation,
    cross_entropy,
    logit_gradients,
    normalize,
)

_PENALTIES = 10 ** np.arange(2, -5.1, -0.5)  # For features that are scaled to a mean variance of 1.
_DEFAULT_PENALTY = 0.1  # If no class has enough examples for cross-validation.
_PATIENCE = 2  # The search ends after this many penalties in a row without improvement.
_BIAS_PENALTY = 1e-6  # Keeps the bias of a class without examples finite.
# On the sum of the losses, so it matters only with few examples. Without it, a class that the prior
# knows would never be predicted if it had no example.
FEW_SHOT_BIAS_PENALTY = 0.1
_MIN_WORK_FOR_THREADS = 10**8  # Multiply-adds. For less, BLAS's threads mostly wait.
_LBFGS_OPTIONS = {"maxiter": 300, "maxcor": 5, "gtol": 1e-5, "ftol": 1e-6}


class Classifier(NamedTuple):
    kernel: np.ndarray  # [features, classes]
    bias: np.ndarray

    def logits(self, values: np.ndarray) -> np.ndarray:
        return values @ self.kernel + self.bias


@dataclass(frozen=True)
class Objective:
    """The weighted sum of the losses, plus half of each parameter's penalty times its square."""

    inputs: np.ndarray  # [examples, parameters of a class]
    prior_logits: np.ndarray | np.float32
    targets: np.ndarray
    sigmoid: bool
    weights: np.ndarray
    penalties: np.ndarray  # Broadcasts to [parameters of a class, classes].

    def minimize(
        self, start: np.ndarray, options: dict[str, float], preconditioner: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """Runs L-BFGS, with SciPy's `options`, on the parameters divided by `preconditioner`."""

        def value_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            solution = parameters.reshape(start.shape) * preconditioner
            logits = self.inputs @ solution.astype(np.float32) + self.prior_logits
            losses, probabilities = cross_entropy(logits, self.targets, self.sigmoid)
            errors = logit_gradients(probabilities, self.targets, self.sigmoid)
            gradient = self.inputs.T @ (self.weights[:, None] * errors) + self.penalties * solution
            value = np.sum(self.weights * losses) + np.sum(self.penalties * solution**2) / 2
            return value, (gradient * preconditioner).ravel()

        result = optimize.minimize(
            value_and_gradient,
            (start / preconditioner).ravel(),
            jac=True,
            method="L-BFGS-B",
            options=options,
        )
        return result.x.reshape(start.shape) * preconditioner


@dataclass(frozen=True)
class Fit:
    """The classifier fitted to all examples, and the results of cross-validation."""

    kernel: np.ndarray
    bias: np.ndarray
    l2: float
    validation: Validation


class _Trial(NamedTuple):
    """The out-of-fold results of one penalty."""

    penalty: float
    validation: Validation
    solution: np.ndarray  # Of the first fold, as a warm start for the final fit.


def memory(examples: int, width: int, classes: int) -> int:
    """Estimates the peak bytes of `fit` and its input, for `width` features per example."""
    return 4 * examples * (5 * width + 8 * classes) + 8 * 32 * width * classes


def uses_threads(examples: int, width: int, classes: int) -> bool:
    return examples * width * classes >= _MIN_WORK_FOR_THREADS


def fit(
    values: np.ndarray,
    examples: CrossValidation,
    *,
    prior: Classifier | None = None,
    has_bias: bool = True,
    between_fits: Callable[[], None] = lambda: None,
) -> Fit:
    """Fits a classifier to the features `values`, which have a row for each of `examples`."""
    problem = _Problem(values, examples.targets, examples.sigmoid, prior, has_bias)
    best = _search_penalty(problem, examples, between_fits)
    classifier = problem.classifier(problem.solve(examples.weights, best.penalty, best.solution))
    return Fit(
        kernel=classifier.kernel,
        bias=classifier.bias,
        l2=float(best.penalty * problem.scale**2),
        validation=best.validation,
    )


def _search_penalty(
    problem: _Problem, examples: CrossValidation, between_fits: Callable[[], None]
) -> _Trial:
    """Tries ever smaller penalties, and returns the one with the lowest held-out loss."""
    penalties = _PENALTIES if examples.can_score else [_DEFAULT_PENALTY]
    # Each fold starts from its solution for the previous penalty.
    solutions = dict.fromkeys(examples.used_folds, problem.zero_solution)
    best = None
    trials_since_best = 0
    for penalty in penalties:
        logits = np.empty((len(examples.held_out), problem.targets.shape[1]), np.float32)
        for fold in examples.used_folds:
            in_fold = examples.fold_ids == fold
            solutions[fold] = problem.solve(examples.weights * ~in_fold, penalty, solutions[fold])
            logits[in_fold[examples.held_out]] = problem.logits(solutions[fold])[in_fold]
            between_fits()
        validation = examples.score(logits)
        if best is None or validation.loss < best.validation.loss:
            best = _Trial(penalty, validation, solutions[examples.used_folds[0]])
            trials_since_best = 0
        else:
            trials_since_best += 1
            if trials_since_best == _PATIENCE:
                break
    assert best is not None
    return best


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
        self.targets = targets
        self._prior = prior
        self._prior_logits = prior.logits(values) if prior else np.float32(0)
        self._is_known = prior.kernel.any(axis=0) if prior else np.zeros(num_classes, bool)

        self._thread_pools = ThreadpoolController()
        self._max_threads = None if uses_threads(num_examples, values.shape[1], num_classes) else 1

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
        shares = normalize(weights).astype(np.float32)
        penalties = np.full(start.shape, penalty)
        known_bias_penalty = FEW_SHOT_BIAS_PENALTY / (np.count_nonzero(weights) or 1)
        penalties[-1] = np.where(self._is_known, known_bias_penalty, _BIAS_PENALTY)
        # The loss's curvature along an axis is about its variance times p(1 - p).
        preconditioner = 1 / np.sqrt(self._variances * 0.25 / start.shape[1] + penalties)
        objective = Objective(
            self._inputs, self._prior_logits, self.targets, self.sigmoid, shares, penalties
        )
        with self._limited_threads():
            return objective.minimize(start, _LBFGS_OPTIONS, preconditioner)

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
