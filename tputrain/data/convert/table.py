"""Finds the table in a label file: its delimiter, its header and what each column is for."""

from __future__ import annotations

import csv
import io
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hparams.errors import UserError, abbreviate
from input_pipeline.split_names import split_named
from tputrain.data.class_names import tidy
from tputrain.data.convert.classes import as_number
from tputrain.data.convert.file_index import FileIndex
from tputrain.data.images import has_image_name

_log = logging.getLogger(__name__)
_DELIMITERS = (",", ";", "\t", "|", " ")
_HEADERS = {  # Matched against a header's letters and digits, in lower case.
    "file": r"(image|img|photo|picture|file)+s?(name|path|id)?|path|f?name|id",
    "label": r"(class)?(labels?|tags?)(name|id|index|\d+)?|targets?|synset"
    r"|(class(es)?|category|categories)(name|id)?",
    "weight": r"(sample)?weights?",
    "group": r"group(id|name)?",
    "split": r"split|subset|set",
}
_SAMPLE_LINES = 2000


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    rows: list[Row]  # The data, each as wide as the table.
    file: int
    labels: list[int]
    optional: dict[str, int]  # The weight, group and split columns that it has.
    plural: bool  # The header says that a cell may hold several labels.
    class_titles: list[str]  # If each label column is one class's, and holds a 0 or a 1.
    delimiter: str


def role(header: str) -> str | None:
    letters = re.sub(r"[\W_]", "", header.lower())
    return next((name for name, form in _HEADERS.items() if re.fullmatch(form, letters)), None)


def find(text: str, path: str, index: FileIndex) -> Table | None:
    """None if the text is not a table of these images. They are what gives its shape away."""
    sample = "\n".join(text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES])
    delimiter, file_column = _shape(sample, path, index) or _shape(text, path, index) or ("", 0)
    if not delimiter:
        return None
    rows = list(_rows(text, delimiter, path))
    header, rows = _split_off_header(rows, file_column, index)
    width = len((header or rows[0]).cells)
    for line, cells in rows:
        if header and len(cells) > width:
            raise UserError(
                f"{path}, line {line}: this row does not fit the {width} columns. Put a cell that "
                f"holds {delimiter!r} between two double quotes."
            )
    width = max(width, *(len(row.cells) for row in rows))
    titles = [*(header.cells if header else []), *[""] * width][:width]
    rows = [
        Row(line, cells + [""] * (width - len(cells))) for line, cells in rows if cells != titles
    ]
    return _with_columns(rows, titles, file_column, path, index, delimiter)


