"""What a checkpoint answers for each evaluation image, reduced to what a report shows."""

from __future__ import annotations

import dataclasses
import heapq
from collections import Counter
from typing import NamedTuple

import numpy as np

from hparams import Config
from input_pipeline.source import Source
from tpu_utils import checkpoints, progress
from training import examples, losses, metrics
from training.leakage import Leakage
from training.runs import Run

_MOST_MISTAKES = 24


class Mistake(NamedTuple):
    probability: float
    guess: int
    labels: list[int]
    image: np.ndarray  # As the model received it.


class Answers(NamedTuple):
    scores: metrics.Scores
    confusion: Counter[tuple[int, int]]  # By label and guess.
    mistakes: list[Mistake]  # The most confident first.


def collect(run: Run, config: Config, source: Source, prefix: str, limit: int | None) -> Answers:
    """An image with several labels counts for the one that was guessed, else for its first."""
    split, knows_seen = Leakage(run, source).marked_split(checkpoints.step_of(prefix))
    source = dataclasses.replace(source, eval=split)
    count = min(limit or split.num_examples, split.num_examples)
    classify = examples.classifier(config, prefix)
    totals = []
    confusion: Counter[tuple[int, int]] = Counter()
    mistakes: list[Mistake] = []
    with progress.bar("Classifying", count, "image", leave=False, delay=5) as bar:
        for batch in examples.batches(config, source, count):
            images, padded = batch[0]["image"], batch[1]
            logits = classify(images)
            totals.append(metrics.batch_totals(config, count, logits, batch))
            confidence = losses.probabilities(config, logits).numpy().max(-1).tolist()
            guesses = np.argmax(logits, -1).tolist()
            for image, row, guess, chance in zip(images, padded, guesses, confidence, strict=True):
                labels = row[row >= 0].tolist()
                if labels:
                    confusion[guess if guess in labels else labels[0], guess] += 1
                if guess not in labels:
                    mistakes.append(Mistake(chance, guess, labels, image.copy()))
            mistakes = heapq.nlargest(_MOST_MISTAKES, mistakes, key=lambda m: m.probability)
            bar.update(len(images))
    scores = metrics.scores(metrics.merged(totals), source.class_names, knows_seen)
    return Answers(scores, confusion, mistakes)
