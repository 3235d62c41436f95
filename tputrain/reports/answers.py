"""What a checkpoint answers for each evaluation image, and what a report shows of that."""

from __future__ import annotations

import bisect
import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hparams import Config
from input_pipeline.datasets import Batch
from input_pipeline.source import Source
from tpu_utils import checkpoints, progress
from training import losses
from training.evaluation import examples, metrics
from training.evaluation.leakage import Leakage
from training.run.folder import Run

_MOST_MISTAKES = 24


class Answer(NamedTuple):
    file: str
    labels: list[int]
    guess: int | None  # As in evaluation, logits that are not finite name no class.
    probability: float
    seen: bool | None  # Whether the checkpoint was trained on the image, where that is known.
    gives_no_label: bool = False  # A multi-label model has no class above its threshold.

    @property
    def is_top1(self) -> bool:
        return self.guess in self.labels

    @property
    def is_correct(self) -> bool:
        if self.labels:
            return self.is_top1
        return self.gives_no_label and self.guess is not None


def of_batch(
    batch: Batch,
    guesses: np.ndarray,
    probabilities: np.ndarray,
    claimed: np.ndarray | None,
    knows_seen: bool,
) -> Iterator[Answer]:
    """`claimed` is the labels that a multi-label model gives each image."""
    features, labels = batch
    seen = features.get("seen", np.zeros(len(labels), bool))
    for i, confidence in enumerate(probabilities.max(-1)):
        yield Answer(
            features["file"][i].decode(errors="backslashreplace"),
            labels[i][labels[i] >= 0].tolist(),
            int(guesses[i]) if np.isfinite(confidence) else None,
            float(confidence),
            bool(seen[i]) if knows_seen else None,
            claimed is not None and not claimed[i].any(),
        )


class Classifier:
    """Yields the answer for each of the first `limit` images, and the image as the model got it."""

    def __init__(
        self,
        leakage: Leakage,
        config: Config,
        source: Source,
        prefix: str,
        limit: int | None = None,
    ) -> None:
        split, self._knows_seen = leakage.marked_split(checkpoints.step_of(prefix))
        self._config, self._source = config, dataclasses.replace(source, eval=split)
        self._count = min(limit or split.num_examples, split.num_examples)
        self._classify = examples.classifier(config, prefix)
        self._totals: list[metrics.Totals] = []

    def __iter__(self) -> Iterator[tuple[Answer, np.ndarray]]:
        config, count, self._totals = self._config, self._count, []
        with progress.bar("Classifying", count, "image", leave=False, delay=5) as bar:
            for batch in examples.batches(config, self._source, count):
                features, labels = batch
                logits = self._classify(features["image"])
                self._totals.append(metrics.batch_totals(config, count, logits, batch))
                probabilities = losses.probabilities(config, logits).numpy()
                probabilities[~np.isfinite(logits).all(-1)] = np.nan
                claimed = None
                if config.data.multiclass and losses.uses_sigmoid(config):
                    claimed = np.asarray(logits) > 0
                guesses = np.argmax(logits, -1)
                found = of_batch(batch, guesses, probabilities, claimed, self._knows_seen)
                yield from zip(found, features["image"], strict=True)
                bar.update(len(labels))

    def scores(self) -> metrics.Scores:
        """Of the images that were yielded."""
        totals = metrics.merged(self._totals)
        return metrics.scores(totals, self._source.class_names, self._knows_seen)


class Summary(NamedTuple):
    scores: metrics.Scores
    confusion: Counter[tuple[int, int]]  # By label and guess.
    mistakes: list[tuple[Answer, np.ndarray]]  # The most confident first.
    answers: list[Answer]


def collect(run: Run, config: Config, source: Source, prefix: str, limit: int | None) -> Summary:
    """An image with several labels counts for the one that was guessed, else for its first."""
    leakage = Leakage(run, source)
    classifier = Classifier(leakage, config, source, prefix, limit)
    confusion: Counter[tuple[int, int]] = Counter()
    mistakes: list[tuple[Answer, np.ndarray]] = []
    answers = []
    for answer, image in classifier:
        answers.append(answer)
        if answer.guess is None:
            continue
        if answer.labels:
            confusion[answer.guess if answer.is_correct else answer.labels[0], answer.guess] += 1
        if not answer.is_correct:
            bisect.insort(mistakes, (answer, image.copy()), key=lambda m: -m[0].probability)
            del mistakes[_MOST_MISTAKES:]
    scores = classifier.scores() | leakage.selection(checkpoints.step_of(prefix))
    return Summary(scores, confusion, mistakes, answers)
