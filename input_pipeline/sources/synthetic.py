"""Synthetic data for speed tests (`ds_name=null`).

The noise is written as real records, so that it goes through the same pipeline as real data.
"""

from __future__ import annotations

import io

import numpy as np
from PIL import Image

from hparams.config import DataConfig
from input_pipeline import manifest
from input_pipeline.sources.catalog import Catalog
from input_pipeline.sources.converted import ConvertedCatalog
from input_pipeline.sources.messages import log_once
from tpu_utils import buckets, storage

_COUNTS = {"train": 1024, "validation": 256}  # Images in each split.
_IMAGE_SIDE = 256
_DEFAULT_NUM_CLASSES = 1000


def catalog(data: DataConfig) -> Catalog:
    """Returns the catalog of the synthetic data, after writing it if it does not exist yet."""
    if data.class_names:
        num_classes = len(data.class_names)
    else:
        num_classes = data.num_classes or _DEFAULT_NUM_CLASSES
    name = f"synthetic-{num_classes}"
    # Under data_dir, the workers of a pod can read it too.
    folder = storage.join(data.data_dir, name) if data.data_dir else storage.cache_folder(name)
    folder_manifest = manifest.read(folder)
    if folder_manifest is None or not _has_all_shards(folder, folder_manifest):
        folder_manifest = _write_data_set(folder, num_classes)
    log_once(f"The data is synthetic noise, in {folder}. Its scores mean nothing.")
    # A recipe's file patterns and record keys describe the real data set, so they are dropped.
    classes_only = DataConfig(num_classes=data.num_classes, class_names=data.class_names)
    return ConvertedCatalog(folder, folder_manifest, classes_only)


def _has_all_shards(folder: str, folder_manifest: manifest.Manifest) -> bool:
    return {shard.name for shard in folder_manifest.shards} <= set(storage.names_in(folder))


def _write_data_set(folder: str, num_classes: int) -> manifest.Manifest:
    """Writes one shard for each split, and then the manifest."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    splits = {}
    for split, count in _COUNTS.items():
        labels = random.permutation(count) % num_classes
        name = f"{split}-00000-of-00001"
        path = storage.join(folder, name)
        with storage.atomic(path) as target, tf.io.TFRecordWriter(target) as writer:
            for label in labels:
                writer.write(_serialize_example(_noise_jpeg(random), label))
        shard = manifest.ShardEntry(name, count, storage.size(path), buckets.crc32c(path))
        class_counts = np.bincount(labels, minlength=num_classes).tolist()
        splits[split] = manifest.SplitEntry([shard], class_counts)
    class_names = [str(index) for index in range(num_classes)]
    folder_manifest = manifest.Manifest(class_names, splits, _IMAGE_SIDE)
    storage.write_json(storage.join(folder, manifest.FILE_NAME), folder_manifest.to_json())
    return folder_manifest


def _noise_jpeg(random: np.random.Generator) -> bytes:
    """Returns a JPEG of smooth noise. Pure noise would take much longer to decode than a photo."""
    coarse = random.integers(0, 256, (_IMAGE_SIDE // 8, _IMAGE_SIDE // 8, 3), np.uint8)
    image = Image.fromarray(coarse).resize((_IMAGE_SIDE, _IMAGE_SIDE), Image.Resampling.BILINEAR)
    file = io.BytesIO()
    image.save(file, "JPEG")
    return file.getvalue()


def _serialize_example(image: bytes, label: int) -> bytes:
    import tensorflow as tf

    example = tf.train.Example()
    example.features.feature[manifest.IMAGE_KEY].bytes_list.value.append(image)
    stored_label = int(label) + manifest.Manifest.label_offset
    example.features.feature[manifest.LABEL_KEY].int64_list.value.append(stored_label)
    return example.SerializeToString(deterministic=True)
