"""Content hashes of a split's images, by which the same image is recognised in other data."""

from __future__ import annotations

import hashlib
import itertools
from typing import NamedTuple

import numpy as np

from input_pipeline import manifest
from input_pipeline.source import RecordFormat, Source, Split
from input_pipeline.sources.messages import warn_once
from input_pipeline.sources.scan import scan
from tpu_utils import buckets, storage

DTYPE = np.dtype(f">u{manifest.DIGEST_BYTES}")  # A digest is the first bytes of a SHA-256.
_MOST_BYTES_TO_READ = 512 << 20


class Digests(NamedTuple):
    kind: str  # What was hashed: the original `file` or `array`, or the image in a `record`.
    values: np.ndarray  # One per example, in the order of the split's shards.


def of_split(source: Source, split: Split) -> Digests | None:
    """Returns the digests that `convert` stored. Otherwise hashes the records of a small split.

    Returns None if the split is too large to read, or has a damaged shard.
    """
    stored = _read_stored_digests(source.folder)
    if stored:
        kind, by_path = stored
    elif is_quick_to_read(split):
        # Conversions with other options, such as --max_side, store an image as other bytes. So
        # the kind includes the conversion's fingerprint, and only equal kinds are compared.
        folder_manifest = manifest.read(source.folder)
        kind = "record"
        if folder_manifest and folder_manifest.fingerprint:
            kind = f"record {folder_manifest.fingerprint}"
        paths = dict.fromkeys(shard.path for shard in split.shards)
        by_path = {path: _of_records(path, source.format) for path in paths}
    else:
        return None
    if any(len(by_path[shard.path]) < shard.records.stop for shard in split.shards):
        return None  # A shard is damaged. The pipeline reports that when it reads the shard.
    values = np.concatenate([by_path[shard.path][shard.records] for shard in split.shards])
    return Digests(kind, values)


def is_quick_to_read(split: Split) -> bool:
    """Whether the split is counted, and small enough to read just for hashing it."""
    paths = {shard.path for shard in split.shards}
    return split.counted and sum(storage.size(path) for path in paths) <= _MOST_BYTES_TO_READ


def checksums(folder: str) -> dict[str, str]:
    """Returns the shards' checksums by path. It is empty unless `convert` wrote the folder."""
    folder_manifest = manifest.read(folder)
    if folder_manifest is None:
        return {}
    return {storage.join(folder, shard.name): shard.crc32c for shard in folder_manifest.shards}


def splits_by_image(folder: str) -> dict[bytes, str]:
    """Maps each original image's digest to its split. It is empty unless `convert` stored them."""
    folder_manifest = manifest.read(folder)
    stored = _read_stored_digests(folder)
    if folder_manifest is None or stored is None:
        return {}
    _, by_path = stored
    splits = {}
    for name, split in folder_manifest.splits.items():
        for shard in split.shards:
            for digest in by_path[storage.join(folder, shard.name)]:
                splits[int(digest).to_bytes(DTYPE.itemsize, "big")] = name
    return splits


def fingerprint(source: Source, split: Split) -> list[tuple]:
    """Returns a value that is equal only for the same records with the same labels.

    Converted data goes by checksums, so it may have moved. Other data goes by path, size and date.
    """
    checksum_by_path = checksums(source.folder)
    entries = []
    for shard in split.shards:
        version: object = checksum_by_path.get(shard.path)
        if not version:
            version = (shard.path, storage.stat(shard.path))
        entries.append((version, shard.records, source.format.label_offset))
    return entries


def _read_stored_digests(folder: str) -> tuple[str, dict[str, np.ndarray]] | None:
    """Returns the kind of the digests that `convert` stored, and the digests by shard path."""
    folder_manifest = manifest.read(folder)
    if folder_manifest is None or folder_manifest.digests is None:
        return None
    entry = folder_manifest.digests
    shards = folder_manifest.shards
    path = storage.join(folder, entry.name)
    shard_ends = list(itertools.accumulate(shard.count for shard in shards))
    is_intact = (
        storage.exists(path)
        and storage.size(path) == shard_ends[-1] * DTYPE.itemsize
        and buckets.crc32c(path) == entry.crc32c
    )
    if not is_intact:
        warn_once(
            f"{path} is missing or damaged. Run the same `tputrain convert` again to restore it.",
            code="damaged_digests",
        )
        return None
    values = np.frombuffer(storage.read_bytes(path), DTYPE)
    shard_paths = [storage.join(folder, shard.name) for shard in shards]
    return entry.kind, dict(zip(shard_paths, np.split(values, shard_ends[:-1]), strict=True))


def _of_records(path: str, format: RecordFormat) -> np.ndarray:
    """Reads a file, and returns a digest of the image in each record."""
    digests = bytearray()

    def hash_images(first_index: int, images: list[bytes]) -> None:
        for image in images:
            digests.extend(hashlib.sha256(image).digest()[: DTYPE.itemsize])

    scan(path, format, visit=hash_images)
    return np.frombuffer(digests, DTYPE)
