"""The order in which a host sees its records: a function of the seed, the epoch and the host.

An element is (the record's number among the host's, (path, index in the file, serialized record)).
Nothing here parses or decodes. A record that the image cache spares comes as b"".
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from hparams import Config
from input_pipeline import records
from input_pipeline.branching import switch
from input_pipeline.cache import ImageCache, Raw, record_bytes
from input_pipeline.source import RecordFormat, Shard, count

Dataset: TypeAlias = tf.data.Dataset
Table = Mapping[str, tf.Tensor]

OPEN_FILES = 16
_CHUNK = 4096  # Until a batch is whole, each of its numbers is a tensor of its own.


def in_file_order(shards: Sequence[Shard], format: RecordFormat) -> Dataset:
    """Each record once."""
    return _read(_table(shards), format)


def shuffled_from(
    position: int,
    shards: Sequence[Shard],
    format: RecordFormat,
    config: Config,
    stream: int,
    counted: bool,
    cache: ImageCache,
) -> Dataset:
    """The records epoch after epoch, from the `position`-th on. `stream` seeds the shuffles."""
    size = count(shards)
    first_epoch, offset = divmod(position, size)

    def seed_and_offset(epoch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_first = tf.cast(tf.equal(epoch, first_epoch), tf.int64)
        return tf.stack([tf.constant(stream, tf.int64), epoch]), is_first * offset

    def permuted(epoch: tuple[tf.Tensor, ...], held: tuple[tf.Tensor, Raw]) -> Dataset:
        (seed, skipped), (numbers, (paths, places, serialized)) = epoch, held

        def element(row: tf.Tensor) -> tuple[tf.Tensor, Raw]:
            number, path, place = (tf.gather(column, row) for column in (numbers, paths, places))
            record = switch(cache.spares(number), [_gather, _blank], serialized, row)
            return number, (path, place, record)

        return Dataset.from_tensor_slices(_permutation(size, seed)[skipped:]).map(element)

    def streamed(seed: tf.Tensor, skipped: tf.Tensor) -> Dataset:
        files = _permutation(len(shards), seed)
        table = {name: tf.gather(column, files) for name, column in _table(shards).items()}
        buffer_size = max(1, (config.data.shuffle_mb << 20) * size // record_bytes(shards))
        buffer_seed = tf.random.stateless_uniform([], seed, 1, 2**62, tf.int64)

        def rest(epoch: Dataset) -> Dataset:
            shuffled = epoch.shuffle(min(size, buffer_size), buffer_seed, False)
            return shuffled.skip(skipped)

        if not counted:  # An epoch's length must be known, for a position to mean anything.
            return rest(_read(table, format, counted=False).repeat().take(size))
        if not offset:
            return rest(_read(table, format, cache=cache))
        # The same shuffle of bare numbers tells which is the first record still to come.
        numbers = rest(Dataset.range(tf.where(skipped > 0, tf.constant(size, tf.int64), 1)))
        wanted = numbers.batch(_CHUNK).map(tf.reduce_min).batch(size).map(tf.reduce_min)
        return wanted.flat_map(lambda first: rest(_read_from(first, table, format, cache)))

    epochs = Dataset.range(first_epoch, 2**62).map(seed_and_offset)
    if cache.budget.holds_records:
        everything = in_file_order(shards, format).batch(size).cache().repeat()
        return Dataset.zip(epochs, everything).flat_map(permuted)
    return epochs.flat_map(streamed)


def _table(shards: Sequence[Shard]) -> Table:
    sizes = [len(shard.records) for shard in shards]
    firsts = list(itertools.accumulate(sizes, initial=0))[:-1]
    numbering = {"size": tf.constant(sizes, tf.int64), "first": tf.constant(firsts, tf.int64)}
    return records.shard_table(shards) | numbering


def _read(
    table: Table, format: RecordFormat, counted: bool = True, cache: ImageCache | None = None
) -> Dataset:
    def shard(row: dict[str, tf.Tensor]) -> Dataset:
        is_spared = cache.spares(row["first"] + row["size"] - 1) if cache else False
        raw = records.read_shard(row, format, counted, blank=is_spared)
        return Dataset.zip(Dataset.range(row["first"], 2**62), raw)

    return Dataset.from_tensor_slices(table).interleave(
        shard, cycle_length=OPEN_FILES, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True
    )


def _read_from(first: tf.Tensor, table: Table, format: RecordFormat, cache: ImageCache) -> Dataset:
    """`_read`, with blanks for most records before the `first`, whose shards are never opened.

    `interleave` has a slot for each open file, and takes a record from each in a round. A slot
    spends one round on finding that its shard has ended, and then gets the next.
    """
    sizes = table["size"]
    width = min(OPEN_FILES, sizes.shape[0])

    def assign(state: tuple[tf.Tensor, ...], size: tf.Tensor) -> tuple[tf.Tensor, ...]:
        free_at = state[0]
        slot = tf.argmin(free_at)
        return tf.tensor_scatter_nd_add(free_at, [[slot]], [size + 1]), slot, free_at[slot]

    zero, rounds = tf.zeros([], tf.int64), first // width
    _, slots, opened_at = tf.scan(assign, sizes, (tf.zeros([width], tf.int64), zero, zero))
    taken = tf.clip_by_value(rounds - opened_at, 0, sizes)
    advance = {"start": taken * table["step"], "first": taken, "size": -taken}
    # The shards that are open by then, slot by slot, and then those to come.
    rows = tf.argsort(tf.where(opened_at <= rounds, slots, width), stable=True)
    rows = tf.boolean_mask(rows, tf.gather(opened_at + sizes >= rounds, rows))
    table = {**table, **{name: table[name] + change for name, change in advance.items()}}
    remaining = _read({k: tf.gather(v, rows) for k, v in table.items()}, format, cache=cache)
    blank: Any = zero, (b"", zero, b"")
    return Dataset.from_tensors(blank).repeat(tf.reduce_sum(taken)).concatenate(remaining)


def _permutation(size: int, seed: tf.Tensor) -> tf.Tensor:
    return tf.argsort(tf.random.stateless_uniform([size], seed, dtype=tf.float64), stable=True)


def _gather(column: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    return tf.gather(column, row)


def _blank(column: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    return tf.constant(b"")
