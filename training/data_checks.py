"""Refuses training data that a new run would learn little or nothing from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hparams.errors import UserError
from input_pipeline import cache, sources
from input_pipeline.order import OPEN_FILES
from input_pipeline.source import Shard, Source, Split
from input_pipeline.sources.scan import stored_records
from training.plan import Plan

# The share of a shuffle buffer's labels that may be other than after a full shuffle.
_MOST_SKEW = 0.25


def check(plan: Plan, num_hosts: int = 1) -> None:
    split = plan.source.train
    assert split is not None
    if not _has_weight(plan.source, split):
        raise UserError(
            f"Every training record in {plan.source.folder} has the weight 0, so nothing would be "
            f"learnt. Correct their {plan.source.format.weight_key}, or leave that feature out.",
            code="all_weights_zero",
        )
    if plan.config.train.probe != "only":
        _check_order(plan, split, split.host_shards(0, num_hosts))


def _has_weight(source: Source, split: Split) -> bool:
    """Reads up to the first record that counts, which is nearly always the first of all."""
    key = source.format.weight_key
    # `convert` refuses such weights itself, and the shards that it wrote may not have been read.
    if key is None or split.labels is None:
        return True
    for shard in split.shards:
        stored = stored_records(shard.path, source.format.compression)
        for record in itertools.islice(stored, shard.records.start, shard.records.stop):
            weights = tf.train.Example.FromString(record).features.feature[key].float_list.value
            if not weights or weights[0] != 0:
                return True
    return False


def _check_order(plan: Plan, split: Split, shards: Sequence[Shard]) -> None:
    """Of one host's shards, if their labels are at hand."""
    size = cache.record_bytes(shards)
    num_buffers = size // (plan.config.data.shuffle_mb << 20)
    if split.labels is None or num_buffers < 2:
        return
    if cache.budget(plan.config, plan.source, shards).holds_records:
        return
    labels = _in_reading_order(plan.source, split, shards)
    if len(labels) < num_buffers:
        return
    shuffled = np.random.default_rng(0).permutation(labels)
    if _skew(labels, num_buffers) - _skew(shuffled, num_buffers) > _MOST_SKEW:
        raise UserError(
            f"The training records in {plan.source.folder} are sorted by class and do not fit the "
            "shuffle buffer, so the model would see a few classes at a time. Write them in random "
            f"order, or set data.shuffle_mb={math.ceil(size / 2**20)} to hold them all.",
            code="sorted_records",
        )


def _in_reading_order(source: Source, split: Split, shards: Sequence[Shard]) -> np.ndarray:
    """The labels, about as an epoch reads them: files in random order, several at a time."""
    files = np.random.default_rng(0).permutation(len(shards))
    parts = []
    for start in range(0, len(files), OPEN_FILES):
        opened = [shards[index] for index in files[start : start + OPEN_FILES]]
        found = [sources.shard_labels(source, split, shard) for shard in opened]
        labels = np.concatenate([classes for classes, _ in found])
        places = np.concatenate([owners for _, owners in found])
        parts.append(labels[np.argsort(places, kind="stable")])
    return np.concatenate(parts)


def _skew(labels: np.ndarray, num_buffers: int) -> float:
    """The mean total variation distance between a buffer's classes and those of all the labels."""
    overall = np.bincount(labels) / len(labels)
    distances = []
    for buffer in np.array_split(labels, num_buffers):
        shares = np.bincount(buffer, minlength=len(overall)) / len(buffer)
        distances.append(np.abs(shares - overall).sum() / 2)
    return float(np.mean(distances))
