"""Decides whether quantising clearly loses too much, allowing for the noise of a small split."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hparams import Config, errors
from hparams.config import MAX_KEPT_SCORES
from hparams.errors import GateFailed
from tputrain.serving.serving_model import Outputs
from training.evaluation import average_precision, intervals
from training.signatures import EMBED

# From the indexes of some images to how much a metric drops on them, as a fraction.
DropFunction = Callable[[np.ndarray], float]


class _MetricDrop(NamedTuple):
    metric: str
    on_images: DropFunction
    num_images: int


class PairedOutputs:
    """Collects what the float32 model and the quantised one give for the same images."""

    def __init__(self, config: Config) -> None:
        self._is_multi_label = bool(config.data.multiclass)
        self._is_backbone = False
        self._agreement: list[float] = []
        self._top1_drop: list[int] = []  # For each image: 1 if lost, -1 if gained, or else 0.
        # For mean AP, batch by batch.
        self._float32_probabilities: list[np.ndarray] = []
        self._quantized_probabilities: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []

    @property
    def num_examples(self) -> int:
        return len(self._agreement)

    @property
    def agreement(self) -> float:
        """The share of images that get the same class. For a backbone, mean cosine similarity."""
        return float(np.mean(self._agreement))

    def add(self, float32: Outputs, quantized: Outputs, labels: np.ndarray | None) -> None:
        if "classes" not in float32:
            self._is_backbone = True
            self._agreement.extend(_cosine_similarities(float32[EMBED], quantized[EMBED]))
            return
        self._agreement.extend(float32["classes"] == quantized["classes"])
        if labels is None:
            return
        was_right = (labels == float32["classes"][:, None]).any(1)
        is_right = (labels == quantized["classes"][:, None]).any(1)
        self._top1_drop.extend(was_right.astype(int) - is_right)
        fits_in_memory = self.num_examples * float32["probabilities"].shape[1] <= MAX_KEPT_SCORES
        if self._is_multi_label and fits_in_memory:
            self._float32_probabilities.append(float32["probabilities"])
            self._quantized_probabilities.append(quantized["probabilities"])
            self._labels.append(labels)

    def check(self, max_loss: float) -> None:
        """Raises GateFailed if a metric drops by clearly more than `max_loss` percentage points."""
        for metric, drop_on, num_images in self._drops():
            points = 100 * drop_on(np.arange(num_images))
            if points <= max_loss:
                continue
            finding = f"Quantising loses {points:.1f} points of {metric} on {num_images:,} images"
            if 100 * intervals.lower_bound(drop_on, num_images) > max_loss:
                raise GateFailed(
                    f"{finding}, which is clearly over --max_loss={max_loss:g}, so nothing was "
                    "published. Use --quantize=float16 or leave --quantize out, or accept the loss "
                    f"with --max_loss={math.ceil(points)}.",
                    code="quantization_loss",
                )
            errors.warn(
                f"{finding}. That is over --max_loss={max_loss:g}, but with so few images it may "
                "be chance. Check it on more images, with --data_dir.",
                code="quantization_loss_uncertain",
            )

    def _drops(self) -> list[_MetricDrop]:
        if not self._top1_drop:  # There are no labels.
            metric = "cosine similarity" if self._is_backbone else "agreement"
            return [_mean_drop(metric, 1 - np.array(self._agreement, float))]
        drops = [_mean_drop("top-1", np.array(self._top1_drop))]
        if self._labels:
            drops.append(self._mean_ap_drop())
        return drops

    def _mean_ap_drop(self) -> _MetricDrop:
        float32 = np.concatenate(self._float32_probabilities)
        quantized = np.concatenate(self._quantized_probabilities)
        labels = np.concatenate(self._labels)

        def drop_on(images: np.ndarray) -> float:
            before = _mean_ap(float32[images], labels[images])
            after = _mean_ap(quantized[images], labels[images])
            return before - after

        return _MetricDrop("mean AP", drop_on, len(labels))


def _mean_drop(metric: str, per_image: np.ndarray) -> _MetricDrop:
    """Returns the drop of a metric that is a mean over images."""
    return _MetricDrop(metric, lambda images: float(per_image[images].mean()), len(per_image))


def _mean_ap(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return average_precision.scores({"scores": probabilities, "labels": labels})["mean_ap"] or 0.0


def _cosine_similarities(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the cosine similarity of each pair of rows."""
    first = tf.math.l2_normalize(first, -1).numpy()
    second = tf.math.l2_normalize(second, -1).numpy()
    return np.einsum("nd,nd->n", first, second)
