"""`ds_name=null`: noise for speed tests, written as real records so that one pipeline follows."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image

from hparams.config import DataConfig
from input_pipeline import manifest
from input_pipeline.sources.catalog import Catalog, log_once
from input_pipeline.sources.converted import Converted
from tpu_utils import buckets, storage

_COUNTS = {"train": 1024, "validation": 256}
_SIDE = 256
_CLASSES = 1000


def catalog(data: DataConfig) -> Catalog:
    classes = len(data.class_names) if data.class_names else data.num_classes or _CLASSES
    name = f"synthetic-{classes}"
    # Under data_dir, the workers of a pod can read it too.
    folder = storage.join(data.data_dir, name) if data.data_dir else storage.cache_folder(name)
    written = manifest.read(folder)
    if written is None or not _is_whole(folder, written):
        written = _write(folder, classes)
    log_once(f"The data is synthetic noise, in {folder}. Its scores mean nothing.")
    # A recipe's file patterns and record keys describe the real data set.
    plain = DataConfig(num_classes=data.num_classes, class_names=data.class_names)
    return Converted(folder, written, plain)


def _is_whole(folder: str, written: manifest.Manifest) -> bool:
    shards = [shard for split in written.splits.values() for shard in split.shards]
    return {shard.name for shard in shards} <= set(storage.names_in(folder))


def _write(folder: str, classes: int) -> manifest.Manifest:
    import tensorflow as tf

    random = np.random.default_rng(0)
    splits = {}
    for split, count in _COUNTS.items():
        labels = random.permutation(count) % classes
        name = f"{split}-00000-of-00001"
        path = storage.join(folder, name)
        with storage.atomic(path) as target, tf.io.TFRecordWriter(target) as writer:
            for label in labels:
                writer.write(_example(_noise(random), label))
        shard = manifest.ShardEntry(name, count, storage.size(path), buckets.crc32c(path))
        splits[split] = manifest.SplitEntry([shard], np.bincount(labels, None, classes).tolist())
    written = manifest.Manifest([str(index) for index in range(classes)], splits, _SIDE)
    storage.write_json(storage.join(folder, manifest.FILE_NAME), written.to_json())
    return written


def _noise(random: np.random.Generator) -> bytes:
    """Smoothed, because pure noise takes much longer to decode than a photo does."""
    coarse = random.integers(0, 256, (_SIDE // 8, _SIDE // 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).save(file, "JPEG")
    return file.getvalue()


def _example(image: bytes, label: int) -> bytes:
    import tensorflow as tf

    example = tf.train.Example()
    example.features.feature[manifest.IMAGE_KEY].bytes_list.value.append(image)
    stored = int(label) + manifest.Manifest.label_offset
    example.features.feature[manifest.LABEL_KEY].int64_list.value.append(stored)
    return example.SerializeToString(deterministic=True)
