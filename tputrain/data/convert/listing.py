"""What every kind of input is reduced to: files with labels."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hparams.errors import UserError
from tputrain.data.convert.lookup import Lookup
from tputrain.data.files import File, SpoolWithFiles


class Example(NamedTuple):
    file: File
    labels: tuple[str, ...]  # As the user wrote them: names or ids. There may be none.
    split: str | None = None
    weight: float = 1.0
    group: str = ""  # Examples of one group stay on one side of a drawn split.
    origin: str = ""  # Where the labels are written, if not in the file's path.
    array: np.ndarray | None = None  # If `file` is made from one.


class Examples(SpoolWithFiles[Example]):
    """Arrays stay in memory, where they are anyway."""

    def __init__(self, examples: Iterable[Example] = ()) -> None:
        self._arrays: list[np.ndarray | None] = [None]
        self.label_sets: set[tuple[str, ...]] = set()
        self.splits: set[str | None] = set()
        self.has_groups = False
        super().__init__(examples)

    @property
    def labels(self) -> set[str]:
        return set().union(*self.label_sets)

    def by_name(self) -> Lookup[Example]:
        return Lookup(self, lambda example: (example.file.name,))

    def pack(self, value: Example) -> tuple:
        file, labels, split, weight, group, origin, array = value
        self.label_sets.add(labels)
        self.splits.add(split)
        self.has_groups |= bool(group)
        number = 0
        if array is not None:
            number = len(self._arrays)
            self._arrays.append(array)
        return self.pack_file(file), labels, split, weight, group, origin, number

    def unpack(self, packed: Any) -> Example:
        file, labels, split, weight, group, origin, number = packed
        fields = self.unpack_file(file), labels, split, weight, group, origin, self._arrays[number]
        return tuple.__new__(Example, fields)


class Skipped(NamedTuple):
    path: str
    reason: str


@dataclass(frozen=True)
class Listing:
    examples: Examples
    skipped: list[Skipped] = field(default_factory=list)
    class_names: list[str] | None = None  # Where the input brings its own.
    numbers_are_ids: bool = True  # False where `7` is just a name, as a folder's is.
    taken: list[str] = field(default_factory=list)  # Whence the labels, splits and groups came.


def chained(parts: Iterable[Examples]) -> Examples:
    filled = list(filter(None, parts))
    return filled[0] if len(filled) == 1 else Examples(itertools.chain(*filled))


def joined(parts: Sequence[Listing]) -> Listing:
    names = [part.class_names for part in parts if part.class_names]
    if any(other != names[0] for other in names):
        raise UserError(
            "The input's files have different lists of class names. Give one set's.",
            code="mismatched_classes",
        )
    return Listing(
        chained(part.examples for part in parts),
        [entry for part in parts for entry in part.skipped],
        names[0] if names else None,
        any(part.numbers_are_ids for part in parts),
        taken=list(dict.fromkeys(line for part in parts for line in part.taken)),
    )
