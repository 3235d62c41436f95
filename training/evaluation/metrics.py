"""The evaluation step, which returns totals, and the scores that are computed from the totals.

Most totals are sums, which add up over batches, replicas and hosts, and are divided once at the
end. Totals with "rows/" in their name hold values for each example, and are concatenated instead.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hparams import Config
from input_pipeline import soft_labels
from input_pipeline.datasets import Batch, prepare_images
from input_pipeline.normalization import normalize
from input_pipeline.source import Split
from models import registry
from training import device_settings, losses
from training.evaluation import average_precision, intervals, roc_auc

Totals = Mapping[str, np.ndarray]
Scores = dict[str, Any]

CONFIDENCE_BINS = 15  # Of equal width, as is usual for the expected calibration error (ECE).

# Prefixes of the totals' names.
_ROWS = "rows/"
_FEATURE_ROWS = "rows/example/"
_LOGIT_ROWS = "rows/highest/"
_OUTCOME_ROWS = "rows/outcome/"
_UNSEEN = "unseen/"  # The same totals, without the images that the model was trained on.

_PASSED_THROUGH = ("weight", "group", "index")  # From the batch, along with extracted features.


def forward(config: Config, model: keras.Model, images: tf.Tensor) -> Any:
    """Runs the model on uint8 images, for evaluation and serving.

    With test-time augmentation (`eval.tta`), it averages over each image and its mirror image.
    """
    pixels = normalize(tf.cast(images, tf.float32), config.model.normalization)
    if not config.eval.tta:
        return model(pixels, training=False)
    # Both go in one batch, so that an export contains the network only once.
    mirrored = tf.reverse(pixels, [2])
    outputs = model(tf.concat([pixels, mirrored], 0), training=False)
    return tf.nest.map_structure(_mean_of_halves, outputs)


def _mean_of_halves(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.reshape(values, [2, -1, values.shape[-1]]), 0)


def evaluation_settings(config: Config) -> Scores:
    """Returns the keys of a result that say which weights were used, and whether with TTA."""
    settings: Scores = {"weights": config.scored_weights}
    if config.eval.tta:
        settings["tta"] = True
    return settings


@tf.autograph.experimental.do_not_convert
def eval_step(
    config: Config, num_examples: int, model: keras.Model, batch: Batch
) -> dict[str, tf.Tensor]:
    """Returns a batch's totals, or its features if the split has `returns_embeddings`."""
    device_settings.set_matmul_precision(config)
    features, _ = batch
    images = prepare_images(config, batch, config.eval_shape)
    if "position" in features:  # The split has `returns_logits`.
        return _logit_totals(forward(config, model, images), features)
    extracts_features = "index" in features
    if not extracts_features:
        return batch_totals(config, num_examples, forward(config, model, images), batch)
    with tf.init_scope():
        extractor = registry.feature_extractor(config.model, model, config.probe_reads_patches)
    return _feature_totals(forward(config, extractor, images), batch)


def totals_like(config: Config, split: Split) -> dict[str, tf.Tensor]:
    """Returns dummy totals with the same names as `eval_step`'s. The sums have its shapes too."""
    logits = tf.zeros([1, config.model.num_classes])
    labels = tf.constant([[-1]])
    features = {"valid": tf.constant([False])}
    if split.returns_logits:
        return _logit_totals(logits, {**features, "position": tf.constant([-1])})
    if split.seen:
        features["seen"] = tf.constant([False])
    if not split.returns_embeddings:
        return batch_totals(config, split.num_examples, logits, (features, labels))
    for name in _PASSED_THROUGH:
        features[name] = tf.constant([-1])
    outputs = {"values": logits}
    if config.probe_reads_patches:
        outputs["patches"] = logits
    return _feature_totals(outputs, (features, labels))


