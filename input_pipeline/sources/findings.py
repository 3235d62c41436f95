"""What is really in a catalog's files, against what the catalog states."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from input_pipeline.source import RecordFormat, Shard
from input_pipeline.sources.catalog import Catalog, RecordFile, shard_of
from input_pipeline.sources.scan import Scan, Visitor, scan
from tpu_utils import progress, storage

T = TypeVar("T")

_QUICK_BYTES = 2**30
RESTORE = (
    "Restore the file or make it again, or set data.skip_damaged=true to use what is readable."
)


@dataclass(frozen=True)
class Finding:
    file: RecordFile
    size: int | None  # None if the file is missing.
    scan: Scan | None = None

    @property
    def damage(self) -> str | None:
        path, stated, found = self.file.path, self.file.count, self.scan
        if self.size is None:
            return f"{path} is missing."
        if stated != 0 and (self.size == 0 or (found and not found.count and not found.damage)):
            return f"{path} is empty."
        if found and found.damage:
            return f"Record {found.count} of {path} {found.damage}."
        if found and found.whole and stated is not None and found.count != stated:
            if found.count < stated:
                return f"{path} ends before record {found.count}, but should hold {stated} records."
            return f"{path} holds {found.count} records, but should hold {stated}."
        if self.file.size not in (None, self.size):
            return f"{path} has {self.size} bytes, but the manifest says {self.file.size}."
        return None

    def cost(self, format: RecordFormat) -> str:
        """What skipping from the damage on loses."""
        file, found = self.file, self.scan
        if file.count is not None:
            stated = file.count if file.part is None else len(file.part)
            return f"Skipping costs {stated - len(self.shard.records)} of its {stated} records."
        if not (found and found.count):
            return "Skipping costs all its records, whose number nothing states."
        kept = f"Skipping keeps {found.count} records, and costs"
        if format.compression:
            return f"{kept} the rest, whose number nothing states."
        lost = max(1, round(((self.size or 0) / found.num_bytes - 1) * found.count))
        return f"{kept} about {lost}, judging by the bytes that follow."

    @property
    def is_read(self) -> bool:
        """Whether nothing more can be learnt from the file."""
        return not self.size or bool(self.scan and self.scan.whole)

    @property
    def shard(self) -> Shard:
        """The split's readable records in this file; as stated, where it was not read."""
        stated = self.file.count
        if self.scan and self.scan.whole:
            count = self.scan.count if stated is None else min(stated, self.scan.count)
            return shard_of(self.file, count, self.scan.num_bytes)
        return shard_of(self.file, (stated or 0) if self.size else 0, self.size or 0)

    @property
    def scanned(self) -> range:
        """The split's records that the scan saw."""
        if self.scan and not self.scan.whole:
            return shard_of(self.file, self.scan.count, 0).records
        return self.shard.records if self.scan else range(0)

    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """The stored labels of those records, and the record that each is in."""
        if self.scan is None:
            return np.zeros(0, np.int64), np.zeros(0, np.int32)
        start, stop = np.searchsorted(self.scan.owners, [self.scanned.start, self.scanned.stop])
        return self.scan.labels[start:stop], self.scan.owners[start:stop]


def look_for(files: Sequence[RecordFile]) -> list[Finding]:
    """Which files exist, and their sizes. Reads none."""
    import tensorflow as tf

    def look(file: RecordFile) -> Finding:

        try:
            return Finding(file, storage.size(file.path))
        except (FileNotFoundError, tf.errors.NotFoundError):
            return Finding(file, None)

    return list(_each(look, files, remote=storage.is_remote(files[0].path)))


def is_quick(findings: Sequence[Finding]) -> bool:
    """Whether the files can be read through in seconds."""
    size = sum(finding.size or 0 for finding in findings)
    return size <= _QUICK_BYTES and not storage.is_remote(findings[0].file.path)


def read(
    findings: Sequence[Finding],
    catalog: Catalog,
    *,
    budget: float = math.inf,
    visitor: Callable[[RecordFile], Visitor] | None = None,
) -> list[Finding]:
    """The same findings with their scans, of up to `budget` bytes each."""

    def read_one(finding: Finding) -> Finding:
        if finding.is_read:
            return finding
        visit = visitor(finding.file) if visitor else None
        path = finding.file.path
        found = scan(path, catalog.format, catalog.text_key, budget=budget, visit=visit)
        return Finding(finding.file, finding.size, found)

    results = _each(read_one, findings, remote=storage.is_remote(catalog.folder))
    return list(progress.bar("Reading", len(findings), "shard", iterable=results, delay=2))


def read_sample(
    findings: Sequence[Finding],
    catalog: Catalog,
    visitor: Callable[[RecordFile], Visitor] | None = None,
) -> list[Finding]:
    """Reads the first 4 MiB of up to 16 files, spread over the split."""
    step = math.ceil(len(findings) / 16)
    sampled = list(findings)
    sampled[::step] = read(findings[::step], catalog, budget=2**22, visitor=visitor)
    return sampled


def _each(function: Callable[..., T], items: Sequence, remote: bool) -> Iterator[T]:
    """Threads hide a bucket's latency. On a disk they would only fight over Python's lock."""
    if not remote:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(8) as pool:
        yield from pool.map(function, items)
