"""A split's id: equal for two splits only if a model would learn the same from them."""

from __future__ import annotations

import hashlib
import itertools
import posixpath
from collections.abc import Iterable, Iterator

from input_pipeline import manifest
from input_pipeline.source import RecordFormat, Shard, Source, Split
from input_pipeline.sources import digests
from input_pipeline.sources.scan import stored_records
from tpu_utils import storage

_ID_LENGTH = 16
_BATCH_SIZE = 256


def data_set_id(source: Source, split: Split) -> str:
    """Of the images with their labels, weights and groups, whatever their names and order.

    A split that is too large to read here goes by its files. Then the same images in other shards
    get another id, so a result may be computed again, and is never reused wrongly.
    """
    import tensorflow as tf

    if digests.is_quick_to_read(split):
        try:
            examples = [each for shard in split.shards for each in _examples(shard, source.format)]
            return short_hash(sorted(examples))
        except (tf.errors.DataLossError, tf.errors.InvalidArgumentError):
            pass  # Training names the damaged record, or skips it if it was told to.
    return short_hash(_files(source, split))


def short_hash(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:_ID_LENGTH]


def _examples(shard: Shard, format: RecordFormat) -> Iterator[bytes]:
    """A digest of each record."""
    import tensorflow as tf

    features = {
        format.image_key: tf.io.FixedLenFeature([], tf.string, b""),
        format.label_key: tf.io.RaggedFeature(tf.int64),
        manifest.GROUP_KEY: tf.io.FixedLenFeature([], tf.string, b""),
    }
    if format.weight_key:
        features[format.weight_key] = tf.io.FixedLenFeature([], tf.float32, 1.0)
    wanted = shard.records
    stored = stored_records(shard.path, format.compression)
    records = itertools.islice(stored, wanted.start, wanted.stop, wanted.step)
    while batch := list(itertools.islice(records, _BATCH_SIZE)):
        parsed = tf.io.parse_example(batch, features)
        images = parsed[format.image_key].numpy().tolist()
        labels = parsed[format.label_key].to_list()
        groups = parsed[manifest.GROUP_KEY].numpy().tolist()
        weights = [1.0] * len(batch)
        if format.weight_key:
            weights = parsed[format.weight_key].numpy().tolist()
        for image, stored_labels, group, weight in zip(
            images, labels, groups, weights, strict=True
        ):
            classes = sorted(label - format.label_offset for label in stored_labels)
            yield hashlib.sha256(repr((classes, group, weight)).encode() + image).digest()


def _files(source: Source, split: Split) -> Iterator[bytes]:
    checksums = digests.checksums(source.folder)
    for shard in split.shards:
        version = checksums.get(shard.path)
        if version is None:
            version = repr((posixpath.basename(shard.path), storage.stat(shard.path)))
        yield repr((version, shard.records, source.format.label_offset)).encode()
