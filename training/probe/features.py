"""Extracts a split's pooled features with a frozen model, on any engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hparams import Config
from hparams.errors import UserError
from input_pipeline.source import Split
from tpu_utils.runtime import Device
from training.engines.base import Engine
from training.evaluation import evaluator, metrics

MAX_EXAMPLES = 2**24  # Indexes are returned as float32, which is exact only up to here.


@dataclass(frozen=True)
class Features:
    """Each array has a row for each example, in the order of the split's shards and records."""

    values: np.ndarray  # The input of the classifier.
    labels: np.ndarray  # Class ids, padded with -1.
    weights: np.ndarray  # The examples' weights as in training, including `train.class_weights`.
    groups: np.ndarray  # Group ids. An example without a group gets a unique id.

    def multi_hot(self, num_classes: int) -> np.ndarray:
        """Returns the labels as a boolean [examples, classes] array."""
        # The padding, -1, indexes the extra last column.
        targets = np.zeros((len(self.labels), num_classes + 1), bool)
        np.put_along_axis(targets, self.labels, True, axis=1)
        return targets[:, :-1]


def extract(
    engine: Engine,
    device: Device,
    config: Config,
    split: Split,
    prefix: str,
    after_loop: Callable[[int], None] = lambda steps: None,
) -> Features:
    """Runs a checkpoint over `split`, preprocessed as for evaluation. Every worker must call it."""
    if split.num_examples > MAX_EXAMPLES:
        raise UserError(
            f"The split {split.name} has {split.num_examples:,} images, but features can be "
            f"extracted from at most {MAX_EXAMPLES:,}. Use a subset of the data.",
            code="too_many_images",
        )
    split = dataclasses.replace(split, returns_embeddings=True)
    totals = evaluator.evaluate_split(engine, device, config, split, prefix, "Features", after_loop)
    rows = metrics.feature_rows(totals)

    # Hosts return the rows in their own order. Padding has a negative index, so it sorts first.
    indexes = rows["index"].astype(np.int64)
    num_padding = np.count_nonzero(indexes < 0)
    order = np.argsort(indexes)[num_padding:]

    values = rows["values"][order]
    if not np.isfinite(values).all():
        raise UserError(
            f"The model's features for the split {split.name} contain NaN or infinity. Check its "
            "weights, and that no model.* override differs from what they were trained with.",
            code="features_not_finite",
        )
    groups = rows["group"][order].astype(np.int64)
    unique_ids = -1 - np.arange(len(groups))
    return Features(
        values=values,
        labels=rows["labels"][order].astype(np.int64),
        weights=rows["weight"][order],
        groups=np.where(groups < 0, unique_ids, groups),
    )
