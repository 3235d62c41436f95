"""Scores what an opened export answers, by evaluation's own rules."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.special

from hparams import Config, overrides
from hparams.errors import UserError
from input_pipeline.datasets import Batch
from tputrain.serving.answers import Outputs
from tputrain.serving.runtimes import Runtime
from tputrain.serving.samples import Samples
from training import losses
from training.evaluation import metrics


class Tally:
    """Takes the batches of `samples.to_score`."""

    def __init__(self, config: Config, samples: Samples) -> None:
        if samples.evaluation.format.max_labels > 1:
            config = overrides.apply(config, {"data.multiclass": True})
        self._config, self._samples = config, samples
        self._totals: list[metrics.Totals] = []
        self._unknown: list[int] = []

    def add(self, found: Outputs, batch: Batch) -> None:
        logits, claimed = logits_of(self._config, found["probabilities"]), found.get("labels")
        count = self._samples.split.num_examples
        self._totals.append(metrics.batch_totals(self._config, count, logits, batch, claimed))
        self._unknown += [int(found["unknown"].sum())] if "unknown" in found else []

    def scores(self) -> metrics.Scores:
        class_names, knows_seen = self._samples.evaluation.class_names, self._samples.knows_seen
        scores = metrics.scores(metrics.merged(self._totals), class_names, knows_seen)
        return scores | ({"num_unknown": sum(self._unknown)} if self._unknown else {})


def logits_of(config: Config, probabilities: np.ndarray) -> np.ndarray:
    """Finite ones, also where a probability was rounded to 0 or 1."""
    limits = np.finfo(np.float32)
    if losses.uses_sigmoid(config):
        return scipy.special.logit(probabilities.clip(limits.tiny, 1 - limits.epsneg))
    return np.log(probabilities.clip(limits.tiny))


def settings(runtime: Runtime) -> dict[str, Any]:
    """The config keys that scoring an export reads, but for those of its view."""
    description, size = runtime.description, runtime.description["image_size"]
    if not (names := tuple(description["class_names"])):
        raise UserError(
            f"{runtime.folder} gives embeddings and no classes, so it has no scores.",
            code="no_classifier",
        )
    if not (loss_type := description.get("loss_type")):  # Earlier releases did not state it.
        total = runtime.run(np.zeros((1, size, size, 3), np.uint8))["probabilities"].sum()
        loss_type = "softmax" if abs(total - 1) < 1e-4 else "custom"
    return {
        "model.num_classes": len(names),
        "data.num_classes": len(names),
        "data.class_names": names,
        "data.multiclass": description.get("multi_label"),
        "train.loss_type": loss_type,
    }


def origin(runtime: Runtime) -> dict[str, Any]:
    """Published weights have taken no step here."""
    description = runtime.description
    return {
        "step": description.get("step", 0),
        "weights": description.get("weights", "raw"),
        "tta": description.get("tta"),
        "export_path": runtime.folder,
        "export_format": runtime.file_format,
        "fitted_on": description.get("fitted_on"),
    }
