"""The order in which a host reads its records. It depends only on the seed, epoch and host.

Each element of these datasets is (record id, `RawRecord`). A record's id is its position among the
host's records, in file order. Nothing here parses or decodes. A record whose image is already in
the image cache may come as b"", without being read.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from hparams import Config
from input_pipeline import records
from input_pipeline.branching import switch
from input_pipeline.cache import ImageCache, record_bytes
from input_pipeline.records import RawRecord
from input_pipeline.source import RecordFormat, Shard, count

Dataset: TypeAlias = tf.data.Dataset
Table = Mapping[str, tf.Tensor]  # Columns, with one row per shard.

OPEN_FILES = 16  # How many files are interleaved.
_ENDLESS = 2**62  # The end of a range that must never run out.
_CHUNK_SIZE = 4096


def in_file_order(shards: Sequence[Shard], format: RecordFormat) -> Dataset:
    """Yields each record once, interleaving the files, without shuffling."""
    return _interleave(_shard_table(shards), format)


def shuffled_from(
    position: int,
    shards: Sequence[Shard],
    format: RecordFormat,
    config: Config,
    host_seed: int,
    counted: bool,
    cache: ImageCache,
) -> Dataset:
    """Yields the records for ever, shuffled anew in each epoch.

    It leaves out the first `position` records of that stream, so that a run resumes exactly.
    """
    first_epoch, offset = divmod(position, count(shards))

    def seed_and_skip_count(epoch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        seed = tf.stack([tf.constant(host_seed, tf.int64), epoch])
        is_first_epoch = tf.cast(tf.equal(epoch, first_epoch), tf.int64)
        return seed, is_first_epoch * offset

    epochs = Dataset.range(first_epoch, _ENDLESS).map(seed_and_skip_count)
    if cache.budget.holds_records:
        return _shuffle_in_memory(epochs, shards, format, cache)
    return _shuffle_with_buffer(
        epochs, shards, format, config, cache, counted=counted, starts_mid_epoch=offset > 0
    )


def _shuffle_in_memory(
    epochs: Dataset, shards: Sequence[Shard], format: RecordFormat, cache: ImageCache
) -> Dataset:
    """Reads all records into one batch, once, and yields a permutation of them in each epoch."""
    num_records = count(shards)

    def one_epoch(epoch: tuple[tf.Tensor, ...], batch: tuple[tf.Tensor, RawRecord]) -> Dataset:
        seed, skip_count = epoch
        record_ids, (paths, indexes, serialized) = batch

        def element(row: tf.Tensor) -> tuple[tf.Tensor, RawRecord]:
            record_id = tf.gather(record_ids, row)
            # Gathering copies the record's bytes, which are not needed if its image is cached.
            record = switch(cache.holds_all_up_to(record_id), [_gather, _empty], serialized, row)
            return record_id, (tf.gather(paths, row), tf.gather(indexes, row), record)

        rows = _permutation(num_records, seed)[skip_count:]
        return Dataset.from_tensor_slices(rows).map(element)

    all_records = in_file_order(shards, format).batch(num_records).cache().repeat()
    return Dataset.zip(epochs, all_records).flat_map(one_epoch)


def _shuffle_with_buffer(
    epochs: Dataset,
    shards: Sequence[Shard],
    format: RecordFormat,
    config: Config,
    cache: ImageCache,
    *,
    counted: bool,
    starts_mid_epoch: bool,
) -> Dataset:
    """In each epoch, shuffles the files, and streams their records through a shuffle buffer."""
    num_records = count(shards)
    records_that_fit = (config.data.shuffle_mb << 20) * num_records // record_bytes(shards)
    buffer_size = min(num_records, max(1, records_that_fit))

    def one_epoch(seed: tf.Tensor, skip_count: tf.Tensor) -> Dataset:
        table = _gather_rows(_shard_table(shards), _permutation(len(shards), seed))
        buffer_seed = tf.random.stateless_uniform([], seed, 1, 2**62, tf.int64)

        def shuffle_and_skip(dataset: Dataset) -> Dataset:
            shuffled = dataset.shuffle(buffer_size, buffer_seed, reshuffle_each_iteration=False)
            return shuffled.skip(skip_count)

        if not counted:
            # Resuming at a position needs epochs of a known length, whatever the files hold.
            unshuffled = _interleave(table, format, counted=False).repeat().take(num_records)
            return shuffle_and_skip(unshuffled)
        if not starts_mid_epoch:
            return shuffle_and_skip(_interleave(table, format, cache=cache))

        # Avoid reading the records that are skipped. The same shuffle, applied to the positions
        # 0, 1, 2..., shows the earliest position that is still needed. In later epochs that is 0.
        num_positions = tf.where(skip_count > 0, tf.constant(num_records, tf.int64), 1)
        needed = shuffle_and_skip(Dataset.range(num_positions))
        # In two stages, since `batch` keeps each number as its own tensor until the batch is full.
        earliest = needed.batch(_CHUNK_SIZE).map(tf.reduce_min)
        earliest = earliest.batch(num_records).map(tf.reduce_min)
        return earliest.flat_map(
            lambda position: shuffle_and_skip(_interleave_from(position, table, format, cache))
        )

    return epochs.flat_map(one_epoch)


def _shard_table(shards: Sequence[Shard]) -> Table:
    """Returns `records.shard_table`, with each shard's number of records and first record id."""
    sizes = [len(shard.records) for shard in shards]
    first_ids = list(itertools.accumulate(sizes, initial=0))[:-1]
    table = records.shard_table(shards)
    table["size"] = tf.constant(sizes, tf.int64)
    table["first_id"] = tf.constant(first_ids, tf.int64)
    return table