def _rows(text: str, delimiter: str, path: str) -> Iterator[Row]:
    """The rows that are not blank, without their empty last cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            cells = [tidy(cell) for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Is a closing quote missing?") from None


def _shape(text: str, path: str, index: FileIndex) -> tuple[str, int] | None:
    """The delimiter and the column with which the most different images are named."""
    named: dict[tuple[str, int], set[str]] = {}
    titled: dict[tuple[str, int], int] = {}
    for delimiter in _DELIMITERS:
        if delimiter == " " and named:  # A last resort, since names and labels hold spaces too.
            break
        for _, cells in _rows(text, delimiter, path):
            for column, cell in enumerate(cells if len(cells) > 1 else ()):
                if index.find(cell):
                    named.setdefault((delimiter, column), set()).add(cell)
                elif role(cell) == "file":
                    titled[delimiter, column] = 1 if cell.lower() == "id" else 2

    def evidence(shape: tuple[str, int]) -> tuple[int, int, int]:
        # With images called 1.jpg, 2.jpg and so on, row numbers and class ids fit too.
        return sum(map(has_image_name, named[shape])), titled.get(shape, 0), len(named[shape])

    return max(named, key=evidence, default=None)


def _split_off_header(
    rows: list[Row], column: int, index: FileIndex
) -> tuple[Row | None, list[Row]]:
    """Drops any title. Rows between the header and the first known image are still data."""

    def is_data(row: Row) -> bool:
        cell = row.cells[column] if len(row.cells) > max(column, 1) else ""
        return bool(cell) and bool(index.find(cell) or has_image_name(cell))

    first = next(at for at, row in enumerate(rows) if is_data(row))
    known = [
        sum(bool(role(cell)) for cell in row.cells if len(row.cells) > 1) for row in rows[:first]
    ]
    if any(known):
        at = max(range(first), key=lambda at: (known[at], at))
        return rows[at], rows[at + 1 :]
    if first and len(rows[first - 1].cells) >= len(rows[first].cells):
        return rows[first - 1], rows[first:]
    return None, rows[first:]


def _with_columns(
    rows: list[Row],
    titles: list[str],
    file_column: int,
    path: str,
    index: FileIndex,
    delimiter: str,
) -> Table:
    # Rows of units or totals say nothing of what a column holds.
    data = [row.cells for row in rows if index.find(row.cells[file_column])]
    columns = {c: [cells[c] for cells in data] for c in range(len(titles)) if c != file_column}
    filled = {
        column: cells
        for column, cells in columns.items()
        if any(cells) and not (any(titles) and not titles[column] and _counts_rows(cells))
    }
    labels = _label_columns(filled, titles)
    class_titles = []
    if not labels and len(marks := _mark_columns(filled, titles)) > 1:
        labels, class_titles = marks, [titles[column] for column in marks]
    if not labels:
        line = max(rows, key=lambda row: sum(map(bool, row.cells))).line
        raise UserError(
            f"{path}, line {line}: cannot tell which column holds the labels. Put a header above "
            "the rows, with one column called `label`; others may be file, weight, group and split."
        )
    others = [column for column in filled if column not in labels]
    optional = {
        name: column
        for column in others
        if (name := role(titles[column])) in ("weight", "group", "split")
    }
    unused = {c: titles[c] or f"column {c + 1}" for c in others if c not in optional.values()}
    if unused:
        _log.info("Not using these columns of %s: %s.", path, abbreviate(list(unused.values())))
    for column, name in unused.items():
        if "split" not in optional and all(map(split_named, set(filled[column]))):
            _log.warning("%s names splits in %s. To keep them, title it `split`.", path, name)
    plural = titles[labels[0]].lower() in ("labels", "tags", "classes", "categories", "targets")
    return Table(rows, file_column, labels, optional, plural, class_titles, delimiter)


def _counts_rows(cells: list[str]) -> bool:
    """As the index does that pandas writes, also after some rows have been dropped or moved."""
    return all(cell.isdecimal() for cell in cells) and len(set(cells)) == len(cells)


def _label_columns(filled: dict[int, list[str]], titles: list[str]) -> list[int]:
    titled = [column for column in filled if role(titles[column]) == "label"]
    if len(titled) == 1 or titled and all(titles[column][-1].isdigit() for column in titled):
        return titled
    if titled:
        plain = [column for column in titled if titles[column].lower() in ("label", "labels")]
        # Of `class_id` and `class_name`, the names, if the two say the same.
        worded = [column for column in titled if None in map(as_number, set(filled[column]))]
        combinations = set(zip(*map(filled.__getitem__, titled), strict=True))
        agree = all(len(set(filled[column])) == len(combinations) for column in titled)
        return plain if len(plain) == 1 else worded if len(worded) == 1 and agree else []
    # A label column that was left empty must not hand its part to another.
    if empty := [column for column, title in enumerate(titles) if role(title) == "label"]:
        return empty[:1]
    free = [column for column in filled if not role(titles[column])]
    if len(filled) == 1:  # Such as `group`, which may well be a class.
        free = [column for column in filled if role(titles[column]) not in ("split", "weight")]
    return free if len(free) == 1 else []


def _mark_columns(filled: dict[int, list[str]], titles: list[str]) -> list[int]:
    free = [column for column in filled if titles[column] and not role(titles[column])]
    cells = {cell for column in free for cell in filled[column] if cell}
    return free if set(map(as_number, cells)) <= {0, 1} else []
