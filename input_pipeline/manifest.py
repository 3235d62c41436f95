"""manifest.json: what `convert` wrote. It is written last, so it marks a data folder as whole."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from hparams.errors import UserError
from input_pipeline import pixel_range
from input_pipeline.source import RecordFormat
from tpu_utils import storage

FILE_NAME = "manifest.json"
CLAIM_NAME = "convert.json"  # Written first, so it marks a folder as `convert`'s.
DIGESTS_NAME = "digests.bin"
DIGEST_BYTES = 8
FORMAT_VERSION = 3
IMAGE_KEY = "image/encoded"
LABEL_KEY = "image/class/label"
WEIGHT_KEY = "image/class/weight"
NAME_KEY = "image/filename"
GROUP_KEY = "image/group"


@dataclass(frozen=True)
class ShardEntry:
    name: str
    count: int
    num_bytes: int
    crc32c: str  # Of the whole file, in base64, as Cloud Storage reports it.


@dataclass(frozen=True)
class SplitEntry:
    shards: list[ShardEntry]
    class_counts: list[int]


@dataclass(frozen=True)
class DigestsEntry:
    """A file with the first 8 bytes of the SHA-256 of each record's source, whatever the options
    made of it. They are in the manifest's order: by split, then shard, then record."""

    name: str
    crc32c: str
    kind: str  # Of the sources: "file" or "array". Digests of two kinds do not compare.


_Entry = TypeVar("_Entry", ShardEntry, DigestsEntry)


@dataclass(frozen=True)
class Settings:
    """How the images were treated, so that `convert --extend` treats later ones alike."""

    shares: dict[str, float] | None = None  # Of the drawn splits; None if the input had its own.
    max_side: int | None = None
    scale: list[float] | None = None  # Unlike `pixel_range`, also one that runs do not keep.
    scales_uint8: bool = False  # Whether it applied to arrays of 8 bits.
    stores_groups: bool = False  # False if some shards are older than GROUP_KEY.
    labels: dict[str, int] = dataclasses.field(default_factory=dict)  # Class ids, as written.


@dataclass(frozen=True)
class Outgrown:
    """The folder before an extension changed its task, by new classes or several labels."""

    parts: int
    max_labels: int
    class_counts: dict[str, list[int]]  # By split.

    @property
    def num_classes(self) -> int:
        return max(map(len, self.class_counts.values()))


@dataclass(frozen=True)
class Manifest:
    class_names: list[str]
    splits: dict[str, SplitEntry]  # Some of train, validation and test.
    image_side: int  # The median shorter side.
    max_labels: int = 1
    label_offset: int = 1  # As in ImageNet's records, so that other trainers read ours.
    fingerprint: str = ""  # Of the inputs and options, so that a repeated `convert` knows its work.
    pixel_range: list[float] | None = None  # Black and white in sources of over 8 bits.
    digests: DigestsEntry | None = None  # Version 1 has none.
    raw_shape: list[int] | None = None  # Height, width and 3, where records hold raw pixels.
    settings: Settings | None = None  # Versions 1 and 2 have none.
    parts: int = 1  # The first conversion, and each extension.
    outgrown: list[Outgrown] = dataclasses.field(default_factory=list)

    @property
    def record_format(self) -> RecordFormat:
        return RecordFormat(
            *(IMAGE_KEY, LABEL_KEY, self.label_offset, self.max_labels, WEIGHT_KEY, NAME_KEY),
            raw_shape=tuple(self.raw_shape or ()) or None,
        )

    def as_it_was(self, then: Outgrown) -> Manifest:
        splits = {
            name: SplitEntry(
                [s for s in self.splits[name].shards if part_of(s.name) <= then.parts], counts
            )
            for name, counts in then.class_counts.items()
        }
        names = self.class_names[: then.num_classes]
        return dataclasses.replace(
            self, class_names=names, splits=splits, max_labels=then.max_labels, parts=then.parts
        )

    def checksums(self) -> dict[str, str]:
        """The CRC32C of each file that it lists, by name."""
        found = {s.name: s.crc32c for split in self.splits.values() for s in split.shards}
        if self.digests:
            found[self.digests.name] = self.digests.crc32c
        return found

    def with_file_names(self, new_names: Mapping[str, str]) -> Manifest:
        """The same data, where some of its files have other names."""

        def renamed(entry: _Entry) -> _Entry:
            return dataclasses.replace(entry, name=new_names.get(entry.name, entry.name))

        splits = {
            name: SplitEntry([renamed(shard) for shard in split.shards], split.class_counts)
            for name, split in self.splits.items()
        }
        digests = renamed(self.digests) if self.digests else None
        return dataclasses.replace(self, splits=splits, digests=digests)

    def to_json(self) -> dict:
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}