def _gather_rows(table: Table, rows: tf.Tensor) -> Table:
    return {name: tf.gather(column, rows) for name, column in table.items()}


def _interleave(
    table: Table, format: RecordFormat, counted: bool = True, cache: ImageCache | None = None
) -> Dataset:
    """Reads the shards, several at a time. It does not open one whose images are all cached."""

    def read_shard(row: dict[str, tf.Tensor]) -> Dataset:
        is_cached = False
        if cache:
            is_cached = cache.holds_all_up_to(row["first_id"] + row["size"] - 1)
        raw_records = records.read_shard(row, format, counted, skip_reading=is_cached)
        return Dataset.zip(Dataset.range(row["first_id"], _ENDLESS), raw_records)

    return Dataset.from_tensor_slices(table).interleave(
        read_shard, cycle_length=OPEN_FILES, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True
    )


def _interleave_from(
    position: tf.Tensor, table: Table, format: RecordFormat, cache: ImageCache
) -> Dataset:
    """Like `_interleave`, but most records before `position` are placeholders and are not read.

    To find where to start in each shard, this simulates `Dataset.interleave`. That has one slot
    per open file, and takes one record from each slot in every round. When a shard ends, its slot
    spends one round on finding that out, and then gets the next shard.
    """
    sizes = table["size"]
    num_slots = min(OPEN_FILES, sizes.shape[0])
    zero = tf.zeros([], tf.int64)

    def assign_slot(state: tuple[tf.Tensor, ...], size: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns the round in which each slot is free, this shard's slot, and its first round."""
        free_in_round = state[0]
        slot = tf.argmin(free_in_round)
        first_round = free_in_round[slot]
        return tf.tensor_scatter_nd_add(free_in_round, [[slot]], [size + 1]), slot, first_round

    initial_state = (tf.zeros([num_slots], tf.int64), zero, zero)
    _, slots, first_rounds = tf.scan(assign_slot, sizes, initial_state)

    # Move the start of each shard past the records that the skipped rounds took from it.
    skipped_rounds = position // num_slots
    num_skipped = tf.clip_by_value(skipped_rounds - first_rounds, 0, sizes)
    advanced = dict(table)
    advanced["start"] = table["start"] + num_skipped * table["step"]
    advanced["first_id"] = table["first_id"] + num_skipped
    advanced["size"] = sizes - num_skipped

    # First the shards that are open by then, in the order of their slots, and then the others.
    was_opened = first_rounds <= skipped_rounds
    rows = tf.argsort(tf.where(was_opened, slots, num_slots), stable=True)
    is_unfinished = first_rounds + sizes >= skipped_rounds
    rows = tf.boolean_mask(rows, tf.gather(is_unfinished, rows))
    remaining = _interleave(_gather_rows(advanced, rows), format, cache=cache)

    placeholder: Any = (zero, (b"", zero, b""))
    placeholders = Dataset.from_tensors(placeholder).repeat(tf.reduce_sum(num_skipped))
    return placeholders.concatenate(remaining)


def _permutation(size: int, seed: tf.Tensor) -> tf.Tensor:
    return tf.argsort(tf.random.stateless_uniform([size], seed, dtype=tf.float64), stable=True)


def _gather(column: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    return tf.gather(column, row)


def _empty(column: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    return tf.constant(b"")
