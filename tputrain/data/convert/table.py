"""A table of images and labels, whichever format it came in."""

from __future__ import annotations

import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hparams.errors import UserError
from tputrain.data.class_names import tidy
from tputrain.data.files import File, SpoolWithFiles
from tputrain.data.spool import Spool

_TITLES = {  # Matched against a title's letters and digits, in lower case.
    "file": r"(image|img|photo|picture|file)+s?(name|path|id)?|path|f?name|id",
    "label": r"(class)?(labels?|tags?)(name|id|index|\d+)?|targets?|synset"
    r"|(class(es)?|category|categories)(name|id)?",
    "weight": r"(sample)?weights?",
    "group": r"group(id|name)?",
    "split": r"split|subset|set",
}
_MOST_BLANKS = 50  # Cells of a table to each value that its records have.


class Row(NamedTuple):
    line: int
    cells: list[str]
    image: File | None = None  # Where the format holds the images themselves.
    split: str | None = None  # That of the shard that it came from.


class Rows(SpoolWithFiles[Row]):
    def pack(self, value: Row) -> tuple:
        line, cells, image, split = value
        return line, cells, image and self.pack_file(image), split

    def unpack(self, packed: Any) -> Row:
        line, cells, image, split = packed
        return tuple.__new__(Row, (line, cells, image and self.unpack_file(image), split))


@dataclass(frozen=True)
class Table:
    path: str
    titles: list[str]  # Blank where there is none.
    rows: Sequence[Row]  # The data, each as wide as `titles`.
    file_column: int | None = None  # If the reader has found it already.
    delimiter: str = ""
    unit: str = "line"  # What `Row.line` counts.
    split: str | None = None  # That of all rows.
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Of columns of ids.
    folder: str = ""  # Below the input. The table's paths may start there.

    def place(self, row: Row) -> str:
        return f"{self.path}, {self.unit} {row.line}"

    def title(self, column: int) -> str:
        """As a flag takes it."""
        title = self.titles[column]
        is_clear = title and title != "none" and self.titles.count(title) == 1
        return title if is_clear else str(column + 1)


def of_records(
    path: str,
    records: Iterable[Mapping[str, Any]],
    *,
    images: Iterable[tuple[File | None, str | None]] | None = None,
    split: str | None = None,
    class_names: Mapping[str, Sequence[str]] | None = None,
    unit: str = "row",
    folder: str = "",
) -> Table:
    """From JSON's or pyarrow's values. A list stands for exactly those labels. `images` has each
    record's image and split, where the format holds them."""
    flat = Spool({title: _cell(x) for title, x in _flattened(record)} for record in records)
    titles = list(dict.fromkeys(title for record in flat for title in record))
    if len(flat) * len(titles) > max(10**5, _MOST_BLANKS * sum(map(len, flat))):
        raise UserError(
            f"{path} has {len(titles):,} different keys, and each {unit} has under 1 in "
            f"{_MOST_BLANKS} of them, which is the limit. Write labels as values, such as "
            '{"file": "1.jpg", "label": "cat"}.',
            code="too_many_columns",
        )
    pairs = zip(flat, images or itertools.repeat((None, None)), strict=False)
    rows = Rows(
        Row(line, [record.get(title, "") for title in titles], *image)
        for line, (record, image) in enumerate(pairs, 1)
    )
    return Table(path, titles, rows, None, "", unit, split, class_names or {}, folder)


@functools.lru_cache(4096)
def role(title: str) -> str | None:
    return next(
        (name for name, form in _TITLES.items() if re.fullmatch(form, letters(title))), None
    )


def letters(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _flattened(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _cell(value: Any) -> str:
    if not isinstance(value, list | tuple):
        return _text(value)
    if any(isinstance(item, list | tuple | Mapping) for item in value):
        return json.dumps(value, default=str)
    texts = list(filter(None, map(_text, value)))
    return repr(texts) if texts or not value else ""


def _text(value: Any) -> str:
    """pandas makes floats of a column of whole numbers that has blanks."""
    if isinstance(value, float):
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    return "" if value is None else tidy(str(value))
