"""Chooses the training images that a probe is fitted to, if all of them do not fit in memory."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable

import numpy as np

from hparams import errors
from hparams.errors import UserError
from input_pipeline import sources
from input_pipeline.source import Shard, Source, Split, count
from training.plan import Plan
from training.probe import features
from training.probe.cross_validation import FOLDS

# A sample is very unlikely to miss a class of which it is expected to hold this many images.
_SAFE_EXPECTED_COUNT = 20


def split_within_memory(plan: Plan, bytes_needed: Callable[[int], int]) -> Split:
    """Returns the training split, or a sample with every class if it exceeds `train.probe_mb`.

    `bytes_needed` gives the probe's memory for a number of examples.
    """
    split = plan.source.train
    assert split is not None
    num_classes = plan.config.model.num_classes
    max_examples = max_examples_within_memory(plan, bytes_needed)
    if max_examples >= plan.num_images:
        return split

    for stride in itertools.count(math.ceil(plan.num_images / max_examples)):
        # If records cycle through the classes, a stride with a common factor would skip some.
        if math.gcd(stride, num_classes) > 1:
            continue
        shards = _sample_records(plan.source, stride)
        if count(shards) <= max_examples:
            break
    errors.warn(
        f"To fit in memory, the probe uses one in {stride} of the training images, and more of any "
        "rare class. To use them all, set "
        f"train.probe_mb={math.ceil(bytes_needed(plan.num_images) / 2**20)}.",
        code="probe_subsampled",
    )
    # This must be a plain `Split`, since a TFDS split would read all of its records.
    return Split(split.name, shards, sources.class_counts(plan.source, split))


def max_examples_within_memory(plan: Plan, bytes_needed: Callable[[int], int]) -> int:
    """Returns how many examples fit in `train.probe_mb`. Raises if they are too few for a probe."""
    num_classes = plan.config.model.num_classes
    budget_mb = plan.config.train.probe_mb

    bytes_per_example = bytes_needed(1) - bytes_needed(0)
    max_examples = (budget_mb * 2**20 - bytes_needed(0)) // bytes_per_example
    max_examples = min(max_examples, features.MAX_EXAMPLES)
    min_examples = min(plan.num_labelled, FOLDS * num_classes)
    if max_examples < min_examples:
        raise UserError(
            f"A probe of {num_classes:,} classes with this model needs at least "
            f"{math.ceil(bytes_needed(min_examples) / 2**20):,} MiB. Raise train.probe_mb, which "
            f"is {budget_mb:,}, or train without a probe by setting train.probe=None. Both keys "
            "go in --hparam_str.",
            code="probe_exceeds_memory",
        )
    return max_examples


def _sample_records(source: Source, stride: int) -> tuple[Shard, ...]:
    """Takes every `stride`-th training record, and extra records of any rare class."""
    split = source.train
    assert split is not None
    strided = split.interleaved_part(0, stride)
    class_counts = np.array(sources.class_counts(source, split))
    rarest_count = class_counts[class_counts > 0].min(initial=split.num_examples)
    if rarest_count >= _SAFE_EXPECTED_COUNT * stride:
        return strided  # This avoids reading all the labels of a large split.
    extra = _records_of_rare_classes(source, split, strided, num_classes=len(class_counts))
    # The extra records must come first: a record is numbered by the first shard that spans it.
    return (*extra, *strided)


def _records_of_rare_classes(
    source: Source, split: Split, sample: tuple[Shard, ...], num_classes: int
) -> list[Shard]:
    """Finds the records to add to `sample` so that each class has an image for each fold."""
    sampled_counts: collections.Counter[int] = collections.Counter()
    for shard in sample:
        labels, _ = sources.shard_labels(source, split, shard)
        sampled_counts.update(labels.tolist())
    sampled_records = {shard.path: shard.records for shard in sample}

    def needs_more(label: int) -> bool:
        return sampled_counts[label] < FOLDS

    extra = []
    for shard in split.shards:
        labels, record_indexes = sources.shard_labels(source, split, shard)
        rare_classes = [label for label in range(num_classes) if needs_more(label)]
        candidates = np.unique(record_indexes[np.isin(labels, rare_classes)])
        for record in candidates.tolist():
            if record in sampled_records.get(shard.path, ()):
                continue
            start, stop = np.searchsorted(record_indexes, [record, record + 1])
            record_labels = labels[start:stop].tolist()
            if any(needs_more(label) for label in record_labels):
                sampled_counts.update(record_labels)
                position = shard.records.index(record)
                extra.append(shard.part(position, position + 1))
    return extra


def indexes_in(split: Split, sample: Split) -> np.ndarray:
    """Returns the index in `split` of each example of `sample`, which was taken from it."""
    first_indexes = np.cumsum([0] + [len(shard.records) for shard in split.shards])
    indexes = []
    for part in sample.shards:
        for shard, first_index in zip(split.shards, first_indexes, strict=False):
            if shard.path == part.path and part.records and part.records[0] in shard.records:
                offsets = (np.array(part.records) - shard.records.start) // shard.records.step
                indexes.append(first_index + offsets)
                break
    return np.concatenate(indexes)
