"""Evaluation: a step that returns totals, and the one division that turns them into scores.

Totals add up over batches, cores and hosts, except those named as rows, which are concatenated.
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
from input_pipeline.datasets import Batch, images_of
from input_pipeline.normalization import normalize
from input_pipeline.source import Split
from models import registry
from training import losses
from training.evaluation import average_precision

Totals = Mapping[str, np.ndarray]
Scores = dict[str, Any]

CONFIDENCE_BINS = 15  # Of equal width, as the expected calibration error usually has.

_ROWS = "rows/"
_EXAMPLES = _ROWS + "example/"
_KEPT = ("weight", "group", "index")
_UNSEEN = "unseen/"  # The same totals, without the images that the model was trained on.


def forward(config: Config, model: keras.Model, images: tf.Tensor) -> Any:
    """The model on uint8 images, as evaluation and serving both run it."""
    pixels = normalize(tf.cast(images, tf.float32), config.model.normalization)
    if not config.eval.tta:
        return model(pixels, training=False)
    # In one batch, so that an export holds the network once.
    both = model(tf.concat([pixels, tf.reverse(pixels, [2])], 0), training=False)
    return tf.nest.map_structure(_mean_of_halves, both)


def _mean_of_halves(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.reshape(values, [2, -1, values.shape[-1]]), 0)


def scored_how(config: Config) -> Scores:
    """What a checkpoint's scores say of how its answers came about."""
    return {"weights": config.scored_weights} | ({"tta": True} if config.eval.tta else {})


@tf.autograph.experimental.do_not_convert
def eval_step(
    config: Config, num_examples: int, model: keras.Model, batch: Batch
) -> dict[str, tf.Tensor]:
    images = images_of(config, batch, config.eval.isize)
    if "index" not in batch[0]:
        return batch_totals(config, num_examples, forward(config, model, images), batch)
    with tf.init_scope():
        both = registry.with_embeddings(model)
    return _with_features(forward(config, both, images)[1], batch)


def totals_like(config: Config, split: Split) -> dict[str, tf.Tensor]:
    """Tensors with the names of `eval_step`'s, and with the shapes of those that are not rows."""
    flags = dict.fromkeys(["valid", *["seen"] * bool(split.seen)], tf.constant([False]))
    logits, labels = tf.zeros([1, config.model.num_classes]), tf.constant([[-1]])
    if not split.keeps_features:
        return batch_totals(config, split.num_examples, logits, (flags, labels))
    return _with_features(logits, (flags | dict.fromkeys(_KEPT, labels[0]), labels))


def _with_features(pooled: tf.Tensor, batch: Batch) -> dict[str, tf.Tensor]:
    """Each example's features, in place of the scores."""
    features, labels = batch
    rows = {"values": pooled, "labels": labels, **{name: features[name] for name in _KEPT}}
    return {
        "examples": tf.reduce_sum(tf.cast(features["valid"], tf.float32)),
        "loss": tf.zeros([]),  # Estimator wants one.
        **{_EXAMPLES + name: tf.cast(value, tf.float32) for name, value in rows.items()},
    }


def example_rows(totals: Totals) -> Totals:
    """Of a split that `keeps_features`: `values`, `labels`, `weight`, `group` and `index`."""
    return _under(_EXAMPLES, totals)


def batch_totals(
    config: Config,
    num_examples: int,
    logits: tf.Tensor,
    batch: Batch,
    claimed: tf.Tensor | None = None,
) -> dict[str, tf.Tensor]:
    """`num_examples` is the whole split's. `claimed` is for an export with thresholds of its own:
    which labels it gave each image."""
    features, labels = batch
    subsets = {"": features["valid"]}
    if "seen" in features:
        subsets[_UNSEEN] = features["valid"] & ~features["seen"]
    return {
        subset + name: value
        for subset, valid in subsets.items()
        for name, value in _totals(config, num_examples, logits, labels, valid, claimed).items()
    }


def is_rows(name: str) -> bool:
    return _ROWS in name


def merged(parts: Iterable[Totals]) -> Totals:
    sums: dict[str, np.ndarray] = {}
    rows = collections.defaultdict(list)
    for part in parts:
        for name, value in part.items():
            if is_rows(name):
                rows[name].append(value)
            else:
                sums[name] = sums.get(name, 0) + np.asarray(value, np.float64)
    return sums | {name: np.concatenate(values) for name, values in rows.items()}


