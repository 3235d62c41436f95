"""What every kind of input is reduced to: files with labels."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from input_pipeline.files import File

SPLITS = ("train", "validation", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "validation"),
    **dict.fromkeys(("eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


@dataclass(frozen=True, slots=True)
class Example:
    file: File
    labels: tuple[str, ...]  # As the user wrote them: names or ids.
    split: str | None = None
    weight: float = 1.0
    group: str = ""  # Examples of one group stay on one side of a drawn split.
    origin: str = ""  # Where the labels are written, if not in the file's path.
    array: np.ndarray | None = field(default=None, compare=False)  # If `file` is made from one.


class Skipped(NamedTuple):
    path: str
    reason: str


@dataclass(frozen=True)
class Listing:
    examples: list[Example]
    skipped: list[Skipped] = field(default_factory=list)
    class_names: list[str] | None = None  # Where the input brings its own.
    numbers_are_ids: bool = True  # False where `7` is just a name, as a folder's is.


def split_named(name: str) -> str | None:
    """The split that a name such as `Valid`, `seg_train` or `x_test` stands for."""
    splits = set(splits_mentioned(name))
    return splits.pop() if len(splits) == 1 else None


def splits_mentioned(name: str) -> list[str]:
    words = re.findall(r"t10k|[^\W\d_]+", name.lower())
    return [_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS]


def some(names: list[str], most: int = 5) -> str:
    """A list short enough for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
