"""A catalog lists a data folder's files and splits, before any of its records are checked.

A stored split is one that the data itself has, such as `validation`. The config can define others
in `data.splits`, such as `minival`. The name `eval` stands for validation, or else test.
"""

from __future__ import annotations

import abc
import fnmatch
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields

from hparams.config import DataConfig, SplitConfig, Splits
from hparams.errors import UserError
from input_pipeline.manifest import Manifest
from input_pipeline.source import RecordFormat, Shard, Split
from input_pipeline.sources.messages import log_once

CONFIGURABLE = tuple(field.name for field in fields(Splits))  # The splits under `data.splits`.
EVAL_SPLITS = ("validation", "test")  # What `eval` stands for, in order of preference.


@dataclass(frozen=True)
class RecordFile:
    """A TFRecord file that should exist. A field is None if the catalog does not know it."""

    path: str
    count: int | None = None  # The number of records in the whole file.
    part: range | None = None  # The records that belong to the split. None means all.
    size: int | None = None  # In bytes.
    crc32c: str | None = None

    def to_shard(self, num_readable: int, num_bytes: int) -> Shard:
        """Returns the split's records among the first `num_readable`, which take `num_bytes`."""
        part = range(num_readable) if self.part is None else self.part
        records = range(min(part.start, num_readable), min(part.stop, num_readable))
        return Shard(self.path, records, num_bytes * len(records) // max(num_readable, 1))


@dataclass(frozen=True)
class Selection:
    """The files of one split."""

    name: str
    files: tuple[RecordFile, ...]
    class_counts: tuple[int, ...] | None = None
    tfds_split: str | None = None


@dataclass(frozen=True)
class MissingSplit:
    cause: str
    fix: str

    @property
    def message(self) -> str:
        return f"{self.cause} {self.fix}"


class Catalog(abc.ABC):
    """The base class for each kind of data folder."""

    data: DataConfig
    folder: str
    format: RecordFormat
    image_side: int  # The median shorter side of a sample of the images.
    class_names: tuple[str, ...] | None = None  # None if they must be found from the records.
    class_name_key: str | None = None  # The feature in which each record names its class.
    pixel_range: tuple[float, ...] | None = None
    bands: tuple[int, ...] | None = None
    manifest: Manifest | None = None  # Set if `convert` wrote the folder.
    # A sentence that says how the folder was extended, if the catalog leaves the new images out.
    extension_note: str | None = None
    needs_scan = False  # Whether the records must be read to complete `format`.
    unused_split_keys: tuple[str, ...]  # The keys of `data.splits.*` that this kind ignores.

    @abc.abstractmethod
    def stored_splits(self) -> list[str]:
        """Returns the names of the splits that the data itself has."""

    @abc.abstractmethod
    def stored_files(self, name: str) -> tuple[RecordFile, ...]:
        """Returns all the files of a stored split, ignoring `data.splits`."""

    @abc.abstractmethod
    def select(self, name: str) -> Selection | None:
        """Returns a stored split, or one that `data.splits` defines, or None if there is none."""

    @abc.abstractmethod
    def defines_split(self, split: SplitConfig) -> bool:
        """Whether this entry of `data.splits` selects any of this data."""

    def announce(self, format: RecordFormat, class_names: Sequence[str]) -> None:  # noqa: B027
        """Logs what was detected about the records. Most kinds of data have nothing to report."""

    def with_host_sharding(self, split: Split, selection: Selection) -> Split:
        """Returns the split. A subclass may change how its records are divided among hosts."""
        return split

    def log_unlabelled_test_split(self) -> None:
        log_once(f"The test records in {self.folder} have no labels, so they are not used.")

    def split_config(self, name: str) -> SplitConfig:
        """Returns `data.splits.NAME`, or empty settings if the config has no such section."""
        return getattr(self.data.splits, name) if name in CONFIGURABLE else SplitConfig()

    def stored_name(self, name: str) -> str:
        """Resolves `eval` to validation or test, if the data has one. Other names are unchanged."""
        if name == "eval":
            for candidate in EVAL_SPLITS:
                if candidate in self.stored_splits():
                    return candidate
        return name

    def split_names(self) -> list[str]:
        """Returns the stored splits, and then those that only the config defines."""
        defined = [name for name in CONFIGURABLE if self.defines_split(self.split_config(name))]
        return list(dict.fromkeys(self.stored_splits() + defined))

    def no_such_split(self, name: str) -> MissingSplit:
        """Explains why `select` did not find a split."""
        wanted = "validation or test" if name == "eval" else name
        return MissingSplit(
            cause=f"{self.folder} has no {wanted} split.",
            fix=f"Its splits: {', '.join(self.split_names())}. Set train.split or eval.split to "
            "one of those in --hparam_str.",
        )


class FileCatalog(Catalog):
    """A folder whose splits are sets of files, chosen by `data.splits.*.files` and `slice`."""

    files: dict[str, RecordFile]  # By name, which is the path relative to the folder.
    names_by_split: dict[str, list[str]]  # The names of the files of each stored split.
    unused_split_keys = ("tfds_split",)

    def stored_splits(self) -> list[str]:
        return list(self.names_by_split)

    def stored_files(self, name: str) -> tuple[RecordFile, ...]:
        return tuple(self.files[file_name] for file_name in self.names_by_split.get(name, []))

    def defines_split(self, split: SplitConfig) -> bool:
        return bool(split.files and match_glob(list(self.files), split.files))

    def select(self, name: str) -> Selection | None:
        config = self.split_config(name)
        if config.files:
            file_names = match_glob(list(self.files), config.files)
        else:
            file_names = self.names_by_split.get(self.stored_name(name), [])
        if not file_names:
            return None
        if config.slice:
            file_names = _apply_slice(file_names, config.slice, f"data.splits.{name}.slice")
        if name == "eval":
            name = self._eval_split_name(file_names)
        return Selection(name, tuple(self.files[file_name] for file_name in file_names))

    def _eval_split_name(self, file_names: list[str]) -> str:
        """Returns validation or test if that split holds all these files, and otherwise `eval`.

        Test data must be called test however it was selected, so that it never chooses a model.
        """
        for split in EVAL_SPLITS:
            if set(file_names) <= set(self.names_by_split.get(split, [])):
                return split
        return "eval"

    def no_such_split(self, name: str) -> MissingSplit:
        pattern = self.split_config(name).files
        if not pattern:
            return super().no_such_split(name)
        return MissingSplit(
            cause=f"No file in {self.folder} matches {pattern}.",
            fix=f"In --hparam_str, set data.splits.{name}.files to a pattern that fits names such "
            f"as {next(iter(self.files))}, or to None. The folder's splits: "
            f"{', '.join(self.split_names())}.",
        )


def match_glob(names: Sequence[str], pattern: str) -> list[str]:
    """Returns, sorted, the relative paths that match the pattern, or whose base name does."""
    return sorted(
        name
        for name in names
        if fnmatch.fnmatchcase(name, pattern)
        or fnmatch.fnmatchcase(posixpath.basename(name), pattern)
    )


def _apply_slice(names: list[str], text: str, key: str) -> list[str]:
    """Slices a list of files by `text`, such as "20:". `key` is the config key, for messages."""
    match = re.fullmatch(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*", text)
    if not match:
        raise UserError(
            f"{key} must be START:STOP, such as 20: or :20, not {text!r}.", code="bad_config_value"
        )
    start = int(match[1]) if match[1] else None
    stop = int(match[2]) if match[2] else None
    if not names[start:stop]:
        raise UserError(
            f"{key}={text} leaves none of the {len(names)} files ({names[0]} and so on). "
            f"Set {key}=None to use them all.",
            code="empty_split",
        )
    return names[start:stop]
