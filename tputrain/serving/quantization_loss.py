"""Whether a quantised model clearly loses too much, allowing for the noise of a small split."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import scipy.stats
import tensorflow as tf

from hparams import Config, errors
from hparams.config import MAX_KEPT_SCORES
from hparams.errors import GateFailed
from tputrain.serving.answers import Outputs
from training.evaluation import average_precision
from training.outputs import EMBED

_CONFIDENCE = 0.95
_JACKKNIFE_GROUPS = 30

# From the indexes of some images to what quantising loses on them, as a share.
Loss = Callable[[np.ndarray], float]


class PairedAnswers:
    """What the float32 model and the quantised one answer for the same images."""

    def __init__(self, config: Config) -> None:
        self._is_multi_label = bool(config.data.multiclass)
        self._is_backbone = False
        self._agreement: list[float] = []
        self._top1_lost: list[int] = []  # For each image: 1 lost, -1 gained, or 0.
        self._ranked: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    @property
    def num_examples(self) -> int:
        return len(self._agreement)

    @property
    def agreement(self) -> float:
        """The share that get the same class, or for a backbone the mean cosine similarity."""
        return float(np.mean(self._agreement))

    def add(self, float32: Outputs, quantized: Outputs, labels: np.ndarray | None) -> None:
        if "classes" not in float32:
            self._is_backbone = True
            self._agreement.extend(_cosines(float32[EMBED], quantized[EMBED]))
            return
        self._agreement.extend(float32["classes"] == quantized["classes"])
        if labels is None:
            return
        was_right = (labels == float32["classes"][:, None]).any(1)
        is_right = (labels == quantized["classes"][:, None]).any(1)
        self._top1_lost.extend(was_right.astype(int) - is_right)
        has_room = self.num_examples * float32["probabilities"].shape[1] <= MAX_KEPT_SCORES
        if self._is_multi_label and has_room:
            self._ranked.append((float32["probabilities"], quantized["probabilities"], labels))

    def check(self, max_loss: float) -> None:
        """Raises GateFailed if a measure is lower by clearly more than `max_loss` points."""
        for measure, (loss, count) in self._losses().items():
            points = 100 * loss(np.arange(count))
            if points <= max_loss:
                continue
            least = 100 * lower_bound(loss, count)
            found = f"Quantising loses {points:.1f} points of {measure} on {count:,} images"
            if least > max_loss:
                raise GateFailed(
                    f"{found}, which is clearly over --max_loss={max_loss:g}, so nothing was "
                    "published. Use --quantize=float16 or leave --quantize out, or accept the loss "
                    f"with --max_loss={math.ceil(points)}.",
                    code="quantization_loss",
                )
            errors.warn(
                f"{found}, but they are too few to tell that from --max_loss={max_loss:g}. Check "
                "it on more images, with --data_dir.",
                code="quantization_loss_uncertain",
            )

    def _losses(self) -> dict[str, tuple[Loss, int]]:
        """By the measure's name: its loss, and the number of images that it is known for."""
        if not self._top1_lost:
            measure = "cosine similarity" if self._is_backbone else "agreement"
            return {measure: _mean_loss(1 - np.array(self._agreement, float))}
        losses = {"top-1": _mean_loss(np.array(self._top1_lost))}
        if self._ranked:
            columns = [np.concatenate(column) for column in zip(*self._ranked, strict=True)]
            losses["mean AP"] = _mean_ap_loss(*columns)
        return losses


def lower_bound(loss: Loss, count: int) -> float:
    """The one-sided confidence bound of a loss, by the grouped jackknife, which needs no formula
    for the measure's variance. Both models are scored on the same images, so it is paired."""
    groups = min(count, _JACKKNIFE_GROUPS)
    if groups < 2:
        return -math.inf
    images = np.arange(count)
    group_of = np.random.default_rng(0).permutation(count) % groups
    estimates = [loss(images[group_of != group]) for group in range(groups)]
    standard_error = math.sqrt((groups - 1) * np.var(estimates))
    return loss(images) - scipy.stats.t.ppf(_CONFIDENCE, groups - 1) * standard_error


def _mean_loss(per_image: np.ndarray) -> tuple[Loss, int]:
    return lambda images: float(per_image[images].mean()), len(per_image)


def _mean_ap_loss(
    float32: np.ndarray, quantized: np.ndarray, labels: np.ndarray
) -> tuple[Loss, int]:
    def mean_ap(probabilities: np.ndarray, images: np.ndarray) -> float:
        rows = {"scores": probabilities[images], "labels": labels[images]}
        return average_precision.scores(rows)["mean_ap"] or 0.0

    return lambda images: mean_ap(float32, images) - mean_ap(quantized, images), len(labels)


def _cosines(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    units = [tf.math.l2_normalize(each, -1).numpy() for each in (one, other)]
    return np.einsum("nd,nd->n", *units)
