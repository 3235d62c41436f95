"""Runs one model of a comparison on the held-out images, and records how it did on each."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from input_pipeline.datasets import Batch
from input_pipeline.source import Source
from tpu_utils import progress
from tputrain.model_comparison import eval_data
from tputrain.model_comparison.contenders import Contender
from training.evaluation import examples, intervals, metrics
from training.evaluation.sample_f1 import sample_f1


class Task(NamedTuple):
    """What both models are asked."""

    is_held_out: np.ndarray  # For each image of the split, or of its first --max_images.
    is_shared: np.ndarray  # For each of the data's classes: whether both models have it.
    is_multi_label: bool


class Outcomes(NamedTuple):
    """Each array has a row for each held-out image. Its columns are the data's classes."""

    files: list[str]
    groups: np.ndarray
    targets: np.ndarray  # bool [images, classes]
    predicted: np.ndarray  # bool [images, classes]
    answers: list[list[str]]  # The names of the predicted classes, which the data may lack.
    confidences: np.ndarray  # The highest probability.
    is_compared: np.ndarray  # False if only one of the models has the image's class.
    values: np.ndarray  # 1 if it is right and 0 if not. For multi-label data, its F1.
    totals: metrics.Totals  # Of the compared images, in the model's own classes.


def collect(model: Contender, source: Source, task: Task) -> Outcomes:
    classify = model.load()
    to_model = eval_data.class_ids(source.class_names, model.class_names)
    num_images = int(task.is_held_out.sum())
    files, answers, batch_totals, parts = [], [], [], []
    with progress.bar(f"Scoring {model.name}", num_images, "image", leave=False, delay=5) as bar:
        for features, labels in batches(model, source, task.is_held_out):
            outputs, logits = classify(features["image"])
            confidences = outputs["probabilities"].max(axis=-1)
            is_top1 = outputs["classes"][:, None] == np.arange(logits.shape[1])
            is_answer = outputs.get("labels", is_top1).astype(bool)
            is_answer &= np.isfinite(confidences)[:, None]
            targets = (labels[:, :, None] == np.arange(source.num_classes)).any(axis=1)
            predicted = is_answer[:, to_model] & (to_model >= 0)
            is_compared = task.is_multi_label | targets[:, task.is_shared].any(axis=1)

            own_labels = np.where(labels >= 0, to_model[labels], -1)
            batch = ({"valid": is_compared, "group": features["group"]}, own_labels)
            batch_totals.append(
                metrics.batch_totals(model.config, num_images, logits, batch, is_answer)
            )
            files += [name.decode(errors="backslashreplace") for name in features["file"]]
            answers += [[model.class_names[x] for x in np.flatnonzero(row)] for row in is_answer]
            parts.append((features["group"], targets, predicted, confidences, is_compared))
            bar.update(len(labels))

    hashes, targets, predicted, confidences, is_compared = map(
        np.concatenate, zip(*parts, strict=True)
    )
    # With one label and one answer, F1 is 1 or 0. An answer that only this model has is then wrong.
    values = sample_f1(targets[:, task.is_shared], predicted[:, task.is_shared])
    return Outcomes(
        files=files,
        groups=intervals.groups_from_hashes(hashes),
        targets=targets,
        predicted=predicted,
        answers=answers,
        confidences=confidences,
        is_compared=is_compared,
        values=np.where(np.isfinite(confidences), values, 0.0),
        totals=metrics.merged(batch_totals),
    )


def batches(model: Contender, source: Source, is_wanted: np.ndarray) -> Iterator[Batch]:
    """Yields the wanted images of `source.eval`, as the model takes them."""
    start = 0
    for batch in examples.batches(model.config, source, np.flatnonzero(is_wanted)[-1] + 1):
        _, labels = batch
        rows = np.flatnonzero(is_wanted[start : start + len(labels)])
        start += len(labels)
        if len(rows):
            yield tf.nest.pack_sequence_as(batch, [x[rows] for x in tf.nest.flatten(batch)])
