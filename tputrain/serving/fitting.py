"""Fits a temperature, a threshold to each class, and the distance at which an image is unknown.

Each figure that says how well a setting does is cross-validated.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize
import tensorflow as tf

from hparams import Config, errors
from tputrain.serving.answers import Centroids, damped
from training import losses
from training.evaluation import metrics

_log = logging.getLogger(__name__)
_FOLDS = 5
_TEMPERATURES = (0.01, 100.0)
_USUAL_THRESHOLD = 0.5
_DAMPED_AXES = 16
Figures = dict[str, Any]


def calibrate(config: Config, logits: np.ndarray, labels: np.ndarray) -> tuple[float, Figures]:
    """The temperature is 1 unless cross-validation shows that a fitted one is no worse."""
    hot = losses.multi_hot(labels, logits.shape[1]).numpy()
    ece_before = _ece(config, logits, labels)
    unchanged = {"temperature": 1.0, "ece_before": ece_before, "ece_cross_validated": ece_before}
    temperature = _temperature(config, logits, hot)
    if temperature is None:
        errors.warn(
            f"The model makes no mistake on these {len(logits):,} images, so they cannot say how "
            "sure it should be, and the temperature stays 1. Calibrate on more images, or harder "
            "ones.",
            code="no_mistakes_to_calibrate",
        )
        return 1.0, unchanged
    held_out = _cross_validated(
        len(logits),
        lambda fit, rest: logits[rest] / (_temperature(config, logits[fit], hot[fit]) or 1.0),
    )
    ece = _ece(config, held_out, labels)
    has_higher_loss = _mean_loss(config, held_out, hot) > _mean_loss(config, logits, hot)
    if has_higher_loss or ece is None or ece_before is None or ece > ece_before:
        _log.info("A fitted temperature is worse in cross-validation, so the temperature stays 1.")
        return 1.0, unchanged
    return temperature, unchanged | {"temperature": temperature, "ece_cross_validated": ece}


def _mean_loss(config: Config, logits: np.ndarray, hot: np.ndarray) -> float:
    return float(np.mean(losses.per_example(config, logits, hot, 0.0), dtype=np.float64))


def _temperature(config: Config, logits: np.ndarray, hot: np.ndarray) -> float | None:
    """That of the least loss, or None if the loss falls for ever as the model gets surer."""

    def loss(log_temperature: float) -> float:
        return _mean_loss(config, logits / np.float32(np.exp(log_temperature)), hot)

    bounds = np.log(_TEMPERATURES)
    best = scipy.optimize.minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-3})
    return float(np.exp(best.x)) if best.fun < loss(bounds[0]) - 1e-6 else None


def _ece(config: Config, logits: np.ndarray, labels: np.ndarray) -> float | None:
    batch = {"valid": np.ones(len(logits), bool)}, labels
    totals = metrics.merged([metrics.batch_totals(config, len(logits), logits, batch)])
    return metrics.scores(totals, config.data.class_names or ())["ece"]


def choose_thresholds(probabilities: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, Figures]:
    hot = losses.multi_hot(labels, probabilities.shape[1]).numpy() > 0
    if absent := int((~hot.any(0)).sum()):
        errors.warn(
            f"{absent} of the classes have no evaluation image, and keep the threshold of "
            f"{_USUAL_THRESHOLD:g}.",
            code="classes_without_threshold",
        )
    held_out = _cross_validated(
        len(hot), lambda fit, rest: probabilities[rest] >= _thresholds(probabilities[fit], hot[fit])
    )
    thresholds = _thresholds(probabilities, hot)
    f1_before, f1 = _macro_f1(probabilities > _USUAL_THRESHOLD, hot), _macro_f1(held_out, hot)
    if f1 is not None and f1_before is not None and f1 < f1_before:
        _log.info(
            "Fitted thresholds are worse in cross-validation, so all stay %g.", _USUAL_THRESHOLD
        )
        thresholds, f1 = np.full_like(thresholds, _USUAL_THRESHOLD), f1_before
    return thresholds, {
        "thresholds": thresholds.tolist(),
        "macro_f1_before": f1_before,
        "macro_f1_cross_validated": f1,
    }


def _thresholds(probabilities: np.ndarray, hot: np.ndarray) -> np.ndarray:
    columns = zip(probabilities.T, hot.T, strict=True)
    return np.array([_best_f1(*column) for column in columns], np.float32)


def _best_f1(probabilities: np.ndarray, is_true: np.ndarray) -> float:
    """Halfway between the last image that is in and the first that is out, so that a runtime's
    rounding moves neither."""
    if not is_true.any():
        return _USUAL_THRESHOLD
    order = np.argsort(-probabilities)
    ranked, hits = np.append(probabilities[order], np.float32(0)), np.cumsum(is_true[order])
    f1 = 2 * hits / (np.arange(1, len(hits) + 1) + hits[-1])
    f1[:-1][ranked[:-2] == ranked[1:-1]] = -1  # No threshold parts equal probabilities.
    last_in, first_out = ranked[f1.argmax() :][:2]
    return max((last_in + first_out) / 2, np.nextafter(first_out, last_in))


def _macro_f1(claimed: np.ndarray, hot: np.ndarray) -> float | None:
    claimed, hot = claimed[:, hot.any(0)], hot[:, hot.any(0)]
    f1 = 2 * (claimed & hot).sum(0) / (claimed.sum(0) + hot.sum(0))
    return float(f1.mean()) if f1.size else None


def centroids(batches: Iterable[tuple[np.ndarray, np.ndarray]], num_classes: int) -> Centroids:
    """From embeddings and labels, one for each class that has an image. Images with no label are a
    class too: they are as familiar as any."""
    counts, sums, products = np.zeros(num_classes + 1), np.zeros(()), np.zeros(())
    for embeddings, labels in batches:
        hot = losses.multi_hot(labels, num_classes).numpy()
        members = np.column_stack([hot, ~hot.any(1)])
        units = tf.math.l2_normalize(embeddings, -1).numpy().astype(np.float64)
        counts, sums = counts + members.sum(0), sums + members.T @ units
        products = products + (units.T * members.sum(1)) @ units
    means = sums[counts > 0] / counts[counts > 0, None]
    damping = _damping((products - means.T @ sums[counts > 0]) / counts.sum())
    directions = tf.math.l2_normalize(damped(means.astype(np.float32), damping), -1)
    return Centroids(directions.numpy(), damping)


def _damping(covariance: np.ndarray) -> np.ndarray:
    """Whitens the main axes of the covariance within classes, as the Mahalanobis distance would
    after shrinking it halfway to a sphere. The other axes would cost much and add little."""
    size, usual = len(covariance), max(np.trace(covariance) / len(covariance), 1e-12)
    first = size - min(_DAMPED_AXES, -(-size // 4))
    variances, axes = scipy.linalg.eigh(covariance, subset_by_index=(first, size - 1))
    kept = np.sqrt(2 * usual / (usual + np.maximum(variances, usual)))
    return (axes * np.sqrt(1 - kept)).T.astype(np.float32)


def limit_distance(
    embeddings: np.ndarray, centres: Centroids, rate: float
) -> tuple[float, Figures]:
    distances = centres.distance(embeddings).numpy()

    def limit(known: np.ndarray) -> float:
        """With this method, a new image lies beyond it with the probability `rate`."""
        return float(np.quantile(known, 1 - rate, method="weibull"))

    held_out = _cross_validated(
        len(distances), lambda fit, rest: distances[rest] > limit(distances[fit])
    )
    return limit(distances), {
        "max_distance": limit(distances),
        "unknown_rate_cross_validated": float(held_out.mean()),
    }


def _cross_validated(
    count: int, answer: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Each example's row of `answer(examples to fit on, examples to answer)`, where it took no
    part in the fit."""
    folds = list(_folds(count))
    rows = np.concatenate([answer(fit, rest) for fit, rest in folds])
    return rows[np.argsort(np.concatenate([rest for _, rest in folds]))]


def _folds(count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    order = np.random.default_rng(0).permutation(count)
    for rest in np.array_split(order, min(_FOLDS, count)):
        yield np.setdiff1d(order, rest), rest
