"""Refuses training data from which a new run would learn little or nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from hparams import Config
from hparams.errors import UserError
from input_pipeline import cache, sources
from input_pipeline.order import OPEN_FILES
from input_pipeline.source import Shard, Source, Split
from input_pipeline.sources.scan import stored_records

# How much more skewed a shuffle buffer's classes may be than they are after a full shuffle.
_MAX_EXTRA_SKEW = 0.25


def check(config: Config, source: Source, num_hosts: int = 1) -> None:
    """Raises if every example has the weight 0, or the records cannot be shuffled well."""
    split = source.train
    assert split is not None
    if _all_weights_are_zero(source, split):
        raise UserError(
            f"Every training record in {source.folder} has the weight 0, so nothing would be "
            f"learnt. Correct their {source.format.weight_key}, or leave that feature out.",
            code="all_weights_zero",
        )
    if config.train.probe != "only":  # The order of the examples does not affect a probe.
        _check_shuffling(config, source, split, split.host_shards(0, num_hosts))


def _all_weights_are_zero(source: Source, split: Split) -> bool:
    """Reads until a record has a weight other than 0. Nearly always, the first record does."""
    weight_key = source.format.weight_key
    # `split.labels` is None for shards that `convert` wrote, and it has checked their weights.
    if weight_key is None or split.labels is None:
        return False
    for shard in split.shards:
        records = stored_records(shard.path, source.format.compression)
        for record in itertools.islice(records, shard.records.start, shard.records.stop):
            features = tf.train.Example.FromString(record).features
            weights = features.feature[weight_key].float_list.value
            if not weights or weights[0] != 0:  # A record without a weight counts as 1.
                return False
    return True


def _check_shuffling(config: Config, source: Source, split: Split, shards: Sequence[Shard]) -> None:
    """Raises if one host's `shards` are sorted by class and too large for the shuffle buffer.

    Only splits whose labels have already been read are checked.
    """
    num_bytes = cache.record_bytes(shards)
    num_buffers = num_bytes // (config.data.shuffle_mb * 2**20)
    if split.labels is None or num_buffers < 2:
        return
    if cache.budget(config, source, shards).holds_records:
        return  # Cached records are shuffled all together.
    labels = _labels_in_reading_order(source, split, shards)
    if len(labels) < num_buffers:
        return
    shuffled = np.random.default_rng(0).permutation(labels)
    extra_skew = _class_skew(labels, num_buffers) - _class_skew(shuffled, num_buffers)
    if extra_skew > _MAX_EXTRA_SKEW:
        raise UserError(
            f"The training records in {source.folder} are sorted by class and do not fit the "
            "shuffle buffer, so the model would see a few classes at a time. Write them in random "
            f"order, or set --hparam_str=data.shuffle_mb={math.ceil(num_bytes / 2**20)} to hold "
            "them all.",
            code="sorted_records",
        )


def _labels_in_reading_order(source: Source, split: Split, shards: Sequence[Shard]) -> np.ndarray:
    """Approximates the order of an epoch: files are shuffled, and several are interleaved."""
    file_order = np.random.default_rng(0).permutation(len(shards))
    interleaved = []
    for start in range(0, len(file_order), OPEN_FILES):
        labels = []
        record_indexes = []
        for index in file_order[start : start + OPEN_FILES]:
            shard_labels, shard_record_indexes = sources.shard_labels(source, split, shards[index])
            labels.append(shard_labels)
            record_indexes.append(shard_record_indexes)
        order = np.argsort(np.concatenate(record_indexes), kind="stable")
        interleaved.append(np.concatenate(labels)[order])
    return np.concatenate(interleaved)


def _class_skew(labels: np.ndarray, num_buffers: int) -> float:
    """Measures how far a buffer's class distribution is from that of all the labels.

    The result is the total variation distance, from 0 to 1, averaged over the buffers.
    """
    overall = np.bincount(labels) / len(labels)
    distances = []
    for buffer in np.array_split(labels, num_buffers):
        distribution = np.bincount(buffer, minlength=len(overall)) / len(buffer)
        distances.append(np.abs(distribution - overall).sum() / 2)
    return float(np.mean(distances))
