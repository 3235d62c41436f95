"""What a host keeps in memory: decoded training images, and the records of a small data set.

Which images are kept, and at what size, follows from the config and the data alone. An image is
the same whether it was found or has just been put there, so a resumed run is exact.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from hparams import Config
from input_pipeline import preprocessing, records
from input_pipeline.branching import bound, switch
from input_pipeline.source import Shard, Source, count

# Bytes that TensorFlow spends on holding a record's tensors, and a cached image's.
_RECORD_OVERHEAD, _IMAGE_OVERHEAD = 400, 1500
# However tight the budget, an image keeps this many times the pixels of a square on the data's
# median shorter side, and of the training size.
_LEAST_OF_MEDIAN, _LEAST_OF_VIEW = 2, 4

Raw = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # A record's path, its index there, and its bytes.


class Budget(NamedTuple):
    """How a host spends `data.cache_mb`."""

    holds_records: bool = False
    num_images: int = 0  # The host's first, in file order.
    most_pixels: int = 0  # Of each.
    num_bytes: int = 0  # At most, in all.


def record_bytes(shards: Sequence[Shard]) -> int:
    return sum(shard.num_bytes for shard in shards) + count(shards) * _RECORD_OVERHEAD


def budget(config: Config, source: Source, shards: Sequence[Shard]) -> Budget:
    data, size = config.data, count(shards)
    if not (data.cache and source.train and source.train.counted):
        return Budget()
    for_records = min(mb for mb in (data.cache_mb, data.cache_records_mb) if mb is not None) << 20
    # Gathering the records into one tensor briefly holds them twice, before any image is kept.
    held = record_bytes(shards) if 2 * record_bytes(shards) <= for_records else 0
    if not data.cache_images:
        return Budget(holds_records=bool(held), num_bytes=held)
    room = (data.cache_mb << 20) - held
    overhead = _IMAGE_OVERHEAD + 4 * source.format.max_labels
    least = max(_LEAST_OF_MEDIAN * source.image_side**2, _LEAST_OF_VIEW * config.train_size**2)
    pixels = min(preprocessing.usable_pixels(config), max(least, (room // size - overhead) // 3))
    if source.format.raw_shape and preprocessing.crops_at_random(config):
        pixels = min(pixels, math.prod(source.format.raw_shape[:2]))
    num_images = min(size, room // (3 * pixels + overhead))
    return Budget(bool(held), num_images, pixels, held + num_images * (3 * pixels + overhead))


class ImageCache:
    """Fills as the images go by. The table holds references, so a hit copies nothing."""

    def __init__(self, config: Config, source: Source, budget: Budget) -> None:
        self.budget, self._config, self._source = budget, config, source
        self._table = tf.raw_ops.AnonymousMutableHashTable(
            key_dtype=tf.int64, value_dtype=tf.variant
        )

    def spares(self, number: tf.Tensor) -> tf.Tensor:
        """Whether the host's records up to this one need not be read any more."""
        is_full = tf.raw_ops.LookupTableSizeV2(table_handle=self._table) >= self.budget.num_images
        return is_full & (number < self.budget.num_images)

    def view(self, number: tf.Tensor, raw: Raw, seed: tf.Tensor) -> records.Record:
        """The host's record of that number, with its image cropped and resized for training."""
        streamed = bound(_streamed, self._config, self._source)
        if not self.budget.num_images:
            return streamed(self._table, number, seed, *raw)
        cached = bound(_cached, self._config, self._source, self.budget.most_pixels)
        is_cached = number < self.budget.num_images
        return switch(is_cached, [streamed, cached], self._table, number, seed, *raw)


def _streamed(
    config: Config,
    source: Source,
    table: tf.Tensor,
    number: tf.Tensor,
    seed: tf.Tensor,
    path: tf.Tensor,
    index: tf.Tensor,
    serialized: tf.Tensor,
) -> records.Record:
    record = records.parse(path, index, serialized, source)
    return record._replace(image=preprocessing.training_view(record.image, config, seed))


def _cached(
    config: Config,
    source: Source,
    most_pixels: int,
    table: tf.Tensor,
    number: tf.Tensor,
    seed: tf.Tensor,
    *raw: tf.Tensor,
) -> records.Record:
    entry = tf.raw_ops.LookupTableFindV2(
        table_handle=table, keys=number, default_value=tf.raw_ops.OptionalNone()
    )
    branches = [bound(_fill, config, source, most_pixels), _found]
    entry = switch(
        tf.raw_ops.OptionalHasValue(optional=entry), branches, entry, table, number, *raw
    )
    pixels, shape, labels, weight = tf.raw_ops.OptionalGetValue(
        optional=entry,
        output_types=[tf.uint8, tf.int32, tf.int32, tf.float32],
        output_shapes=[[None, None, 3], [2], [source.format.max_labels], []],
    )
    view = preprocessing.view_of_shrunk(pixels, shape, config, seed)
    return records.Record(view, labels, weight)


def _found(entry: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    return entry


def _fill(
    config: Config,
    source: Source,
    most_pixels: int,
    _: tf.Tensor,
    table: tf.Tensor,
    number: tf.Tensor,
    path: tf.Tensor,
    index: tf.Tensor,
    serialized: tf.Tensor,
) -> tf.Tensor:
    image, *rest = records.parse(path, index, serialized, source)
    parts = [*preprocessing.shrunk(image, config, most_pixels), *rest]
    entry = tf.raw_ops.OptionalFromValue(components=parts)
    tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=number, values=entry)
    return entry
