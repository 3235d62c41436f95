"""A label file as rows and columns of text, whichever format it came in."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from hparams.errors import UserError
from tputrain.data.class_names import tidy
from tputrain.data.convert import table
from tputrain.data.convert.table import Column, Skipped

_ROLE_BY_HEADER = {  # Matched against a header's letters and digits, in lower case.
    "file": r"(image|img|photo|picture|file)+s?(name|path|id)?|path|f?name|id",
    "label": r"(class)?(labels?|tags?)(name|id|index|\d+)?|targets?|synset"
    r"|(class(es)?|category|categories)(name|id)?",
    "weight": r"(sample)?weights?",
    "group": r"group(id|name)?",
    "split": r"split|subset|set",
}
_MAX_CELLS_PER_VALUE = 50  # Records with few keys in common would make a huge, empty sheet.
_ONE_ANSWER = re.compile(r"annotations\.classifications\..+\.radio_answer\.\w+$")

Record = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Sheet:
    path: str
    headers: list[str]  # Blank where there is none.
    columns: list[Column]  # Strings. A blank cell is "".
    lines: np.ndarray  # The number by which a message refers to each row.
    unit: str = "line"  # What those numbers count.
    delimiter: str = ""
    folder: str = ""  # Where the file lies below the input. Its paths may start there.
    split: str | None = None  # That of all its rows.
    # What the format itself says:
    file_column: int | None = None
    label_headers: Sequence[str] = ()  # The columns of labels. --label_column overrides them.
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # By header.
    images: pa.Table | None = None  # Each row's image and `split`, if the format holds the images.
    skipped: Sequence[Skipped] = ()
    notes: Sequence[str] = ()  # For `Listing.taken`.

    def __len__(self) -> int:
        return len(self.lines)

    def cell(self, row: int | np.integer, column: int) -> str:
        return self.columns[column][int(row)].as_py()

    def line(self, row: int | np.integer) -> str:
        return f"{self.unit} {self.lines[row]}"

    def place(self, row: int | np.integer) -> str:
        return f"{self.path}, {self.line(row)}"

    def place_of(self, column: int, cell: str) -> str:
        """Returns the place of the first row that has this cell."""
        return self.place(table.equals(self.columns[column], cell).argmax())

    def name(self, column: int) -> str:
        """Returns what a flag calls a column: its header, or else its number."""
        header = self.headers[column]
        is_clear = header and header != "none" and self.headers.count(header) == 1
        return header if is_clear else str(column + 1)


def of_rows(
    path: str, headers: list[str], rows: Iterable[tuple[int, Sequence[str]]], **details: Any
) -> Sheet:
    """`rows` has each row's number and its cells. `details` are fields of `Sheet`."""
    fields = [pa.field(str(column), pa.string()) for column in range(len(headers))]
    schema = pa.schema([pa.field("line", pa.int32()), *fields])
    found = table.from_rows(((line, *cells) for line, cells in rows), schema)
    return Sheet(path, headers, found.columns[1:], table.to_numpy(found["line"]), **details)


def of_records(path: str, records: Iterable[Record], unit: str = "row", **details: Any) -> Sheet:
    """From JSON's or pyarrow's values. A nested key becomes a header such as `meta.patient`."""
    flat_records = [_cells(record) for record in records]
    headers = list(dict.fromkeys(header for record in flat_records for header in record))
    num_values = sum(map(len, flat_records))
    if len(flat_records) * len(headers) > max(10**5, _MAX_CELLS_PER_VALUE * num_values):
        raise UserError(
            f"{path} has {len(headers):,} different keys, and each {unit} has under 1 in "
            f"{_MAX_CELLS_PER_VALUE} of them, which is the limit. Write labels as values, such as "
            '{"file": "1.jpg", "label": "cat"}.',
            code="too_many_columns",
        )
    rows = ([record.get(header, "") for header in headers] for record in flat_records)
    return of_rows(path, headers, enumerate(rows, 1), unit=unit, **details)


def with_nested_columns(sheet: Sheet) -> Sheet:
    """Adds a column for each key of the JSON objects in cells, as VIA and Labelbox write them."""
    headers = list(sheet.headers)
    columns = list(sheet.columns)
    for position, column in enumerate(sheet.columns):
        # Not only the first cell: Labelbox writes `Skip` for an image that was passed over.
        sample = itertools.islice(filter(None, table.values(column)), 100)
        if not any(re.match(r'\[?\s*\{\s*["}]', cell) for cell in sample):
            continue
        cells, positions = table.encode(column)
        nested = of_records(sheet.path, ({sheet.name(position): _parsed(x)} for x in cells))
        for header, values in zip(nested.headers, nested.columns, strict=True):
            if header != sheet.name(position):
                headers.append(header)
                columns.append(values.take(positions))
    return dataclasses.replace(sheet, headers=headers, columns=columns)


@functools.lru_cache(4096)
def role(header: str) -> str | None:
    """Returns what a column with this header usually holds."""
    for name, pattern in _ROLE_BY_HEADER.items():
        if re.fullmatch(pattern, letters(header)):
            return name
    return None


def is_answer(header: str) -> bool:
    """Whether it is the text of an answer to one of Labelbox's questions."""
    return bool(re.search(r"[._]answers?\.(name|title)$", header))


def letters(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def _parsed(cell: str) -> Any:
    try:
        value = json.loads(cell, strict=False)  # A cell may hold a line break.
    except (ValueError, RecursionError):
        return None
    is_list_of_labels = isinstance(value, dict) and list(value) == ["choices"]  # Label Studio's.
    return None if is_list_of_labels else value


def _cells(record: Record) -> dict[str, str]:
    found = collections.defaultdict(list)
    for key, value in record.items():
        for header, leaf in _leaves(str(key), value):
            found[header].append(leaf)
    cells = {header: _cell(x[0] if len(x) == 1 else x) for header, x in found.items()}
    for header, leaves in found.items():
        # Such a question takes one answer, so several come from annotators who disagree.
        if len(leaves) > 1 and _ONE_ANSWER.search(header):
            cells[header] = _cell(leaves[0]) if leaves.count(leaves[0]) == len(leaves) else ""
    return cells


def _leaves(header: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the values below nested keys. The objects of a list share their headers."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(f"{header}.{key}", inner)
    elif isinstance(value, list) and value and all(isinstance(x, Mapping) for x in value):
        for item in value:
            question = _question(item)
            yield from _leaves(f"{header}.{question}" if question else header, item)
    else:
        yield header, value


def _question(item: Record) -> str | None:
    """Labelling tools list their questions as objects with a name and an answer. Each question
    needs a column of its own, or the answers to several would become one image's labels."""
    has_answer = any("answer" in key for key in item)
    return (item.get("name") or item.get("title")) if has_answer else None


def _cell(value: Any) -> str:
    """A list stands for exactly those labels."""
    if not isinstance(value, list | tuple):
        return _text(value)
    if any(isinstance(item, list | tuple | Mapping) for item in value):
        return json.dumps(value, default=str)
    texts = list(filter(None, map(_text, value)))
    return repr(texts) if texts or not value else ""


def _text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # pandas makes floats of a column of integers that has blanks.
    return tidy(str(value))
