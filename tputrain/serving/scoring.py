"""Scores an export's outputs with the metrics that evaluation uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special

from hparams import Config, overrides
from hparams.errors import UserError
from input_pipeline.datasets import Batch
from tputrain.api.results import FlagScores
from tputrain.serving import eval_preprocessing
from tputrain.serving.export_data import ExportData
from tputrain.serving.runtimes import Runtime
from tputrain.serving.serving_model import Outputs
from training import losses
from training.evaluation import flagging, metrics


class ScoreAccumulator:
    """Adds up the metrics of an export's outputs for the batches of `data.eval_batches`."""

    def __init__(self, config: Config, data: ExportData) -> None:
        if data.eval_source.format.max_labels > 1:
            config = overrides.apply(config, {"data.multiclass": True})
        self._config = config
        self._data = data
        self._totals: list[metrics.Totals] = []
        self.num_unknown: int | None = None  # It stays None if the export has no `unknown`.
        self._flags: list[tuple[np.ndarray, np.ndarray]] = []  # Each batch's `flagged` and labels.

    def add(self, outputs: Outputs, batch: Batch) -> None:
        logits = to_logits(self._config, outputs["probabilities"])
        num_examples = self._data.eval_split.num_examples
        self._totals.append(
            metrics.batch_totals(self._config, num_examples, logits, batch, outputs.get("labels"))
        )
        if "unknown" in outputs:
            self.num_unknown = (self.num_unknown or 0) + int(outputs["unknown"].sum())
        if "flagged" in outputs:
            self._flags.append((outputs["flagged"], batch[1]))

    def flag_scores(
        self, flag_classes: Sequence[str] | None, class_names: Sequence[str]
    ) -> FlagScores | None:
        """Scores the output `flagged`, if the export has classes to flag.

        `class_names` has the export's name for each of the data's classes, which it may rename.
        """
        if not flag_classes:
            return None
        is_flagged, labels = (np.concatenate(arrays) for arrays in zip(*self._flags, strict=True))
        is_positive = flagging.has_flagged_class(labels, np.isin(class_names, flag_classes))
        positives = is_flagged[is_positive]
        negatives = is_flagged[~is_positive]
        return FlagScores(
            classes=list(flag_classes),
            num_positives=len(positives),
            num_caught=int(positives.sum()),
            recall=float(positives.mean()) if len(positives) else None,
            num_negatives=len(negatives),
            num_false_alarms=int(negatives.sum()),
            false_alarm_rate=float(negatives.mean()) if len(negatives) else None,
        )

    def result(self) -> metrics.Scores:
        totals = metrics.merged(self._totals)
        return metrics.scores(totals, self._data.eval_source.class_names, self._data.knows_seen)


class UnknownLossAccumulator(ScoreAccumulator):
    """Scores an export whose description has no `loss_type`.

    Its probabilities are a softmax if those of every image sum to 1, and otherwise sigmoids. That
    is known only at the end, so the metrics are added up for both.
    """

    def __init__(self, config: Config, data: ExportData) -> None:
        super().__init__(overrides.apply(config, {"train.loss_type": "softmax"}), data)
        sigmoid_config = overrides.apply(config, {"train.loss_type": "custom"})
        self._as_sigmoid = ScoreAccumulator(sigmoid_config, data)
        self._is_softmax = True

    def add(self, outputs: Outputs, batch: Batch) -> None:
        super().add(outputs, batch)
        self._as_sigmoid.add(outputs, batch)
        if (np.abs(outputs["probabilities"].sum(-1) - 1) > 1e-4).any():
            self._is_softmax = False

    def result(self) -> metrics.Scores:
        return super().result() if self._is_softmax else self._as_sigmoid.result()


def accumulator_for(export: Runtime, config: Config, data: ExportData) -> ScoreAccumulator:
    if export.description["loss_type"] is None:
        return UnknownLossAccumulator(config, data)
    return ScoreAccumulator(config, data)


def to_logits(config: Config, probabilities: np.ndarray) -> np.ndarray:
    """Inverts the sigmoid or softmax. The result is finite even for a probability of 0 or 1."""
    limits = np.finfo(np.float32)
    if losses.uses_sigmoid(config):
        return scipy.special.logit(probabilities.clip(limits.tiny, 1 - limits.epsneg))
    return np.log(probabilities.clip(limits.tiny))


def to_config_overrides(export: Runtime) -> dict[str, Any]:
    """Returns the config overrides for scoring an export: its classes, loss and preprocessing."""
    description = export.description
    class_names = tuple(description["class_names"])
    if not class_names:
        raise UserError(
            f"{export.folder} gives embeddings and no classes, so it cannot be scored. Train a "
            "classifier on its weights, and score that.",
            code="no_classifier",
        )
    return {
        "model.num_classes": len(class_names),
        "data.num_classes": len(class_names),
        "data.class_names": class_names,
        "data.multiclass": description["multi_label"],
        "train.loss_type": description["loss_type"],
        **eval_preprocessing.to_config_overrides(description),
    }
