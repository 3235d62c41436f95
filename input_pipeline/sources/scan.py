"""Reads through a TFRecord file, to count its records, collect their labels and find damage.

Results are cached in the user's cache folder until the file changes.
"""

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
from typing import Any

import numpy as np

from input_pipeline.source import RecordFormat
from tpu_utils import storage

_CACHE_VERSION = 2
_FRAMING_BYTES = 16  # TFRecord stores a length and two checksums with each record.
_BATCH_BYTES = 2**21

# A callback for each batch. It gets the first record's index, and the encoded or raw images.
Visitor = Callable[[int, list[bytes]], None]


@dataclass(frozen=True)
class Scan:
    count: int  # The number of valid records before the first damaged one.
    num_bytes: int  # The size of those records, uncompressed.
    damage: str | None  # What is wrong with the next record, such as "is cut short".
    is_complete: bool  # False if the scan stopped at `max_bytes`.
    labels: np.ndarray  # The stored labels, in order.
    record_indexes: np.ndarray  # For each label, the index of the record that has it.
    named_labels: list[tuple[bytes, int]]  # The distinct (class name, label) pairs in the records.


def stored_records(path: str, compression: str) -> Iterator[bytes]:
    """Iterates over a file's serialized records. Raises DataLossError at a damaged one."""
    import tensorflow as tf

    # Unlike TFRecordDataset, this has no set-up cost for each file.
    return tf.compat.v1.io.tf_record_iterator(path, tf.io.TFRecordOptions(compression))


def scan(
    path: str,
    format: RecordFormat,
    class_name_key: str | None = None,
    *,
    max_bytes: float = math.inf,
    visit: Visitor | None = None,
) -> Scan:
    """Reads up to about `max_bytes` of a file. Without `visit`, a cached result may be returned."""
    stat = storage.gfile().stat(path)
    options = (
        format.image_key,
        format.label_key,
        format.raw_shape,
        format.compression,
        class_name_key,
    )
    key = repr((_CACHE_VERSION, path, stat.length, stat.mtime_nsec, options))
    cache_path = storage.cache_folder("scans", hashlib.sha256(key.encode()).hexdigest() + ".npz")
    if visit is None:
        cached = _load_cached(cache_path)
        if cached:
            return cached

    from tensorflow.python.eager.context import eager_mode

    with eager_mode():  # `input_fn` may open the data inside Estimator's graph.
        result = _Scanner(format, class_name_key, visit).read(path, stat.length, max_bytes)
    if result.is_complete:
        _save_cached(cache_path, result)
    return result


