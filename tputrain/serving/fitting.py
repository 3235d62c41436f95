"""Fits an export's post-processing on images that the model was not trained on.

There are four settings: a temperature, a threshold for each class, the distance beyond which an
image is "unknown" (out of distribution), and the threshold at which it is "flagged". Each figure of
how well one does is cross-validated.
"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize
import tensorflow as tf

from hparams import Config, errors
from hparams.errors import Failure, UserError
from tputrain.api.results import Fitted, Flagging
from tputrain.serving.export_data import ExportData
from tputrain.serving.options import ExportOptions
from tputrain.serving.serving_model import Centroids, FlagRule, Postprocessing, flag_scores, whiten
from training import losses
from training.evaluation import flagging, intervals, metrics

_log = logging.getLogger(__name__)
_NUM_FOLDS = 5
_TEMPERATURE_RANGE = (0.01, 100.0)
_DEFAULT_THRESHOLD = 0.5
_MAX_WHITENED_COMPONENTS = 16

# From preprocessed uint8 images to logits and embeddings.
Forward = Callable[[np.ndarray], tuple[Any, Any]]


class Fit(NamedTuple):
    """The post-processing, and the reports of it."""

    postprocessing: Postprocessing = Postprocessing()
    fitted: Fitted | None = None  # None if no evaluation image was used.
    flagging: Flagging | None = None


class _Predictions(NamedTuple):
    """A model's logits for images that it was not trained on. Each array has a row for each."""

    logits: np.ndarray
    labels: np.ndarray
    groups: np.ndarray  # Negative for an image without a group.


class TemperatureFit(NamedTuple):
    temperature: float
    ece_before: float | None  # The expected calibration error.
    ece_cross_validated: float | None


class ThresholdsFit(NamedTuple):
    thresholds: np.ndarray
    macro_f1_before: float | None
    macro_f1_cross_validated: float | None


class MaxDistanceFit(NamedTuple):
    max_distance: float
    unknown_rate_cross_validated: float


def fit(config: Config, forward: Forward, data: ExportData, options: ExportOptions) -> Fit:
    """Fits what `options` asks for."""
    postprocessing = Postprocessing()
    fitted = None
    predictions = None
    if options.needs_eval_split(data) or data.has_validation_split:
        predictions, embeddings = _run_on_unseen_images(forward, data)
        postprocessing, fitted = _fit_on_eval_split(
            config, forward, data, options, predictions, embeddings
        )
    if not options.flag_classes:
        return Fit(postprocessing, fitted)
    rule, report = _fit_flag_rule(config, data, options, predictions, postprocessing.temperature)
    return Fit(dataclasses.replace(postprocessing, flag_rule=rule), fitted, report)


def _fit_on_eval_split(
    config: Config,
    forward: Forward,
    data: ExportData,
    options: ExportOptions,
    predictions: _Predictions,
    embeddings: np.ndarray,
) -> tuple[Postprocessing, Fitted]:
    """Fits the temperature, the classes' thresholds and the distance, as far as they are wanted."""
    logits, labels, _ = predictions
    report = Fitted(split=data.eval_split.name, num_examples=len(labels))
    thresholds = None
    centroids = None

    if options.calibrate:
        report = dataclasses.replace(report, **fit_temperature(config, logits, labels)._asdict())
        logits = logits / np.float32(report.temperature)

    if options.thresholds:
        probabilities = losses.probabilities(config, logits).numpy()
        thresholds, f1_before, f1_cross_validated = fit_thresholds(probabilities, labels)
        report = dataclasses.replace(
            report,
            thresholds=thresholds.tolist(),
            macro_f1_before=f1_before,
            macro_f1_cross_validated=f1_cross_validated,
        )

    if options.unknown_rate:
        embedded_batches = (
            (forward(features["image"])[1], batch_labels)
            for features, batch_labels in data.centroid_batches()
        )
        centroids = fit_centroids(embedded_batches, config.model.num_classes)
        distance_fit = fit_max_distance(embeddings, centroids, options.unknown_rate)
        report = dataclasses.replace(
            report, unknown_rate=options.unknown_rate, **distance_fit._asdict()
        )

    return Postprocessing(report.temperature, thresholds, centroids, report.max_distance), report


