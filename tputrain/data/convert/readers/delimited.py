"""Finds the table in delimited text: its delimiter, its header and its rows.

People type such files, with titles above the header, ragged rows and spaces before quotes. The
`csv` module takes all of these and counts lines for messages, which pyarrow's CSV reader does not.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from hparams.errors import UserError
from tputrain.data.class_names import tidy
from tputrain.data.convert.labels import columns, sheet
from tputrain.data.convert.labels.file_index import FileIndex
from tputrain.data.convert.labels.sheet import Sheet, role
from tputrain.data.images import has_image_name

DELIMITERS = (",", ";", "\t", "|", " ")
_SAMPLE_LINES = 2000


class Row(NamedTuple):
    line: int
    cells: list[str]


def find(text: str, path: str, index: FileIndex) -> Sheet | None:
    """Returns None if the text is not a table of these images. They give its shape away."""
    sample = "".join(itertools.islice(lines(text), _SAMPLE_LINES))
    shape = _shape(sample, path, index) or _shape(text, path, index)
    if shape is None:
        return None
    delimiter, column = shape
    if delimiter == " ":  # Here a comment's sign would make a column of its own.
        text = re.sub("(?m)^# +", "#", text)
    return _Parser(text, path, delimiter, column, index).sheet()


def lines(text: str) -> Iterator[str]:
    """Yields the lines with their ends. `io.StringIO` would copy the text, at 4 bytes a letter."""
    return (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))


def single_column(text: str) -> Iterator[Row]:
    """Yields each line that is not blank as a row of one cell."""
    for number, line in enumerate(lines(text), 1):
        cell = re.sub(r'^"(.*)"$', r"\1", tidy(line))
        if cell:
            yield Row(number, [cell])


def rows(text: str, delimiter: str, path: str) -> Iterator[Row]:
    """Yields the rows that are not blank, without their empty last cells."""
    reader = csv.reader(lines(text), delimiter=delimiter, skipinitialspace=True)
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
        raise UserError(
            f"{path}, line {line}: {error}. Is a closing quote missing?", code="unclosed_quote"
        ) from None


def _shape(text: str, path: str, index: FileIndex) -> tuple[str, int] | None:
    """Returns the delimiter and the column with which the most different images are named."""
    scores: dict[tuple[str, int], tuple] = {}
    for delimiter in DELIMITERS:
        if delimiter == " " and scores:  # A last resort, since names and labels hold spaces too.
            break
        cells = (row.cells for row in rows(text, delimiter, path) if len(row.cells) > 1)
        for column, score in columns.file_evidence(cells, index).items():
            scores[delimiter, column] = score
    return max(scores, key=scores.__getitem__, default=None)


class _Parser:
    def __init__(self, text: str, path: str, delimiter: str, column: int, index: FileIndex) -> None:
        self._text = text
        self._path = path
        self._delimiter = delimiter
        self._column = column  # That of the files.
        self._index = index

    def sheet(self) -> Sheet:
        headers, first_line = self._header()
        if self._lacks_first_header(headers, first_line):
            headers = ["", *headers]
        has_spaced_labels = False
        if not headers:
            widths = {len(row.cells) for row in self._data(first_line)}
            # In `1.jpg Cessna 172`, all after the file is one label.
            is_ragged = self._delimiter == " " and len(widths - {1}) > 1
            has_spaced_labels = is_ragged and self._column == 0
            headers = [""] * (2 if has_spaced_labels else max(widths))

        def padded() -> Iterator[Row]:
            for line, cells in self._data(first_line):
                if has_spaced_labels:
                    cells = [cells[0], " ".join(cells[1:])]
                if len(cells) > len(headers):
                    raise UserError(
                        f"{self._path}, line {line}: this row does not fit the {len(headers)} "
                        f"columns. Put a cell that holds {self._delimiter!r} between two double "
                        "quotes.",
                        code="malformed_row",
                    )
                if cells != headers:  # Joined files repeat their header.
                    yield Row(line, cells + [""] * (len(headers) - len(cells)))

        return sheet.of_rows(
            self._path, headers, padded(), delimiter=self._delimiter, file_column=self._column
        )

    def _lacks_first_header(self, headers: list[str], first_line: int) -> bool:
        """R and CelebA give the column of the files no header, so every row is one longer."""
        if len(headers) < 2 or self._column != 0 or role(headers[0]) == "file":
            return False
        return all(len(row.cells) == len(headers) + 1 for row in self._data(first_line))

    def _header(self) -> tuple[list[str], int]:
        """Returns the headers, if there are any, and the line on which the data starts."""
        above = []
        for first in rows(self._text, self._delimiter, self._path):
            if self._names_image(first) and not self._is_comment(first):
                break
            above.append(first)
        width = len(first.cells)
        candidates = [row for row in above if self._may_be_header(row, width)]

        def score(row: Row) -> tuple[int, int]:
            num_known = sum(bool(role(cell)) for cell in _uncommented(row))
            return num_known, -row.line if self._is_comment(row) else row.line

        best = max(candidates, key=score, default=None)
        if best and score(best)[0]:  # Rows between it and the first known image are data too.
            return _uncommented(best), best.line + 1
        if candidates and candidates[-1] is above[-1]:
            lacking = width - len(above[-1].cells)
            is_even = all(len(row.cells) == width for row in self._data(first.line))
            if lacking <= 0 or (lacking == 1 and self._column == 0 and is_even):
                return _uncommented(above[-1]), first.line
        return [], first.line

    def _data(self, first_line: int) -> Iterator[Row]:
        every_row = rows(self._text, self._delimiter, self._path)
        return (row for row in every_row if row.line >= first_line and not self._is_comment(row))

    def _file_cell(self, row: Row) -> str:
        return row.cells[self._column] if len(row.cells) > self._column else ""

    def _names_image(self, row: Row) -> bool:
        cell = self._file_cell(row)
        return len(row.cells) > 1 and (has_image_name(cell) or self._index.has(cell))

    def _is_comment(self, row: Row) -> bool:
        return row.cells[0].startswith("#") and not self._index.has(self._file_cell(row))

    def _may_be_header(self, row: Row, width: int) -> bool:
        """A header may be written as a comment, but most comments are prose."""
        cells = _uncommented(row)
        if len(cells) < 2:
            return False
        if not self._is_comment(row) or len(cells) == width:
            return True
        return len(cells) > width and role(cells[self._column]) == "file"


def _uncommented(row: Row) -> list[str]:
    """Returns a header row's cells, without the `#` that NumPy writes first: `# file,label`.

    A first cell of only `#`, as in `#,file,label`, is a column's name, and is kept.
    """
    first, *rest = row.cells
    return [first.lstrip("# ") or first, *rest]