class _Scanner:
    """Parses one file in batches, and accumulates the fields of its `Scan`."""

    def __init__(
        self, format: RecordFormat, class_name_key: str | None, visit: Visitor | None
    ) -> None:
        import tensorflow as tf

        self.format = format
        self.class_name_key = class_name_key
        self.visit = visit
        self.features = {
            format.image_key: tf.io.FixedLenFeature([], tf.string, b""),
            format.label_key: tf.io.VarLenFeature(tf.int64),
        }
        if class_name_key:
            self.features[class_name_key] = tf.io.VarLenFeature(tf.string)
        self.count = 0
        self.num_bytes = 0
        self.labels = [np.zeros(0, np.int64)]
        self.record_indexes = [np.zeros(0, np.int32)]
        self.named_labels: set[tuple[bytes, int]] = set()

    def read(self, path: str, file_size: int, max_bytes: float) -> Scan:
        import tensorflow as tf

        batch: list[bytes] = []
        bytes_read = 0
        damage = None
        is_complete = True
        try:
            for record in stored_records(path, self.format.compression):
                if bytes_read >= max_bytes:
                    is_complete = False
                    break
                batch.append(record)
                bytes_read += len(record) + _FRAMING_BYTES
                if bytes_read - self.num_bytes >= _BATCH_BYTES:
                    damage = self._add_batch(batch)
                    batch = []
                    if damage:
                        break
        except tf.errors.DataLossError as error:
            damage = "is cut short" if "truncated" in error.message else "fails its checksum"

        # TensorFlow treats a partial record header as the normal end of the file.
        has_unread_bytes = is_complete and not self.format.compression and bytes_read < file_size
        if has_unread_bytes and not damage:
            damage = "is cut short"
        # The last batch comes before any damage found above, so its own damage takes priority.
        damage_in_last_batch = self._add_batch(batch)
        return Scan(
            count=self.count,
            num_bytes=self.num_bytes,
            damage=damage_in_last_batch or damage,
            is_complete=is_complete,
            labels=np.concatenate(self.labels),
            record_indexes=np.concatenate(self.record_indexes),
            named_labels=sorted(self.named_labels),
        )

    def _add_batch(self, batch: list[bytes]) -> str | None:
        """Adds the records up to the first invalid one. Returns what is wrong with it, or None."""
        import tensorflow as tf

        if not batch:
            return None
        try:
            parsed = tf.io.parse_example(tf.constant(batch), self.features)
        except tf.errors.InvalidArgumentError:
            return self._bisect(batch, "is not an Example with one image and integer labels")
        images = parsed[self.format.image_key].numpy().tolist()
        if not all(images):
            return self._bisect(batch, f"has no {self.format.image_key}")
        shape = self.format.raw_shape
        if shape and any(len(image) != math.prod(shape) for image in images):
            return self._bisect(batch, f"does not hold {'x'.join(map(str, shape))} raw pixels")

        if self.visit:
            self.visit(self.count, images)
        self._add_labels(parsed)
        self.count += len(batch)
        self.num_bytes += sum(len(record) + _FRAMING_BYTES for record in batch)
        return None

    def _add_labels(self, parsed: dict[str, Any]) -> None:
        sparse_labels = parsed[self.format.label_key]
        labels = sparse_labels.values.numpy()
        positions = sparse_labels.indices.numpy()  # (record in the batch, label in the record)
        self.labels.append(labels)
        self.record_indexes.append((self.count + positions[:, 0]).astype(np.int32))
        if self.class_name_key:
            sparse_names = parsed[self.class_name_key]
            has_one_name_per_label = np.array_equal(sparse_names.indices.numpy(), positions)
            if has_one_name_per_label:
                names = sparse_names.values.numpy()
                self.named_labels.update(zip(names, labels.tolist(), strict=True))

    def _bisect(self, batch: list[bytes], damage: str) -> str | None:
        """Finds the first invalid record of a batch that has one, by adding each half in turn."""
        if len(batch) == 1:
            return damage
        middle = len(batch) // 2
        damage_in_first_half = self._add_batch(batch[:middle])
        if damage_in_first_half:
            return damage_in_first_half
        return self._add_batch(batch[middle:])


def _load_cached(cache_path: str) -> Scan | None:
    """Returns a cached scan, or None if the cache file is missing or damaged."""
    try:
        with np.load(cache_path) as saved:
            summary = json.loads(saved["summary"].item())
            return Scan(
                count=summary["count"],
                num_bytes=summary["num_bytes"],
                damage=summary["damage"],
                is_complete=summary["whole"],
                labels=saved["labels"],
                record_indexes=saved["owners"],
                named_labels=[(bytes.fromhex(name), label) for name, label in summary["texts"]],
            )
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None


def _save_cached(cache_path: str, result: Scan) -> None:
    import tensorflow as tf

    summary = {
        "count": result.count,
        "num_bytes": result.num_bytes,
        "damage": result.damage,
        "whole": result.is_complete,
        "texts": [(name.hex(), label) for name, label in result.named_labels],
    }
    content = io.BytesIO()
    np.savez_compressed(
        content, summary=json.dumps(summary), labels=result.labels, owners=result.record_indexes
    )
    # If the cache folder is read-only, the file is simply scanned again next time.
    with contextlib.suppress(OSError, tf.errors.OpError):
        os.makedirs(os.path.dirname(cache_path), exist_ok=True)
        storage.write_bytes(cache_path, content.getvalue())