def in_part(stem: str, part: int) -> str:
    """How the name of a part's file begins."""
    return stem if part == 1 else f"{stem}-part{part}"


def name_before(part: int) -> str:
    """Of the copy that an extension keeps of the manifest which it replaces."""
    return f"{in_part('manifest-before', part)}.json"


def part_of(path: str) -> int:
    found = re.search(r"-part(\d+)(-\d+-of-\d+|\.bin|\.json)$", path)
    return int(found[1]) if found else 1


def read(data_dir: str) -> Manifest | None:
    path = storage.join(data_dir, FILE_NAME)
    return parse(storage.read_bytes(path), path) if storage.exists(path) else None


def parse(content: bytes, path: str) -> Manifest:
    try:
        values = dict(json.loads(content))
        if values.pop("format_version") > FORMAT_VERSION:
            raise UserError(
                f"{path} was written by a newer tputrain. Upgrade to read it.", code="newer_format"
            )
        splits = {
            name: SplitEntry([ShardEntry(**s) for s in split["shards"]], split["class_counts"])
            for name, split in values.pop("splits").items()
        }
        if values.get("digests") is not None:
            values["digests"] = DigestsEntry(**values["digests"])
        if values.get("settings") is not None:
            values["settings"] = Settings(**values["settings"])
        values["outgrown"] = [Outgrown(**then) for then in values.get("outgrown", [])]
        return _checked(Manifest(splits=splits, **values))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is damaged or not tputrain's ({cause}). Run `tputrain convert` again. If "
            "another program wrote the records, move that file away to have them scanned.",
            code="damaged_manifest",
        ) from None


def _checked(manifest: Manifest) -> Manifest:
    """People edit manifests, to rename classes above all. A slip must not shift the labels."""
    names, splits = manifest.class_names, manifest.splits.values()
    shards = [shard for split in splits for shard in split.shards]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("class_names must be a list of strings")
    if any(len(split.class_counts) != len(names) for split in splits):
        raise ValueError(f"there are {len(names)} class_names, and another number of class_counts")
    if not all(isinstance(text, str) for s in shards for text in (s.name, s.crc32c)):
        raise ValueError("a shard's name and crc32c must be strings")
    if manifest.digests and not all(isinstance(x, str) for x in vars(manifest.digests).values()):
        raise ValueError("the name, crc32c and kind of digests must be strings")
    if manifest.pixel_range is not None and not pixel_range.is_valid(manifest.pixel_range):
        raise ValueError("pixel_range must be two numbers, the lower first")
    numbers = [manifest.image_side, manifest.max_labels, manifest.label_offset, manifest.parts]
    numbers += manifest.raw_shape or []
    if manifest.settings and not set(manifest.settings.labels.values()) <= set(range(len(names))):
        raise ValueError("settings.labels must give the ids of classes")
    numbers += [number for shard in shards for number in (shard.count, shard.num_bytes)]
    for number in numbers + [number for split in splits for number in split.class_counts]:
        if type(number) is not int or number < 0:
            raise ValueError(f"{number!r} stands where a whole number must")
    return manifest
