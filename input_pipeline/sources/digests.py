"""Which images a split holds, by content, where that can be known cheaply."""

from __future__ import annotations

import hashlib
import itertools
from typing import NamedTuple

import numpy as np

from input_pipeline import manifest
from input_pipeline.source import RecordFormat, Source, Split
from input_pipeline.sources.catalog import warn_once
from input_pipeline.sources.scan import scan
from tpu_utils import buckets, storage

DTYPE = np.dtype(f">u{manifest.DIGEST_BYTES}")  # The first bytes of a SHA-256.
_MOST_BYTES_TO_READ = 512 << 20


class Digests(NamedTuple):
    kind: str  # What was hashed: a source `file`, a source `array`, or the image in a `record`.
    values: np.ndarray  # One to an example, in the order of the split's shards.


def of_split(source: Source, split: Split) -> Digests | None:
    paths = dict.fromkeys(shard.path for shard in split.shards)
    if stored := _stored(source.folder):
        kind, by_path = stored
    elif is_quick_to_read(split):
        # Another conversion may have stored the same source otherwise, as --max_side does.
        written = manifest.read(source.folder)
        kind = f"record {written.fingerprint if written else ''}".strip()
        by_path = {path: _of_records(path, source.format) for path in paths}
    else:
        return None
    if any(len(by_path[shard.path]) < shard.records.stop for shard in split.shards):
        return None  # A damaged shard, which reading it will name.
    return Digests(kind, np.concatenate([by_path[s.path][s.records] for s in split.shards]))


def is_quick_to_read(split: Split) -> bool:
    paths = {shard.path for shard in split.shards}
    return split.counted and sum(map(storage.size, paths)) <= _MOST_BYTES_TO_READ


def checksums(folder: str) -> dict[str, str]:
    """The shards' checksums by path, if `convert` wrote this folder."""
    return {path: shard.crc32c for path, shard in _shards(folder)[1].items()}


def splits_by_image(folder: str) -> dict[bytes, str]:
    """The split that each source went to, if `convert` wrote this folder and recorded them."""
    written, stored = manifest.read(folder), _stored(folder)
    return {
        int(value).to_bytes(DTYPE.itemsize, "big"): name
        for name, split in (written.splits.items() if written else ())
        for shard in split.shards
        for value in (stored[1][storage.join(folder, shard.name)] if stored else ())
    }


def fingerprint(source: Source, split: Split) -> list[tuple]:
    """Equal only for the same records with the same labels. Converted data may have moved."""
    stated = checksums(source.folder)

    def version(path: str) -> object:
        return stated.get(path) or (path, storage.stat(path))

    return [(version(s.path), s.records, source.format.label_offset) for s in split.shards]


def _shards(folder: str) -> tuple[manifest.Manifest | None, dict[str, manifest.ShardEntry]]:
    written = manifest.read(folder)
    splits = written.splits.values() if written else ()
    return written, {storage.join(folder, s.name): s for split in splits for s in split.shards}


def _stored(folder: str) -> tuple[str, dict[str, np.ndarray]] | None:
    """What `convert` recorded of its sources, by shard."""
    written, shards = _shards(folder)
    if not (written and written.digests):
        return None
    path = storage.join(folder, written.digests.name)
    *ends, total = itertools.accumulate(shard.count for shard in shards.values())
    if not (
        storage.exists(path)
        and storage.size(path) == total * DTYPE.itemsize
        and buckets.crc32c(path) == written.digests.crc32c
    ):
        warn_once(
            f"{path} is missing or damaged. The same `convert` mends it.", code="damaged_digests"
        )
        return None
    values = np.frombuffer(storage.read_bytes(path), DTYPE)
    return written.digests.kind, dict(zip(shards, np.split(values, ends), strict=True))


def _of_records(path: str, format: RecordFormat) -> np.ndarray:
    found = bytearray()

    def visit(first: int, images: list[bytes]) -> None:
        for image in images:
            found.extend(hashlib.sha256(image).digest()[: DTYPE.itemsize])

    scan(path, format, visit=visit)
    return np.frombuffer(found, DTYPE)
