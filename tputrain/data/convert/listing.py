"""What every kind of input is reduced to: files with labels."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tputrain.data.files import File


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
    placed: dict[bytes, str] = field(default_factory=dict)  # Splits to keep, by image digest.
