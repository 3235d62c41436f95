"""A data set as the pipeline sees it, whoever wrote it. `sources.open_source` makes one."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

UNEVEN = 1.1  # The ratio of two hosts' records beyond which a run is skewed.


@dataclass(frozen=True)
class RecordFormat:
    """How to read a `tf.train.Example`."""

    image_key: str
    label_key: str
    label_offset: int = 0  # The stored label of class 0.
    max_labels: int = 1  # The most labels that a record holds.
    weight_key: str | None = None  # A float feature; a record without it weighs 1.
    name_key: str | None = None  # The original file's name, where records have it.
    raw_shape: tuple[int, ...] | None = None  # Height, width, channels; None if encoded.
    compression: str = ""  # As TFRecordDataset takes it.


@dataclass(frozen=True)
class Shard:
    """Some of the records of one TFRecord file."""

    path: str
    records: range  # Their indexes in the file.
    num_bytes: int  # Roughly what those records take up, uncompressed.

    def every(self, count: int, starting_at: int) -> Shard:
        records = self.records[starting_at::count]
        return dataclasses.replace(self, records=records, num_bytes=self.num_bytes // count)

    def first(self, count: int) -> Shard:
        return self.part(0, count)

    def part(self, start: int, stop: int) -> Shard:
        records = self.records[start:stop]
        return Shard(self.path, records, self.num_bytes * len(records) // len(self.records))


@dataclass(frozen=True)
class Split:
    name: str
    shards: tuple[Shard, ...]
    class_counts: tuple[int, ...] | None = None  # Where known without reading the records.
    # False where the user gave the total and no scan was made: then the shards' record counts
    # add up to that total, but each one is an estimate.
    counted: bool = True
    # For each example in order, 1 if the model was trained on it.
    seen: bytes | None = dataclasses.field(default=None, kw_only=True)
    # Whether evaluating it also returns each example's pooled features.
    keeps_features: bool = dataclasses.field(default=False, kw_only=True)
    # Whether hosts get about as many records each, even if that splits a file between them.
    even_shares: bool = dataclasses.field(default=False, kw_only=True)
    # By path, where the files have been read: the stored labels, and the record that each is in.
    labels: Mapping[str, tuple[np.ndarray, np.ndarray]] | None = dataclasses.field(
        default=None, kw_only=True, compare=False, repr=False
    )

    @property
    def num_examples(self) -> int:
        return count(self.shards)

    def host_shards(self, host: int, num_hosts: int) -> tuple[Shard, ...]:
        """One host's share. The shares are disjoint, and together complete."""
        filled = [shard for shard in self.shards if shard.records]
        if len(filled) < num_hosts:
            return self.dealt(host, num_hosts)
        shares = [filled[each::num_hosts] for each in range(num_hosts)]
        sizes = [count(share) for share in shares]
        if self.even_shares and self.counted and max(sizes) > UNEVEN * min(sizes):
            # Dealing by record would make every host read every file. This cuts two at most.
            in_a_row = [shard for share in shares for shard in share]
            total = sum(sizes)
            return _between(in_a_row, total * host // num_hosts, total * (host + 1) // num_hosts)
        return tuple(shares[host])

    def dealt(self, hand: int, num_hands: int) -> tuple[Shard, ...]:
        """One share of the records, dealt out like cards from file to file."""
        shares, seen = [], 0
        for shard in self.shards:
            shares.append(shard.every(num_hands, starting_at=(hand - seen) % num_hands))
            seen += len(shard.records)
        return tuple(share for share in shares if share.records)


@dataclass(frozen=True)
class Source:
    format: RecordFormat
    class_names: tuple[str, ...]
    train: Split | None  # Each is None if it was not asked for, or is optional and missing.
    eval: Split | None
    image_side: int  # The median shorter side of a sample of the images.
    folder: str = ""  # Where the shards are, which need not be `data.data_dir`.
    pixel_range: tuple[float, ...] | None = None  # What `convert` took for black and white.

    @property
    def num_classes(self) -> int:
        return len(self.class_names)


def count(shards: Sequence[Shard]) -> int:
    return sum(len(shard.records) for shard in shards)


def _between(shards: Sequence[Shard], start: int, stop: int) -> tuple[Shard, ...]:
    """The records from `start` to `stop`, counting through all the shards."""
    parts, before = [], 0
    for shard in shards:
        part = shard.part(max(start - before, 0), max(stop - before, 0))
        if part.records:
            parts.append(part)
        before += len(shard.records)
    return tuple(parts)