def _totals(
    config: Config,
    num_examples: int,
    logits: tf.Tensor,
    labels: tf.Tensor,
    valid: tf.Tensor,
    claimed: tf.Tensor | None,
) -> dict[str, tf.Tensor]:
    classes = config.model.num_classes
    mask = tf.cast(valid, tf.float32)[:, None]
    hot = losses.multi_hot(labels, classes) * mask
    # Logits that are not finite name no class, wherever a sort happens to put them.
    answered = mask * tf.cast(tf.reduce_all(tf.math.is_finite(logits), -1, True), tf.float32)
    ranked = tf.math.top_k(logits, min(5, classes)).indices
    first = tf.one_hot(ranked[:, 0], classes) * answered
    five = losses.multi_hot(ranked, classes) * answered
    loss = losses.per_example(config, logits, hot, smoothing=0.0)
    probabilities = losses.probabilities(config, logits)
    confidence = tf.where(answered[:, 0] > 0, tf.reduce_max(probabilities, -1), 0.0)
    sums = {
        "examples": tf.reduce_sum(mask),
        "loss": tf.reduce_sum(tf.where(valid, loss, 0.0)),
        "top1": tf.reduce_sum(first * hot),
        "top5": tf.reduce_sum(tf.reduce_max(five * hot, -1)),
        "actual": tf.reduce_sum(hot, 0),
        "overconfidence": _by_bin(confidence, confidence - tf.reduce_sum(first * hot, -1)),
    }
    if claimed is None and config.data.multiclass and losses.uses_sigmoid(config):
        claimed = logits > 0
    claimed = first if claimed is None else tf.cast(claimed, tf.float32) * answered
    if config.data.multiclass:
        rows = average_precision.batch_rows(probabilities, labels, hot, valid, num_examples)
        sums["labels_in_top5"] = tf.reduce_sum(five * hot)
        sums |= {_ROWS + name: value for name, value in rows.items()}
    return sums | {"claimed": tf.reduce_sum(claimed, 0), "correct": tf.reduce_sum(claimed * hot, 0)}


def confidence_bin(confidence: tf.Tensor) -> tf.Tensor:
    return tf.minimum(tf.cast(confidence * CONFIDENCE_BINS, tf.int32), CONFIDENCE_BINS - 1)


def _by_bin(confidence: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    members = tf.one_hot(confidence_bin(confidence), CONFIDENCE_BINS)
    return tf.reduce_sum(members * values[:, None], 0)  # A TPU would round a matrix product.


def scores(totals: Totals, class_names: Sequence[str], knows_seen: bool = False) -> Scores:
    """`knows_seen` says that the batches had `seen`, unless no image of the split was."""
    unseen = _under(_UNSEEN, totals) or totals
    num_seen = round(float(totals["examples"] - unseen["examples"]))
    return {
        **_overall(totals),
        "num_seen": num_seen if knows_seen else None,
        "without_seen": _overall(unseen) if num_seen and unseen["examples"] else None,
        "per_class": [
            {
                "class_name": name,
                "num_examples": round(count),
                "precision": float(correct / claimed) if claimed else None,
                "recall": float(correct / count) if count else None,
            }
            for name, count, claimed, correct in zip(
                class_names, totals["actual"], totals["claimed"], totals["correct"], strict=True
            )
        ],
    }


def _overall(sums: Totals) -> Scores:
    examples, actual = float(sums["examples"]), sums["actual"]
    loss, labels, present = float(sums["loss"]) / examples, float(actual.sum()), actual > 0
    ece = float(np.abs(sums["overconfidence"]).sum()) / examples
    result: Scores = {
        "num_examples": round(examples),
        "acc_top1": float(sums["top1"]) / examples,
        "acc_top5": float(sums["top5"]) / examples,
        "loss": loss if math.isfinite(loss) else None,
        "balanced_accuracy": (
            float(np.mean(sums["correct"][present] / actual[present])) if labels else None
        ),
        "ece": ece if math.isfinite(loss) else None,
    }
    if rows := _under(_ROWS, sums):
        found = float(sums["labels_in_top5"])
        result |= {
            **average_precision.scores(rows),
            "precision_at_1": result["acc_top1"],
            "recall_at_1": float(sums["top1"]) / labels if labels else None,
            "precision_at_5": found / examples / min(5, len(actual)),
            "recall_at_5": found / labels if labels else None,
        }
    return result


def _under(prefix: str, totals: Totals) -> Totals:
    return {k.removeprefix(prefix): value for k, value in totals.items() if k.startswith(prefix)}
