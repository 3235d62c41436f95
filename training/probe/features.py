"""A split's pooled features, from one pass of a frozen model on any engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hparams import Config
from hparams.errors import UserError
from input_pipeline.source import Split
from models.parts import CLASSIFIER
from tpu_utils.runtime import Device
from training.engines.base import Engine
from training.evaluation import evaluator, metrics
from training.state import model_for

MAX_EXAMPLES = 2**24  # An example's index travels as a float32.


@dataclass(frozen=True)
class Features:
    """A row to an example, in the order of the split's shards and their records."""

    values: np.ndarray  # What the classifier reads.
    labels: np.ndarray  # Padded with -1.
    weights: np.ndarray  # As in training, so with `train.class_weights` too.
    groups: np.ndarray  # An example without a group has one of its own.

    def hot(self, num_classes: int) -> np.ndarray:
        hot = np.zeros((len(self.labels), num_classes + 1), bool)
        np.put_along_axis(hot, self.labels, True, 1)  # Padding marks the spare column.
        return hot[:, :-1]


def width(config: Config) -> int:
    return model_for(config, config.eval.isize).get_layer(CLASSIFIER).input.shape[-1]


def extract(
    engine: Engine,
    device: Device,
    config: Config,
    split: Split,
    prefix: str,
    after_loop: Callable[[int], None] = lambda steps: None,
) -> Features:
    """In the evaluation view, with a checkpoint's scored weights. Every worker must call it."""
    if split.num_examples > MAX_EXAMPLES:
        raise UserError(
            f"The {split.num_examples:,} images of {split.name} are over the limit of "
            f"{MAX_EXAMPLES:,} whose features can be kept. Give a part of them.",
            code="too_many_images",
        )
    split = dataclasses.replace(split, keeps_features=True)
    totals = evaluator.one_pass(engine, device, config, split, prefix, "Features", after_loop)
    rows = metrics.example_rows(totals)
    index = rows["index"].astype(np.int64)
    order = np.argsort(index)[np.count_nonzero(index < 0) :]  # Without the padding.
    values, groups = rows["values"][order], rows["group"][order].astype(np.int64)
    if not np.isfinite(values).all():
        raise UserError(
            f"The model's features of {split.name} are not finite. Check its weights, and that "
            "no model.* override changes what they expect.",
            code="features_not_finite",
        )
    return Features(
        values=values,
        labels=rows["labels"][order].astype(np.int64),
        weights=rows["weight"][order],
        groups=np.where(groups < 0, -1 - np.arange(len(groups)), groups),
    )