def _feature_totals(outputs: dict[str, tf.Tensor], batch: Batch) -> dict[str, tf.Tensor]:
    """Returns each example's features, labels, weight, group and index, as rows."""
    features, labels = batch
    totals = {
        "examples": tf.reduce_sum(tf.cast(features["valid"], tf.float32)),
        "loss": tf.zeros([]),  # Estimator requires a loss.
        _FEATURE_ROWS + "labels": tf.cast(labels, tf.float32),
    }
    for name, output in outputs.items():
        totals[_FEATURE_ROWS + name] = tf.cast(output, tf.float32)
    for name in _PASSED_THROUGH:
        totals[_FEATURE_ROWS + name] = tf.cast(features[name], tf.float32)
    return totals


def _logit_totals(logits: tf.Tensor, features: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Returns each example's highest logits, their classes, and its position, as rows."""
    highest = tf.math.top_k(logits, min(soft_labels.MAX_CLASSES, logits.shape[-1]))
    return {
        "examples": tf.reduce_sum(tf.cast(features["valid"], tf.float32)),
        "loss": tf.zeros([]),  # Estimator requires a loss.
        _LOGIT_ROWS + "logits": tf.cast(highest.values, tf.float32),
        _LOGIT_ROWS + "classes": tf.cast(highest.indices, tf.float32),
        _LOGIT_ROWS + "position": tf.cast(features["position"], tf.float32),
    }


def logit_rows(totals: Totals) -> Totals:
    """Returns `logits`, `classes` and `position`, for a split that has `returns_logits`."""
    return _with_prefix(_LOGIT_ROWS, totals)


def feature_rows(totals: Totals) -> Totals:
    """Returns `values`, maybe `patches`, `labels`, `weight`, `group` and `index`."""
    return _with_prefix(_FEATURE_ROWS, totals)


def batch_totals(
    config: Config,
    num_examples: int,
    logits: tf.Tensor,
    batch: Batch,
    predicted: tf.Tensor | None = None,
) -> dict[str, tf.Tensor]:
    """Computes one batch's totals from its logits.

    `num_examples` is the size of the entire split. `predicted` is the multi-hot prediction of an
    export that has its own thresholds. By default it is derived from the logits.
    """
    features, _ = batch
    totals = _masked_totals(config, num_examples, logits, batch, features["valid"], predicted)
    if "seen" in features:
        is_unseen = features["valid"] & ~features["seen"]
        unseen_totals = _masked_totals(config, num_examples, logits, batch, is_unseen, predicted)
        for name, value in unseen_totals.items():
            totals[_UNSEEN + name] = value
    return totals


def is_rows(name: str) -> bool:
    """Whether the total of this name is concatenated, rather than summed."""
    return _ROWS in name


def merged(parts: Iterable[Totals]) -> Totals:
    """Combines the totals of several batches."""
    totals: dict[str, np.ndarray] = {}
    rows = collections.defaultdict(list)
    for part in parts:
        for name, value in part.items():
            if is_rows(name):
                rows[name].append(value)
            else:
                totals[name] = totals.get(name, 0) + np.asarray(value, np.float64)
    for name, values in rows.items():
        totals[name] = np.concatenate(values)
    return totals


def _masked_totals(
    config: Config,
    num_examples: int,
    logits: tf.Tensor,
    batch: Batch,
    valid: tf.Tensor,
    predicted: tf.Tensor | None,
) -> dict[str, tf.Tensor]:
    """Computes the totals of the examples for which `valid` is True."""
    features, labels = batch
    num_classes = config.model.num_classes
    mask = tf.cast(valid, tf.float32)[:, None]
    targets = losses.multi_hot(labels, num_classes) * mask
    # Logits with a NaN predict no class, wherever sorting happens to put them.
    is_finite = tf.reduce_all(tf.math.is_finite(logits), axis=-1, keepdims=True)
    has_prediction = mask * tf.cast(is_finite, tf.float32)

    top_classes = tf.math.top_k(logits, min(5, num_classes)).indices
    top1 = tf.one_hot(top_classes[:, 0], num_classes) * has_prediction
    top5 = losses.multi_hot(top_classes, num_classes) * has_prediction
    loss = losses.per_example(config, logits, targets, smoothing=0.0)
    probabilities = losses.probabilities(config, logits)
    confidence = tf.where(has_prediction[:, 0] > 0, tf.reduce_max(probabilities, -1), 0.0)

    if predicted is not None:
        predicted = tf.cast(predicted, tf.float32) * has_prediction
    elif config.data.multiclass and losses.uses_sigmoid(config):
        predicted = tf.cast(logits > 0, tf.float32) * has_prediction
    else:
        predicted = top1

    top1_is_right = tf.reduce_sum(top1 * targets, -1)
    top5_is_right = tf.reduce_max(top5 * targets, -1)
    totals = {
        "examples": tf.reduce_sum(mask),
        "loss": tf.reduce_sum(tf.where(valid, loss, 0.0)),
        "top1": tf.reduce_sum(top1_is_right),
        "top5": tf.reduce_sum(top5_is_right),
        "overconfidence": _sum_by_confidence_bin(confidence, confidence - top1_is_right),
        # For each class: its examples, its predictions, and its true positives.
        "true_counts": tf.reduce_sum(targets, 0),
        "predicted_counts": tf.reduce_sum(predicted, 0),
        "correct": tf.reduce_sum(predicted * targets, 0),
    }
    # An interval needs each example's outcome, since those of one group are not independent.
    label_masks = tf.one_hot(labels, num_classes)  # [batch, max_labels, classes]
    outcomes = {
        "valid": valid,
        "group": features.get("group", tf.fill(tf.shape(valid), -1)),
        "top1": top1_is_right,
        "top5": top5_is_right,
        "labels": labels,
        "label_is_predicted": tf.reduce_sum(label_masks * predicted[:, None], -1),
    }
    for name, value in outcomes.items():
        totals[_OUTCOME_ROWS + name] = tf.cast(value, tf.float32)
    if config.data.multiclass:
        totals["labels_in_top5"] = tf.reduce_sum(top5 * targets)
    if config.data.multiclass or average_precision.keeps_scores(num_examples, num_classes):
        rows = average_precision.batch_rows(probabilities, labels, targets, valid, num_examples)
        for name, value in rows.items():
            totals[_ROWS + name] = value
    return totals


def confidence_bin(confidence: tf.Tensor) -> tf.Tensor:
    """Returns the index of the calibration bin that each probability falls in."""
    return tf.minimum(tf.cast(confidence * CONFIDENCE_BINS, tf.int32), CONFIDENCE_BINS - 1)


def _sum_by_confidence_bin(confidence: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    in_bin = tf.one_hot(confidence_bin(confidence), CONFIDENCE_BINS)
    return tf.reduce_sum(in_bin * values[:, None], 0)  # A TPU would round a matrix product.


def scores(totals: Totals, class_names: Sequence[str], knows_seen: bool = False) -> Scores:
    """Computes a split's scores from its totals.

    `knows_seen` says whether it is known which examples the model was trained on. If it is not,
    `num_seen` is None.
    """
    unseen_totals = _with_prefix(_UNSEEN, totals)
    if not unseen_totals:  # No example was flagged as seen.
        unseen_totals = totals
    num_seen = round(float(totals["examples"] - unseen_totals["examples"]))
    without_seen = None
    if num_seen and unseen_totals["examples"]:
        without_seen = _overall_scores(unseen_totals)
        without_seen["intervals"] = _accuracy_intervals(unseen_totals)
    # Images that the model was trained on are no sample of new ones, so they get no intervals.
    recall_intervals = {} if num_seen else _recall_intervals(totals)
    return {
        **_overall_scores(totals),
        "intervals": {} if num_seen else _accuracy_intervals(totals),
        "num_seen": num_seen if knows_seen else None,
        "without_seen": without_seen,
        "per_class": _per_class_scores(totals, class_names, recall_intervals),
    }


def _outcomes(totals: Totals) -> Totals:
    """Returns the outcome rows without the padding. Each example has a group."""
    rows = _with_prefix(_OUTCOME_ROWS, totals)
    outcomes = {name: values[rows["valid"] > 0] for name, values in rows.items()}
    return outcomes | {"group": intervals.groups_from_hashes(outcomes["group"])}


def _accuracy_intervals(totals: Totals) -> dict[str, list[float]]:
    outcomes = _outcomes(totals)
    return {
        "acc_top1": intervals.share(outcomes["top1"], outcomes["group"]),
        "acc_top5": intervals.share(outcomes["top5"], outcomes["group"]),
    }


def _recall_intervals(totals: Totals) -> dict[int, list[float]]:
    """Returns the interval of each class that has examples, by its id."""
    outcomes = _outcomes(totals)
    labels = outcomes["labels"]
    by_class = {}
    for class_id in np.unique(labels[labels >= 0]):
        examples, columns = np.nonzero(labels == class_id)
        is_found = outcomes["label_is_predicted"][examples, columns]
        by_class[int(class_id)] = intervals.share(is_found, outcomes["group"][examples])
    return by_class


def _per_class_scores(
    totals: Totals, class_names: Sequence[str], recall_intervals: Mapping[int, list[float]]
) -> list[Scores]:
    rows = []
    for class_id, name, num_actual, num_predicted, num_correct in zip(
        range(len(class_names)),
        class_names,
        totals["true_counts"],
        totals["predicted_counts"],
        totals["correct"],
        strict=True,
    ):
        rows.append(
            {
                "class_name": name,
                "num_examples": round(num_actual),
                "precision": float(num_correct / num_predicted) if num_predicted else None,
                "recall": float(num_correct / num_actual) if num_actual else None,
                "recall_interval": recall_intervals.get(class_id),
            }
        )
    return rows


def _overall_scores(totals: Totals) -> Scores:
    num_examples = float(totals["examples"])
    class_counts = totals["true_counts"]
    num_labels = float(class_counts.sum())
    loss = float(totals["loss"]) / num_examples
    ece = float(np.abs(totals["overconfidence"]).sum()) / num_examples

    balanced_accuracy = None
    if num_labels:
        has_examples = class_counts > 0
        recalls = totals["correct"][has_examples] / class_counts[has_examples]
        balanced_accuracy = float(np.mean(recalls))

    rows = _with_prefix(_ROWS, totals)
    area = None
    if "scores" in rows and math.isfinite(loss):
        area = roc_auc.one_vs_rest(*average_precision.kept_scores(rows))

    result: Scores = {
        "num_examples": round(num_examples),
        "acc_top1": float(totals["top1"]) / num_examples,
        "acc_top5": float(totals["top5"]) / num_examples,
        "acc_majority": float(class_counts.max()) / num_examples,
        "loss": loss if math.isfinite(loss) else None,
        "balanced_accuracy": balanced_accuracy,
        "roc_auc": area,
        "ece": ece if math.isfinite(loss) else None,
    }
    if "labels_in_top5" in totals:  # The data is multi-label.
        labels_in_top5 = float(totals["labels_in_top5"])
        result.update(average_precision.scores(rows))
        result["precision_at_1"] = result["acc_top1"]
        result["recall_at_1"] = float(totals["top1"]) / num_labels if num_labels else None
        result["precision_at_5"] = labels_in_top5 / num_examples / min(5, len(class_counts))
        result["recall_at_5"] = labels_in_top5 / num_labels if num_labels else None
    return result


def _with_prefix(prefix: str, totals: Totals) -> Totals:
    """Selects the totals whose names start with `prefix`, and removes it from the names."""
    return {
        name.removeprefix(prefix): value
        for name, value in totals.items()
        if name.startswith(prefix)
    }