def _run_on_unseen_images(forward: Forward, data: ExportData) -> tuple[_Predictions, np.ndarray]:
    """Returns the predictions and embeddings of the evaluation images not trained on."""
    all_logits = []
    all_embeddings = []
    all_labels = []
    all_groups = []
    for features, labels in data.eval_batches("Fitting"):
        is_unseen = ~features.get("seen", np.zeros(len(labels), bool))
        logits, embeddings = forward(features["image"])
        all_logits.append(np.asarray(logits)[is_unseen])
        all_embeddings.append(np.asarray(embeddings)[is_unseen])
        all_labels.append(labels[is_unseen])
        all_groups.append(features["group"][is_unseen])
    logits = np.concatenate(all_logits)
    if not np.isfinite(logits).all():
        raise Failure(
            "The model's outputs are not finite. Export an earlier --checkpoint.",
            code="outputs_not_finite",
        )
    predictions = _Predictions(logits, np.concatenate(all_labels), np.concatenate(all_groups))
    return predictions, np.concatenate(all_embeddings)


# Temperature scaling.


def fit_temperature(config: Config, logits: np.ndarray, labels: np.ndarray) -> TemperatureFit:
    """Fits the divisor of the logits. It stays 1 if a fitted one is worse in cross-validation."""
    multi_hot = losses.multi_hot(labels, logits.shape[1]).numpy()
    ece_before = _ece(config, logits, labels)
    unchanged = TemperatureFit(1.0, ece_before, ece_before)
    temperature = _best_temperature(config, logits, multi_hot)
    if temperature is None:
        errors.warn(
            f"The model makes no mistake on these {len(logits):,} images, so they cannot show how "
            "confident it should be, and the temperature stays 1. Calibrate on more images, or "
            "on harder ones.",
            code="no_mistakes_to_calibrate",
        )
        return unchanged

    def scaled_logits(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return logits[test] / (_best_temperature(config, logits[train], multi_hot[train]) or 1.0)

    out_of_fold = _cross_val_predict(len(logits), scaled_logits)
    ece = _ece(config, out_of_fold, labels)
    is_loss_worse = _loss(config, out_of_fold, multi_hot) > _loss(config, logits, multi_hot)
    if is_loss_worse or ece is None or ece_before is None or ece > ece_before:
        _log.info("A fitted temperature is worse in cross-validation, so the temperature stays 1.")
        return unchanged
    return TemperatureFit(temperature, ece_before, ece)


def _best_temperature(config: Config, logits: np.ndarray, multi_hot: np.ndarray) -> float | None:
    """Returns the temperature with the lowest loss, or None if a lower one is always better."""

    def loss_at(log_temperature: float) -> float:
        return _loss(config, logits / np.float32(np.exp(log_temperature)), multi_hot)

    bounds = np.log(_TEMPERATURE_RANGE)
    best = scipy.optimize.minimize_scalar(loss_at, bounds=bounds, options={"xatol": 1e-3})
    if best.fun < loss_at(bounds[0]) - 1e-6:
        return float(np.exp(best.x))
    return None


def _loss(config: Config, logits: np.ndarray, multi_hot: np.ndarray) -> float:
    """Returns the mean loss, without label smoothing."""
    return float(np.mean(losses.per_example(config, logits, multi_hot, 0.0), dtype=np.float64))


def _ece(config: Config, logits: np.ndarray, labels: np.ndarray) -> float | None:
    """Returns the expected calibration error, as evaluation computes it."""
    features = {"valid": np.ones(len(logits), bool)}
    totals = metrics.merged([metrics.batch_totals(config, len(logits), logits, (features, labels))])
    return metrics.scores(totals, config.data.class_names or ())["ece"]


# Thresholds for multi-label models.


def fit_thresholds(probabilities: np.ndarray, labels: np.ndarray) -> ThresholdsFit:
    """Maximises each class's F1. All thresholds stay 0.5 if cross-validation prefers that."""
    truth = losses.multi_hot(labels, probabilities.shape[1]).numpy() > 0
    num_absent = int((~truth.any(0)).sum())
    if num_absent:
        errors.warn(
            f"{num_absent} of the classes have no evaluation image, and keep the threshold of "
            f"{_DEFAULT_THRESHOLD:g}.",
            code="classes_without_threshold",
        )

    def predicted_labels(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return probabilities[test] >= _best_thresholds(probabilities[train], truth[train])

    thresholds = _best_thresholds(probabilities, truth)
    f1_before = _macro_f1(probabilities > _DEFAULT_THRESHOLD, truth)
    f1 = _macro_f1(_cross_val_predict(len(truth), predicted_labels), truth)
    if f1 is not None and f1_before is not None and f1 < f1_before:
        _log.info(
            "Fitted thresholds are worse in cross-validation, so all stay %g.", _DEFAULT_THRESHOLD
        )
        return ThresholdsFit(np.full_like(thresholds, _DEFAULT_THRESHOLD), f1_before, f1_before)
    return ThresholdsFit(thresholds, f1_before, f1)


def _best_thresholds(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    classes = range(truth.shape[1])
    thresholds = [_best_threshold(probabilities[:, index], truth[:, index]) for index in classes]
    return np.array(thresholds, np.float32)


def _best_threshold(probabilities: np.ndarray, is_positive: np.ndarray) -> float:
    """Returns the threshold with the best F1 for one class."""
    if not is_positive.any():
        return _DEFAULT_THRESHOLD
    order = np.argsort(-probabilities)
    descending = probabilities[order]
    # Element i of each of these is for a threshold that accepts the first i + 1 images.
    true_positives = np.cumsum(is_positive[order])
    num_accepted = np.arange(1, len(order) + 1)
    f1 = 2 * true_positives / (num_accepted + is_positive.sum())
    # No threshold can separate two equal probabilities.
    is_tied_with_next = np.append(descending[:-1] == descending[1:], False)
    f1[is_tied_with_next] = -1

    best = f1.argmax()
    last_accepted = descending[best]
    first_rejected = descending[best + 1] if best + 1 < len(order) else np.float32(0)
    # Halfway between the two, so that a runtime's rounding moves neither across it.
    halfway = (last_accepted + first_rejected) / 2
    return max(halfway, np.nextafter(first_rejected, last_accepted))


def _macro_f1(predicted: np.ndarray, truth: np.ndarray) -> float | None:
    """Returns the mean F1 of the classes that have an image, or None if there are none."""
    is_present = truth.any(0)
    if not is_present.any():
        return None
    predicted = predicted[:, is_present]
    truth = truth[:, is_present]
    f1 = 2 * (predicted & truth).sum(0) / (predicted.sum(0) + truth.sum(0))
    return float(f1.mean())


# The threshold at which an image is flagged.


def _fit_flag_rule(
    config: Config,
    data: ExportData,
    options: ExportOptions,
    evaluated: _Predictions | None,
    temperature: float | None,
) -> tuple[FlagRule, Flagging]:
    """Fits the rule on the evaluation images and on a probe's out-of-fold predictions."""
    parts = [evaluated] if evaluated else []
    out_of_fold = options.probe_predictions(data)
    if out_of_fold:
        parts.append(_Predictions(out_of_fold.logits, out_of_fold.labels, out_of_fold.groups))

    mask = flagging.class_mask(config, options.flag_classes)
    logits = np.concatenate([part.logits for part in parts], dtype=np.float32)
    probabilities = losses.probabilities(config, logits / np.float32(temperature or 1))
    sample = flagging.Sample(
        scores=flag_scores(probabilities, mask).numpy(),
        is_positive=np.concatenate(
            [flagging.has_flagged_class(part.labels, mask) for part in parts]
        ),
        groups=intervals.groups_from_hashes(np.concatenate([part.groups for part in parts])),
    )
    _check_enough_to_flag(sample, data, options)

    threshold_fit = flagging.fit(sample, options.target_recall)
    report = Flagging(
        classes=list(itertools.compress(config.data.class_names or (), mask)),
        target_recall=options.target_recall,
        num_positives=int(sample.is_positive.sum()),
        num_negatives=int((~sample.is_positive).sum()),
        num_out_of_fold=len(out_of_fold.logits) if out_of_fold else 0,
        **threshold_fit._asdict(),
    )
    return FlagRule(mask, threshold_fit.threshold), report


def _check_enough_to_flag(
    sample: flagging.Sample, data: ExportData, options: ExportOptions
) -> None:
    num_needed = flagging.num_positives_needed(options.target_recall)
    num_positives = int(sample.is_positive.sum())
    num_independent = flagging.num_independent_positives(sample)
    if num_independent < num_needed:
        message = (
            f"--target_recall={options.target_recall:g} needs {num_needed:,} images of the flagged "
            f"classes that the model was not trained on, and there are {num_positives:,}."
        )
        if num_independent < num_positives:
            message += (
                f" They count as {num_independent:,}, since the images of one group tend to be "
                "missed together."
            )
        message += (
            f" Add {num_needed - num_independent:,} more, no two of one group, or give a "
            "--data_dir with enough."
        )
        if num_independent > 1:
            highest_target = math.floor(1000 * (1 - 1 / num_independent)) / 1000
            message += f" These support --target_recall={highest_target:g} at most."
        if options.probe_predictions(data) is None and data.is_probe:
            message += (
                " A probe's training images count too, but not with --quantize=int8, --tta, other "
                "or changed data, or other preprocessing, nor if it started from another run."
            )
        raise UserError(message, code="too_few_images_for_recall")
    if sample.is_positive.all():
        raise UserError(
            "Every image that the model was not trained on has a flagged class, so false alarms "
            "cannot be measured. Give a --data_dir that also has images that should pass.",
            code="no_images_to_pass",
        )


# Out-of-distribution detection.


def fit_centroids(batches: Iterable[tuple[np.ndarray, np.ndarray]], num_classes: int) -> Centroids:
    """Computes a centroid for each class that occurs in these batches of embeddings and labels.

    Images with no label count as one more class, since they are in distribution too.
    """
    counts = np.zeros(num_classes + 1)
    # These two take their shapes from the first batch, by broadcasting.
    sums = np.zeros(())
    outer_products = np.zeros(())
    for embeddings, labels in batches:
        multi_hot = losses.multi_hot(labels, num_classes).numpy()
        membership = np.column_stack([multi_hot, ~multi_hot.any(1)])
        normalized = tf.math.l2_normalize(embeddings, -1).numpy().astype(np.float64)
        counts = counts + membership.sum(0)
        sums = sums + membership.T @ normalized
        outer_products = outer_products + (normalized.T * membership.sum(1)) @ normalized

    is_present = counts > 0
    means = sums[is_present] / counts[is_present, None]
    within_class_covariance = (outer_products - means.T @ sums[is_present]) / counts.sum()
    whitening = _whitening(within_class_covariance)
    directions = tf.math.l2_normalize(whiten(means.astype(np.float32), whitening), -1)
    return Centroids(directions.numpy(), whitening)


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """Returns the matrix for `whiten`, from the top principal components of a covariance.

    Along them, distances become Mahalanobis distances with the covariance shrunk halfway to a
    multiple of the identity. Whitening the other components would cost much and add little.
    """
    size = len(covariance)
    num_components = min(_MAX_WHITENED_COMPONENTS, math.ceil(size / 4))
    variances, components = scipy.linalg.eigh(
        covariance, subset_by_index=(size - num_components, size - 1)
    )
    mean_variance = max(np.trace(covariance) / size, 1e-12)
    share_kept = np.sqrt(2 * mean_variance / (mean_variance + np.maximum(variances, mean_variance)))
    return (components * np.sqrt(1 - share_kept)).T.astype(np.float32)


def fit_max_distance(embeddings: np.ndarray, centroids: Centroids, rate: float) -> MaxDistanceFit:
    """Finds the distance that in-distribution images exceed with the probability `rate`."""
    distances = centroids.distance(embeddings).numpy()

    def quantile(sample: np.ndarray) -> float:
        # With Weibull's method the rate holds for new images, and not just for the sample.
        return float(np.quantile(sample, 1 - rate, method="weibull"))

    def is_unknown(train: np.ndarray, test: np.ndarray) -> np.ndarray:
        return distances[test] > quantile(distances[train])

    out_of_fold = _cross_val_predict(len(distances), is_unknown)
    return MaxDistanceFit(quantile(distances), float(out_of_fold.mean()))


def _cross_val_predict(
    num_examples: int, fit_and_predict: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Returns each example's out-of-fold prediction, as scikit-learn's function of this name does.

    `fit_and_predict` gets the indexes to fit on, and the indexes to predict for.
    """
    shuffled = np.random.default_rng(0).permutation(num_examples)
    predictions = []
    for test in np.array_split(shuffled, min(_NUM_FOLDS, num_examples)):
        predictions.append(fit_and_predict(np.setdiff1d(shuffled, test), test))
    return np.concatenate(predictions)[np.argsort(shuffled)]
