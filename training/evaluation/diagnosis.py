"""Explains why evaluation accuracy is at chance level while training accuracy is good.

The usual causes are tested one by one, on a sample of the evaluation split.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections import Counter
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from hparams import Config, errors, overrides
from hparams.errors import UserError
from input_pipeline import sources
from input_pipeline.normalization import normalize
from input_pipeline.preprocessing import evaluation_crops
from input_pipeline.source import Source, Split
from models import context
from tpu_utils import checkpoints
from training import batch_of_one, device_settings
from training.evaluation import examples
from training.evaluation.metrics import Scores
from training.run.folder import Run
from training.state import restored_model

_SAMPLE_SIZE = 256
_MIN_LEAD = 0.15  # How far training accuracy must be above the majority-class baseline.
_SIGNIFICANCE = 1e-4  # The probability that luck alone gives such a lead.


def warn(run: Run, config: Config, source: Source, prefix: str, scores: Scores) -> None:
    """If `scores` are at chance and training is not, warns and adds a `diagnosis` to `scores`."""
    class_counts = [row["num_examples"] for row in scores["per_class"] if row["num_examples"]]
    # Each row of the training curve has the accuracy of at least one batch.
    num_rows = max(3, math.ceil(_SAMPLE_SIZE / config.train.batch_size))
    recent_rows = run.read_metrics(up_to=checkpoints.step_of(prefix))["training"][-num_rows:]
    if not recent_rows or len(class_counts) < 2:
        return
    train_accuracy = statistics.fmean(row["acc_top1"] for row in recent_rows)
    baseline = scores["acc_majority"]
    lead = train_accuracy - baseline
    if lead < _MIN_LEAD or not _is_at_chance(config, scores, class_counts, lead):
        return
    num_measured = len(recent_rows) * config.train.batch_size
    if not _is_significant(_training_split(run, source), train_accuracy, num_measured, baseline):
        return
    cause = _find_cause(device_settings.portable(config), source, prefix, min_gain=lead / 3)
    scores["diagnosis"] = (
        f"Evaluation is at chance, but training gets {train_accuracy:.0%} right. {cause}"
    )
    errors.warn(scores["diagnosis"], code="accuracy_at_chance")


def _is_at_chance(config: Config, scores: Scores, class_counts: list[int], lead: float) -> bool:
    """Whether evaluation beats chance by no more than noise, or a small part of training's lead."""
    if config.data.multiclass:  # Its balanced accuracy depends on a threshold, but top-1 does not.
        accuracy = scores["acc_top1"]
        chance = max(class_counts) / scores["num_examples"]
    else:
        accuracy = scores["balanced_accuracy"]
        chance = 1 / len(class_counts)
    standard_error = math.sqrt(chance * (1 - chance) / scores["num_examples"])
    margin = min(lead / 10 + 2 * standard_error, lead / 3)
    return accuracy <= chance + margin


def _training_split(run: Run, source: Source) -> Split | None:
    if source.train:
        return source.train
    try:
        return sources.open_source(run.read().config, eval=False, download=False).train
    except UserError:  # The training data may have been deleted.
        return None


def _is_significant(
    split: Split | None, train_accuracy: float, num_measured: int, baseline: float
) -> bool:
    """Whether training accuracy is too high to come from luck or from the largest class."""
    if split:
        num_measured = min(num_measured, split.num_examples)
        if split.class_counts:
            baseline = max(baseline, max(split.class_counts) / split.num_examples)
    noise = math.sqrt(-math.log(_SIGNIFICANCE) / (2 * num_measured))  # Hoeffding's bound.
    return train_accuracy - baseline >= max(_MIN_LEAD, noise)


