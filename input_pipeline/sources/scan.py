"""Reads a TFRecord file through, for its count, its labels and its first damage."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from input_pipeline.source import RecordFormat
from tpu_utils import storage

_CACHE_VERSION = 2
_FRAME_BYTES = 16  # A record's length and two checksums.
_BATCH_BYTES = 2**21

# Is shown each batch's encoded or raw images, with the index of the first.
Visitor = Callable[[int, list[bytes]], None]


@dataclass(frozen=True)
class Scan:
    count: int  # Sound records, up to the first that is not.
    num_bytes: int  # What those take up, uncompressed.
    damage: str | None  # What is wrong with record number `count`.
    whole: bool  # False if the scan stopped at its budget.
    labels: np.ndarray  # As stored, in order.
    owners: np.ndarray  # The record that each of those is in.
    texts: list[tuple[bytes, int]]  # Class names that records give, each with its label.


def stored_records(path: str, compression: str) -> Iterator[bytes]:
    """Raises DataLossError at damage. Unlike a Dataset, this needs no set-up for each file."""
    import tensorflow as tf

    return tf.compat.v1.io.tf_record_iterator(path, tf.io.TFRecordOptions(compression))


def scan(
    path: str,
    format: RecordFormat,
    text_key: str | None = None,
    *,
    budget: float = math.inf,
    visit: Visitor | None = None,
) -> Scan:
    """Reads up to about `budget` bytes. Without a visitor, an earlier result serves."""
    stat = storage.gfile().stat(path)
    layout = (format.image_key, format.label_key, format.raw_shape, format.compression, text_key)
    key = repr((_CACHE_VERSION, path, stat.length, stat.mtime_nsec, layout))
    cache = storage.cache_folder("scans", hashlib.sha256(key.encode()).hexdigest() + ".npz")
    if visit is None and (known := _load(cache)):
        return known
    from tensorflow.python.eager.context import eager_mode

    with eager_mode():  # `input_fn` may open the data inside Estimator's graph.
        result = _Scanner(format, text_key, visit).read(path, stat.length, budget)
    if result.whole:
        _save(cache, result)
    return result


class _Scanner:
    def __init__(self, format: RecordFormat, text_key: str | None, visit: Visitor | None) -> None:
        import tensorflow as tf

        self.format, self.text_key, self.visit = format, text_key, visit
        self.features = {
            format.image_key: tf.io.FixedLenFeature([], tf.string, b""),
            format.label_key: tf.io.VarLenFeature(tf.int64),
        }
        if text_key:
            self.features[text_key] = tf.io.VarLenFeature(tf.string)
        self.count = self.num_bytes = 0
        self.labels, self.owners = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)]
        self.named: set[tuple[bytes, int]] = set()

    def read(self, path: str, size: int, budget: float) -> Scan:
        import tensorflow as tf

        batch: list[bytes] = []
        seen, damage, whole = 0, None, True
        try:
            for record in stored_records(path, self.format.compression):
                if not (whole := seen < budget):
                    break
                batch.append(record)
                seen += len(record) + _FRAME_BYTES
                if seen - self.num_bytes >= _BATCH_BYTES:
                    damage, batch = self._add(batch), []
                    if damage:
                        break
        except tf.errors.DataLossError as error:
            damage = "is cut short" if "truncated" in error.message else "fails its checksum"
        if whole and not self.format.compression and seen < size:
            damage = damage or "is cut short"  # TensorFlow takes half a header for the end.
        damage = self._add(batch) or damage
        labels, owners = np.concatenate(self.labels), np.concatenate(self.owners)
        return Scan(self.count, self.num_bytes, damage, whole, labels, owners, sorted(self.named))

    def _add(self, batch: list[bytes]) -> str | None:
        """Takes in the records up to the first unusable one, and says what is wrong with that."""
        import tensorflow as tf

        if not batch:
            return None
        try:
            parsed = tf.io.parse_example(tf.constant(batch), self.features)
        except tf.errors.InvalidArgumentError:
            return self._halves(batch, "is not an Example with one image and integer labels")
        images = parsed[self.format.image_key].numpy().tolist()
        if not all(images):
            return self._halves(batch, f"has no {self.format.image_key}")
        shape = self.format.raw_shape
        if shape and any(len(image) != math.prod(shape) for image in images):
            return self._halves(batch, f"does not hold {'x'.join(map(str, shape))} raw pixels")
        if self.visit:
            self.visit(self.count, images)
        sparse = parsed[self.format.label_key]
        labels, places = sparse.values.numpy(), sparse.indices.numpy()
        self.labels.append(labels)
        self.owners.append((self.count + places[:, 0]).astype(np.int32))
        if self.text_key and np.array_equal(parsed[self.text_key].indices.numpy(), places):
            texts = parsed[self.text_key].values.numpy()
            self.named.update(zip(texts, labels.tolist(), strict=True))
        self.count += len(batch)
        self.num_bytes += sum(map(len, batch)) + _FRAME_BYTES * len(batch)
        return None

    def _halves(self, batch: list[bytes], damage: str) -> str | None:
        middle = len(batch) // 2
        return self._add(batch[:middle]) or self._add(batch[middle:]) if middle else damage


def _load(cache: str) -> Scan | None:
    try:
        with np.load(cache) as saved:
            summary = json.loads(saved["summary"].item())
            summary["texts"] = [(bytes.fromhex(text), label) for text, label in summary["texts"]]
            return Scan(labels=saved["labels"], owners=saved["owners"], **summary)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None


def _save(cache: str, result: Scan) -> None:
    import tensorflow as tf

    summary = vars(result) | {"texts": [(text.hex(), label) for text, label in result.texts]}
    labels, owners = summary.pop("labels"), summary.pop("owners")
    content = io.BytesIO()
    np.savez_compressed(content, summary=json.dumps(summary), labels=labels, owners=owners)
    with contextlib.suppress(OSError, tf.errors.OpError):  # A read-only home only costs time.
        os.makedirs(os.path.dirname(cache), exist_ok=True)
        storage.write_bytes(cache, content.getvalue())
