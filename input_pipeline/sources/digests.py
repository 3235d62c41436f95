"""Content hashes of a split's images, by which the same image is recognised in other data."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from input_pipeline import manifest
from input_pipeline.manifest import DigestsEntry, Manifest
from input_pipeline.source import RecordFormat, Source, Split
from input_pipeline.sources.messages import warn_once
from input_pipeline.sources.scan import scan
from tpu_utils import buckets, storage

DTYPE = np.dtype(f">u{manifest.DIGEST_BYTES}")  # A digest is the first bytes of a SHA-256.
_MOST_BYTES_TO_READ = 512 << 20
_MIXED_KIND = "mixed"


class Digests(NamedTuple):
    """Each array has a digest for each example, in the order of the split's shards."""

    kind: str  # What `values` are of: the original `file` or `array`, or the image in a `record`.
    values: np.ndarray
    # Of the original pixels, which survive new tags and lossless saving. They have no kinds.
    # None for a folder without a table of images.
    pixels: np.ndarray | None = None


def of_split(source: Source, split: Split) -> Digests | None:
    """Returns the digests that `convert` stored. Otherwise hashes the records of a small split.

    Returns None if the split is empty, is too large to read, or has a damaged shard.
    """
    if not split.shards:
        return None
    stored = _stored_digests(source)
    if stored:
        rows = rows_in_manifest(source, split)
        pixels = None if stored.pixels is None else stored.pixels[rows]
        return Digests(stored.kind, stored.values[rows], pixels)
    if not is_quick_to_read(split):
        return None

    # Conversions with other options, such as --max_side, store an image as other bytes. So the
    # kind includes the conversion's fingerprint, and only equal kinds are compared.
    kind = "record"
    if source.manifest and source.manifest.fingerprint:
        kind = f"record {source.manifest.fingerprint}"
    paths = dict.fromkeys(shard.path for shard in split.shards)
    by_path = {path: _of_records(path, source.format) for path in paths}
    if any(len(by_path[shard.path]) < shard.records.stop for shard in split.shards):
        return None  # A shard is damaged. The pipeline reports that when it reads the shard.
    values = np.concatenate([by_path[shard.path][shard.records] for shard in split.shards])
    return Digests(kind, values)


def joined(first: Digests | None, second: Digests) -> Digests:
    """Returns the digests of two sets of images. `first` is None if its digests are not known.

    If their kinds differ, the result has a kind that no data has. Its digests still match, but an
    image that does not match may be among them all the same.
    """
    if first is None:
        return Digests(_MIXED_KIND, second.values)
    kind = first.kind if first.kind == second.kind else _MIXED_KIND
    pixels = None
    if first.pixels is not None and second.pixels is not None:
        pixels = np.concatenate([first.pixels, second.pixels])
    return Digests(kind, np.concatenate([first.values, second.values]), pixels)


def is_quick_to_read(split: Split) -> bool:
    """Whether the split is counted, and small enough to read just for hashing it."""
    paths = {shard.path for shard in split.shards}
    return split.counted and sum(storage.size(path) for path in paths) <= _MOST_BYTES_TO_READ


def checksums(source: Source) -> dict[str, str]:
    """Returns the shards' checksums by path. It is empty unless `convert` wrote the folder."""
    if source.manifest is None:
        return {}
    shards = source.manifest.shards
    return {storage.join(source.folder, shard.name): shard.crc32c for shard in shards}


def fingerprint(source: Source, split: Split) -> list[tuple]:
    """Returns a value that is equal only for the same records with the same labels.

    Converted data goes by checksums, so it may have moved. Other data goes by path, size and date.
    """
    checksum_by_path = checksums(source)
    entries = []
    for shard in split.shards:
        version: object = checksum_by_path.get(shard.path)
        if not version:
            version = (shard.path, storage.stat(shard.path))
        entries.append((version, shard.records, source.format.label_offset))
    return entries


def _stored_digests(source: Source) -> Digests | None:
    """Returns the digests of all the folder's records, in the manifest's order."""
    if source.manifest is None or source.manifest.digests is None:
        return None
    entry = source.manifest.digests
    # The first images of such a folder have no file digests. Their pixel digests are those of
    # their records, which may have been shrunk, so a match with other data could be missed.
    if entry.kind == "unknown":
        return None
    read = _read_table if entry.is_table else _read_bin_file
    stored = read(source.folder, source.manifest, entry)
    if stored is None:
        warn_once(
            f"{storage.join(source.folder, entry.name)} is missing or damaged, so it may not be "
            "known which images a run was trained on. Restore it, or run the same `tputrain "
            "convert` again.",
            code="damaged_digests",
        )
    return stored


def _read_table(folder: str, written: Manifest, entry: DigestsEntry) -> Digests | None:
    from input_pipeline import image_table  # It imports pyarrow, which other data does not need.

    table = image_table.read(folder, written, ["file_digest", "pixel_digest"])
    if table is None:
        return None
    files = image_table.from_hex(table["file_digest"]).astype(DTYPE)
    pixels = image_table.from_hex(table["pixel_digest"]).astype(DTYPE)
    return Digests(entry.kind, files, pixels)


def _read_bin_file(folder: str, written: Manifest, entry: DigestsEntry) -> Digests | None:
    """Reads the file digests of a folder from before format version 4."""
    path = storage.join(folder, entry.name)
    num_records = sum(shard.count for shard in written.shards)
    is_intact = (
        storage.exists(path)
        and storage.size(path) == num_records * DTYPE.itemsize
        and buckets.crc32c(path) == entry.crc32c
    )
    if not is_intact:
        return None
    return Digests(entry.kind, np.frombuffer(storage.read_bytes(path), DTYPE))


def rows_in_manifest(source: Source, split: Split) -> np.ndarray:
    """Returns the position of each of the split's records among all those of the folder."""
    assert source.manifest is not None
    first_rows = {}
    num_rows = 0
    for entry in source.manifest.shards:
        first_rows[storage.join(source.folder, entry.name)] = num_rows
        num_rows += entry.count
    rows = []
    for shard in split.shards:
        records = shard.records
        rows.append(first_rows[shard.path] + np.arange(records.start, records.stop, records.step))
    return np.concatenate(rows)


def _of_records(path: str, format: RecordFormat) -> np.ndarray:
    """Reads a file, and returns a digest of the image in each record."""
    digests = bytearray()

    def hash_images(first_index: int, images: list[bytes]) -> None:
        for image in images:
            digests.extend(hashlib.sha256(image).digest()[: DTYPE.itemsize])

    scan(path, format, visit=hash_images)
    return np.frombuffer(digests, DTYPE)
