"""Checks what a catalog's files really hold, and compares that with what the catalog says."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from input_pipeline.source import RecordFormat, Shard
from input_pipeline.sources.catalog import Catalog, RecordFile
from input_pipeline.sources.scan import Scan, Visitor, scan
from tpu_utils import progress, storage

T = TypeVar("T")

_QUICK_BYTES = 2**30  # This much local data can be read in seconds.
_SAMPLED_FILES = 16
_SAMPLED_BYTES_PER_FILE = 4 * 2**20
# The advice that goes with a damaged file.
RESTORE = (
    "Restore the file or make it again, or set --hparam_str=data.skip_damaged=true to use what is "
    "readable."
)


@dataclass(frozen=True)
class Finding:
    """What is known so far about one TFRecord file."""

    file: RecordFile  # What the catalog says.
    size: int | None  # The real size in bytes, or None if the file is missing.
    scan: Scan | None = None  # None if the file has not been read.

    @property
    def damage(self) -> str | None:
        """A sentence that says what is wrong with the file, or None if nothing is known to be."""
        path = self.file.path
        expected = self.file.count
        scan = self.scan
        if self.size is None:
            return f"{path} is missing."
        has_no_records = scan is not None and scan.count == 0 and not scan.damage
        if expected != 0 and (self.size == 0 or has_no_records):
            return f"{path} is empty."
        if scan and scan.damage:
            return f"Record {scan.count} of {path} {scan.damage}."
        if scan and scan.is_complete and expected is not None:
            if scan.count < expected:
                return (
                    f"{path} ends before record {scan.count}, but should hold {expected} records."
                )
            if scan.count > expected:
                return f"{path} holds {scan.count} records, but should hold {expected}."
        if self.file.size not in (None, self.size):
            return f"{path} has {self.size} bytes, but the manifest says {self.file.size}."
        return None

    def cost(self, format: RecordFormat) -> str:
        """Returns a sentence that says how many records are lost by skipping the damage."""
        if self.file.count is not None:
            expected = self.file.count if self.file.part is None else len(self.file.part)
            num_lost = expected - len(self.shard.records)
            return f"Skipping costs {num_lost} of its {expected} records."
        if self.scan is None or self.scan.count == 0:
            return "Skipping costs all its records, whose number is unknown."
        kept = f"Skipping keeps {self.scan.count} records"
        if format.compression:
            return f"{kept}, and costs the rest, whose number is unknown."
        lost_bytes_ratio = (self.size or 0) / self.scan.num_bytes - 1
        num_lost = max(1, round(lost_bytes_ratio * self.scan.count))
        return f"{kept}, and costs about {num_lost}, judging by the file's size."

    @property
    def is_read(self) -> bool:
        """Whether there is nothing left to read: the file is missing, empty or fully scanned."""
        return not self.size or (self.scan is not None and self.scan.is_complete)

    @property
    def shard(self) -> Shard:
        """The split's readable records. If the file was not fully read, the catalog is trusted."""
        expected = self.file.count
        if self.scan and self.scan.is_complete:
            count = self.scan.count if expected is None else min(expected, self.scan.count)
            return self.file.to_shard(count, self.scan.num_bytes)
        if not self.size:
            return self.file.to_shard(0, 0)
        return self.file.to_shard(expected or 0, self.size)

    @property
    def scanned_records(self) -> range:
        """The indexes of the split's records that have been read."""
        if self.scan is None:
            return range(0)
        if self.scan.is_complete:
            return self.shard.records
        return self.file.to_shard(self.scan.count, 0).records

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the stored labels of `scanned_records`, and the record index of each label."""
        if self.scan is None:
            return np.zeros(0, np.int64), np.zeros(0, np.int32)
        records = self.scanned_records
        start, stop = np.searchsorted(self.scan.record_indexes, [records.start, records.stop])
        return self.scan.labels[start:stop], self.scan.record_indexes[start:stop]


def stat_files(files: Sequence[RecordFile]) -> list[Finding]:
    """Finds out which files exist, and their sizes, without reading them."""
    import tensorflow as tf

    def stat(file: RecordFile) -> Finding:
        try:
            return Finding(file, storage.size(file.path))
        except (FileNotFoundError, tf.errors.NotFoundError):
            return Finding(file, None)

    return list(_map_files(stat, files, remote=storage.is_remote(files[0].path)))


def is_quick(findings: Sequence[Finding]) -> bool:
    """Whether the files are local, and small enough to be read in seconds."""
    size = sum(finding.size or 0 for finding in findings)
    return size <= _QUICK_BYTES and not storage.is_remote(findings[0].file.path)


def read(
    findings: Sequence[Finding],
    catalog: Catalog,
    *,
    max_bytes: float = math.inf,
    visitor: Callable[[RecordFile], Visitor] | None = None,
) -> list[Finding]:
    """Scans up to about `max_bytes` of each file, and returns the findings with their scans.

    `visitor` makes a callback for each file, which is shown that file's images.
    """

    def read_file(finding: Finding) -> Finding:
        if finding.is_read:
            return finding
        result = scan(
            finding.file.path,
            catalog.format,
            catalog.class_name_key,
            max_bytes=max_bytes,
            visit=visitor(finding.file) if visitor else None,
        )
        return Finding(finding.file, finding.size, result)

    results = _map_files(read_file, findings, remote=storage.is_remote(catalog.folder))
    return list(progress.bar("Reading", len(findings), "shard", iterable=results, delay=2))


def read_sample(
    findings: Sequence[Finding],
    catalog: Catalog,
    visitor: Callable[[RecordFile], Visitor] | None = None,
) -> list[Finding]:
    """Like `read`, but only for the first 4 MiB of up to 16 files, spread over the split."""
    step = math.ceil(len(findings) / _SAMPLED_FILES)
    results = list(findings)
    results[::step] = read(
        findings[::step], catalog, max_bytes=_SAMPLED_BYTES_PER_FILE, visitor=visitor
    )
    return results


def _map_files(function: Callable[..., T], items: Sequence, remote: bool) -> Iterator[T]:
    """Like `map`, but in threads if the files are remote."""
    # Threads hide a bucket's latency. On a local disk they would only compete for the GIL.
    if not remote:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(8) as pool:
        yield from pool.map(function, items)
