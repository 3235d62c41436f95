"""What a data folder says about itself, before its records are checked."""

from __future__ import annotations

import abc
import fnmatch
import functools
import logging
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields

from hparams.config import DataConfig, SplitConfig, Splits
from hparams.errors import UserError, warn
from input_pipeline.source import RecordFormat, Shard, Split

CONFIGURABLE = tuple(field.name for field in fields(Splits))
EVAL_SPLITS = ("validation", "test")  # What `eval` means, in order of preference.


@dataclass(frozen=True)
class RecordFile:
    """A TFRecord file that should exist. What the catalog does not state is None."""

    path: str
    count: int | None = None
    part: range | None = None  # The records that belong to the split, if not all.
    size: int | None = None
    crc32c: str | None = None


@dataclass(frozen=True)
class Selection:
    """The files of one split."""

    name: str
    files: tuple[RecordFile, ...]
    class_counts: tuple[int, ...] | None = None
    tfds_split: str | None = None


class Catalog(abc.ABC):
    data: DataConfig
    folder: str
    format: RecordFormat
    image_side: int
    class_names: tuple[str, ...] | None = None  # None where only the records can tell.
    text_key: str | None = None  # The feature in which each record names its class.
    pixel_range: tuple[float, ...] | None = None
    outgrown: str | None = None  # Why only the images from before an extension are on offer.
    needs_scan = False  # Whether the format is incomplete until the records have been read.
    idle_split_keys: tuple[str, ...]  # Those of `data.splits.*` that are for another kind of data.

    @abc.abstractmethod
    def stored_splits(self) -> list[str]:
        """The splits that the data itself has."""

    @abc.abstractmethod
    def stored_files(self, name: str) -> tuple[RecordFile, ...]:
        """All of a stored split, whatever `data.splits` says."""

    @abc.abstractmethod
    def select(self, name: str) -> Selection | None:
        """A stored split, or one that `data.splits` defines. None if there is no such split."""

    @abc.abstractmethod
    def defines(self, split: SplitConfig) -> bool:
        """Whether these settings say where a split of this kind of data is."""

    def announce(self, format: RecordFormat, class_names: Sequence[str]) -> None:  # noqa: B027
        """A chance to say what had to be detected."""

    def make_split(self, split: Split, selection: Selection) -> Split:
        """A chance to give an undamaged split its own way of sharing out records."""
        return split

    def leave_out_test(self) -> None:
        log_once(f"The test records in {self.folder} have no labels, so they are not used.")

    def split_config(self, name: str) -> SplitConfig:
        return getattr(self.data.splits, name) if name in CONFIGURABLE else SplitConfig()

    def stored_name(self, name: str) -> str:
        """The stored split that `name` stands for."""
        if name != "eval":
            return name
        return next((split for split in EVAL_SPLITS if split in self.stored_splits()), name)

    def split_names(self) -> list[str]:
        defined = [name for name in CONFIGURABLE if self.defines(self.split_config(name))]
        return list(dict.fromkeys([*self.stored_splits(), *defined]))

    def no_such_split(self, name: str) -> str:
        wanted = "validation or test" if name == "eval" else name
        return (
            f"{self.folder} has no {wanted} split. Its splits: {', '.join(self.split_names())}. "
            "Set train.split or eval.split to one of those."
        )


class FileCatalog(Catalog):
    """A folder whose splits are whole files, chosen by `data.splits.*.files` and `slice`."""

    files: dict[str, RecordFile]  # By path under the folder.
    members: dict[str, list[str]]  # Those paths, for each stored split.
    idle_split_keys = ("tfds_split",)

    def stored_splits(self) -> list[str]:
        return list(self.members)

    def stored_files(self, name: str) -> tuple[RecordFile, ...]:
        return tuple(self.files[member] for member in self.members.get(name, []))

    def defines(self, split: SplitConfig) -> bool:
        return bool(split.files and matching(list(self.files), split.files))

    def select(self, name: str) -> Selection | None:
        config, stored = self.split_config(name), self.stored_name(name)
        own = self.members.get(stored, [])
        names = matching(list(self.files), config.files) if config.files else own
        if not names:
            return None
        if config.slice:
            names = _sliced(names, config.slice, f"data.splits.{name}.slice")
        # Files of the test split are named so, whatever pattern took them: they choose no model.
        candidates = EVAL_SPLITS if name == "eval" else [stored]
        holders = (each for each in candidates if set(names) <= set(self.members.get(each, [])))
        return Selection(next(holders, name), tuple(self.files[n] for n in names))

    def no_such_split(self, name: str) -> str:
        pattern = self.split_config(name).files
        if not pattern:
            return super().no_such_split(name)
        return (
            f"No file in {self.folder} matches {pattern}. Set data.splits.{name}.files to a "
            f"pattern that fits names such as {next(iter(self.files))}, or to None. "
            f"The folder's splits: {', '.join(self.split_names())}."
        )


def matching(names: Sequence[str], pattern: str) -> list[str]:
    return sorted(
        name
        for name in names
        if any(fnmatch.fnmatchcase(form, pattern) for form in (name, posixpath.basename(name)))
    )


def _sliced(names: list[str], text: str, key: str) -> list[str]:
    match = re.fullmatch(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*", text)
    if not match:
        raise UserError(
            f"{key} must be START:STOP, such as 20: or :20, not {text!r}.", code="bad_config_value"
        )
    chosen = names[slice(*(int(bound) if bound else None for bound in match.groups()))]
    if not chosen:
        raise UserError(
            f"{key}={text} leaves none of the {len(names)} files ({names[0]} and so on). "
            f"Set {key}=None to use them all.",
            code="empty_split",
        )
    return chosen


def shard_of(file: RecordFile, count: int, num_bytes: int) -> Shard:
    """The split's share of a file's first `count` records, which take up `num_bytes`."""
    part = range(count) if file.part is None else file.part
    records = range(min(part.start, count), min(part.stop, count))
    return Shard(file.path, records, num_bytes * len(records) // max(count, 1))


@functools.cache
def log_once(message: str) -> None:
    """Logs a message once, though a run opens its data several times."""
    logging.getLogger(__name__).info(message)


@functools.cache
def warn_once(message: str, *, code: str) -> None:
    """Gives a warning once, though a run opens its data several times."""
    warn(message, code=code)
