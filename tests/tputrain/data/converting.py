"""Inputs for `convert`, and its output as TensorFlow reads it."""

import hashlib
import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from PIL import Image


def picture(key, size=(12, 10), file_format="JPEG"):
    """An image file whose pixels follow from `key`."""
    rng = np.random.default_rng(list(hashlib.sha256(repr(key).encode()).digest()))
    stream = io.BytesIO()
    Image.fromarray(rng.integers(0, 256, (*size[::-1], 3), np.uint8)).save(stream, file_format)
    return stream.getvalue()


def make(folder, *names, size=(12, 10)):
    for name in names:
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(name, size))
    return str(folder)


def class_folders(folder, size=(12, 10), **counts):
    names = [f"{name}/{i}.jpg" for name, count in counts.items() for i in range(count)]
    return make(folder, *names, size=size)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def image_table(data_dir):
    """Each row of images.parquet by its file's name."""
    return {row["file"]: row for row in pq.read_table(f"{data_dir}/images.parquet").to_pylist()}


def labels_of(stored):
    """Takes what `records` returns. Several classes are joined by bars."""
    return {name: "|".join(sorted(record.classes)) for name, record in stored.items()}


def splits_of(stored):
    return {name: record.split for name, record in stored.items()}


def crossing(stored, group_of):
    """The groups that have images in several splits. `group_of` takes a file's name."""
    pairs = {(group_of(name), record.split) for name, record in stored.items()}
    groups = [group for group, _ in pairs]
    return {group for group in groups if groups.count(group) > 1}


class Record(NamedTuple):
    split: str
    classes: list[str]
    weight: float
    image: bytes

    @property
    def pixels(self):
        return np.asarray(Image.open(io.BytesIO(self.image)))


def records(data_dir):
    """Each record by its file's name. Checks every count that the manifest gives."""
    import tensorflow as tf

    manifest = json.loads(Path(data_dir, "manifest.json").read_text())
    names, found = manifest["class_names"], {}
    for split, entry in manifest["splits"].items():
        counts = [0] * len(names)
        for shard in entry["shards"]:
            stored = list(tf.compat.v1.io.tf_record_iterator(f"{data_dir}/{shard['name']}"))
            assert len(stored) == shard["count"] > 0
            for record in stored:
                features = tf.train.Example.FromString(record).features.feature
                [name] = features["image/filename"].bytes_list.value
                [image] = features["image/encoded"].bytes_list.value
                [weight] = features["image/class/weight"].float_list.value
                ids = [label - 1 for label in features["image/class/label"].int64_list.value]
                assert name.decode() not in found and min(ids, default=0) >= 0
                found[name.decode()] = Record(split, [names[i] for i in ids], weight, image)
                for class_id in ids:
                    counts[class_id] += 1
        assert counts == entry["class_counts"]
    return found
