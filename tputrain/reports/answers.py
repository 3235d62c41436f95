"""A checkpoint's prediction for each evaluation image, and the summary that a report shows."""

from __future__ import annotations

import bisect
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hparams import Config
from input_pipeline.datasets import Batch
from input_pipeline.source import Source
from tpu_utils import checkpoints, progress
from tputrain.data import spreadsheet
from training import losses
from training.evaluation import examples, metrics
from training.evaluation.leakage import Leakage
from training.run.folder import Run

NO_LABEL = -1  # In a multi-label model's confusions: nothing was given in a missed label's place.
_MAX_MISTAKES = 24


class Answer(NamedTuple):
    """The model's prediction for one image, with the image's true labels."""

    file: str
    labels: list[int]
    predicted: int | None  # The top-1 class. None if the logits are not finite.
    probability: float
    seen: bool | None  # Whether the checkpoint was trained on the image. None if unknown.
    predicted_labels: list[int] | None = None  # A multi-label model's classes above the threshold.
    probabilities: np.ndarray | None = None  # Of every class. None if there are too many.

    @property
    def top1_is_a_label(self) -> bool:
        return self.predicted in self.labels

    @property
    def is_correct(self) -> bool:
        """Whether the top-1 class is a true label, or the model rightly predicts no label."""
        if self.labels:
            return self.top1_is_a_label
        return self.predicted_labels == [] and self.predicted is not None


class Mistake(NamedTuple):
    answer: Answer
    image: np.ndarray  # After resizing and cropping, as the model received it.


class Summary(NamedTuple):
    scores: metrics.Scores
    confusion: Counter[tuple[int, int]]  # Images for each (true class, predicted class).
    mistakes: list[Mistake]  # The most confident ones, in descending order.
    answers: list[Answer]


def outputs_from_logits(config: Config, logits: np.ndarray) -> dict[str, np.ndarray]:
    """Returns what an export would: `classes`, `probabilities`, and for multi-label `labels`."""
    probabilities = losses.probabilities(config, logits).numpy()
    probabilities[~np.isfinite(logits).all(axis=-1)] = np.nan
    outputs = {"classes": np.argmax(logits, axis=-1), "probabilities": probabilities}
    if config.data.multiclass and losses.uses_sigmoid(config):
        outputs["labels"] = np.asarray(logits) > 0
    return outputs


def answers_from_batch(
    batch: Batch, outputs: Mapping[str, np.ndarray], knows_seen: bool
) -> Iterator[Answer]:
    """Yields an Answer for each image of the batch, from the outputs of an export or a checkpoint.

    `knows_seen` says whether it is known which images the model was trained on.
    """
    probabilities = outputs["probabilities"]
    predicted_labels = outputs.get("labels")
    keeps_probabilities = probabilities.shape[1] <= spreadsheet.MAX_PROBABILITY_COLUMNS
    features, labels = batch
    seen = features.get("seen", np.zeros(len(labels), bool))
    for i, top_probability in enumerate(probabilities.max(axis=-1)):
        yield Answer(
            file=features["file"][i].decode(errors="backslashreplace"),
            labels=labels[i][labels[i] >= 0].tolist(),  # Negative labels are padding.
            predicted=int(outputs["classes"][i]) if np.isfinite(top_probability) else None,
            probability=float(top_probability),
            seen=bool(seen[i]) if knows_seen else None,
            predicted_labels=None
            if predicted_labels is None
            else np.flatnonzero(predicted_labels[i]).tolist(),
            probabilities=probabilities[i] if keeps_probabilities else None,
        )


class EvaluationPass:
    """Runs a checkpoint over the evaluation split, or over its first `max_images` images.

    Iterating yields each image's Answer, and the image as the model received it.
    """

    def __init__(
        self,
        leakage: Leakage,
        config: Config,
        source: Source,
        prefix: str,
        max_images: int | None = None,
    ) -> None:
        split, self._knows_seen = leakage.marked_split(checkpoints.step_of(prefix))
        self._config = config
        self._source = dataclasses.replace(source, eval=split)
        self._num_images = min(max_images or split.num_examples, split.num_examples)
        self._classify = examples.classifier(config, prefix)
        self._batch_totals: list[metrics.Totals] = []

    def __iter__(self) -> Iterator[tuple[Answer, np.ndarray]]:
        self._batch_totals = []
        with progress.bar("Classifying", self._num_images, "image", leave=False, delay=5) as bar:
            for batch in examples.batches(self._config, self._source, self._num_images):
                features, labels = batch
                logits = self._classify(features["image"])
                totals = metrics.batch_totals(self._config, self._num_images, logits, batch)
                self._batch_totals.append(totals)
                outputs = outputs_from_logits(self._config, logits)
                answers = answers_from_batch(batch, outputs, self._knows_seen)
                yield from zip(answers, features["image"], strict=True)
                bar.update(len(labels))

    def scores(self) -> metrics.Scores:
        """Returns the metrics of the images that have been classified so far."""
        totals = metrics.merged(self._batch_totals)
        return metrics.scores(totals, self._source.class_names, self._knows_seen)


def _confusion_cells(answer: Answer) -> Iterator[tuple[int, int]]:
    """Yields (true class, predicted class) pairs, by the predictions that recall is computed from.

    A label that was found pairs with itself. A missed one pairs with each that was wrongly given,
    or else with NO_LABEL.
    """
    assert answer.predicted is not None
    given = [answer.predicted] if answer.predicted_labels is None else answer.predicted_labels
    wrongly_given = [label for label in given if label not in answer.labels]
    for label in answer.labels:
        if label in given:
            yield label, label
        elif wrongly_given:
            for predicted in wrongly_given:
                yield label, predicted
        elif answer.predicted_labels is not None:
            yield label, NO_LABEL


def summarize(
    run: Run, config: Config, source: Source, prefix: str, max_images: int | None
) -> Summary:
    """Evaluates the checkpoint, and collects its scores, confusion matrix and worst mistakes."""
    leakage = Leakage(run, source)
    evaluation = EvaluationPass(leakage, config, source, prefix, max_images)
    confusion: Counter[tuple[int, int]] = Counter()
    mistakes: list[Mistake] = []
    answers = []
    for answer, image in evaluation:
        answers.append(answer)
        if answer.predicted is None:
            continue
        confusion.update(_confusion_cells(answer))
        if not answer.is_correct:
            mistake = Mistake(answer, image.copy())  # A view would keep its batch in memory.
            bisect.insort(mistakes, mistake, key=lambda other: -other.answer.probability)
            del mistakes[_MAX_MISTAKES:]
    scores = evaluation.scores() | leakage.selection(checkpoints.step_of(prefix))
    return Summary(scores, confusion, mistakes, answers)