def _find_cause(config: Config, source: Source, prefix: str, min_gain: float) -> str:
    """Describes the first cause whose removal raises the sample's accuracy by `min_gain`."""
    batches = list(examples.batches(config, source, _SAMPLE_SIZE))
    labels = np.concatenate([batch_labels for _, batch_labels in batches])

    def predict(classify: Callable[[np.ndarray], tf.Tensor]) -> np.ndarray:
        logits = [classify(features["image"]) for features, _ in batches]
        return np.concatenate(logits).argmax(-1)

    def accuracy(predictions: np.ndarray) -> float:
        return float(np.mean((labels == predictions[:, None]).any(-1)))

    classify = examples.classifier(config, prefix)
    predictions = predict(classify)
    target_accuracy = accuracy(predictions) + min_gain

    if evaluation_crops(config):
        uncropped = overrides.apply(config, {"data.whole_image": True})
        whole_batches = examples.batches(uncropped, source, _SAMPLE_SIZE)
        whole_logits = [classify(features["image"]) for features, _ in whole_batches]
        whole_accuracy = accuracy(np.concatenate(whole_logits).argmax(-1))
        if whole_accuracy >= target_accuracy:
            return (
                "The centre crop cuts off what tells the classes apart: on whole images, the model "
                f"gets {whole_accuracy:.0%} of a sample of {len(labels)}. Train a new run with "
                "--whole_image, or evaluate and export with --hparam_str=data.whole_image=true."
            )

    without_ema = overrides.apply(config, {"train.ema_decay": 0})
    if config.train.ema_decay:
        raw_accuracy = accuracy(predict(examples.classifier(without_ema, prefix)))
        if raw_accuracy >= target_accuracy:
            return (
                "The weights' moving average (EMA) lags behind: the weights as trained get "
                f"{raw_accuracy:.0%} of a sample of {len(labels)}. Train longer, lower "
                "train.ema_decay, or evaluate and export with --hparam_str=train.ema_decay=0."
            )

    batch_accuracy = accuracy(predict(_classifier_with_batch_statistics(without_ema, prefix)))
    if batch_accuracy >= target_accuracy:
        return (
            "Batch norm's moving statistics do not fit these images: with each batch's own "
            f"statistics, the model gets {batch_accuracy:.0%} of a sample of {len(labels)}. Lower "
            f"model.bn_momentum (it is {config.model.bn_momentum:g}) or train longer, and check "
            "that the splits look alike."
        )

    swap = _find_swapped_class(predictions, labels[:, 0], target_accuracy, min_gain)
    if swap:
        predicted, label = swap
        return (
            "The labels differ between the splits: the model tells the classes apart, but for "
            f"example it calls {source.class_names[label]!r} {source.class_names[predicted]!r}. "
            "Write all splits with the same class map and label offset, as `tputrain convert` does."
        )
    advice = "`tputrain report` shows its mistakes as pictures."
    if evaluation_crops(config):
        advice += " If the crop has cut off what matters in them, train with --whole_image."
    return (
        "Neither the moving average nor batch norm is the cause. This split's labels may not "
        f"belong to its images, or the model may have memorised the training images. {advice}"
    )


def _find_swapped_class(
    predictions: np.ndarray, labels: np.ndarray, target_accuracy: float, min_gain: float
) -> tuple[int, int] | None:
    """If renaming the predicted classes fixes accuracy, returns one (predicted, label) example."""
    # The renaming is fitted on half of the sample and tested on the rest, or any would fit.
    pairs = list(zip(predictions.tolist(), labels.tolist(), strict=True))
    by_frequency = [pair for pair, _ in Counter(pairs[::2]).most_common()]
    renaming: dict[int, int] = {}
    for predicted, label in by_frequency:
        renaming.setdefault(predicted, label)
    accuracy = statistics.fmean(
        renaming.get(predicted) == label for predicted, label in pairs[1::2]
    )

    baseline = max(Counter(labels).values()) / len(labels)
    if accuracy < max(target_accuracy, baseline + min_gain):
        return None
    for predicted, label in by_frequency:
        if label not in (predicted, -1):  # -1 is an example without a label.
            return predicted, label
    return None


def _classifier_with_batch_statistics(
    config: Config, prefix: str
) -> Callable[[np.ndarray], tf.Tensor]:
    """Like `examples.classifier`, but in training mode, where batch norm uses batch statistics."""
    model = restored_model(config, prefix)

    def classify(images: tf.Tensor) -> tf.Tensor:
        with context.entered(context.Context(config.train.seed, step=0)):
            pixels = normalize(tf.cast(images, tf.float32), config.model.normalization)
            return model(pixels, training=True)

    return functools.partial(batch_of_one.call_with_two_or_more, classify)
