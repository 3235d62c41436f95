"""Finds the table in delimited text: its delimiter, its header and its rows.

People type such files, with titles above the header, ragged rows and spaces before quotes. The
`csv` module takes all of these and counts lines for messages, which pyarrow's CSV reader does not.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from hparams.errors import UserError
from tputrain.data.class_names import tidy
from tputrain.data.convert import columns
from tputrain.data.convert.file_index import FileIndex
from tputrain.data.convert.table import Row, Rows, Table, role
from tputrain.data.images import has_image_name

DELIMITERS = (",", ";", "\t", "|", " ")
_SAMPLE_LINES = 2000


def find(text: str, path: str, index: FileIndex) -> Table | None:
    """None if the text is not a table of these images. They are what gives its shape away."""
    sample = "".join(itertools.islice(lines(text), _SAMPLE_LINES))
    delimiter, column = _shape(sample, path, index) or _shape(text, path, index) or ("", 0)
    if not delimiter:
        return None
    if delimiter == " ":  # Here a comment's sign would make a column of its own.
        text = re.sub("(?m)^# +", "#", text)
    header, data = _split_off_header(Rows(rows(text, delimiter, path)), column, index)
    titles = header.cells if header else []
    widths = {len(row.cells) for row in data()}
    # As in `1.jpg Cessna 172`.
    is_rest_one = delimiter == " " and len(widths - {1}) > 1 and not (titles or column)
    # R and CelebA give the first column no title.
    is_short = len(titles) > 1 and widths == {len(titles) + 1}
    if is_short and column == 0 and role(titles[0]) != "file":
        titles = ["", *titles]
    width = 2 if is_rest_one else max(len(titles), *widths)
    if header and width > len(titles):
        line = next(row.line for row in data() if len(row.cells) > len(titles))
        raise UserError(
            f"{path}, line {line}: this row does not fit the {len(titles)} columns. Put a "
            f"cell that holds {delimiter!r} between two double quotes.",
            code="malformed_row",
        )
    titles, padded = [*titles, *[""] * width][:width], Rows()
    for line, cells, _, _ in data():
        if is_rest_one:
            cells = [cells[0], " ".join(cells[1:])]
        if cells != titles:
            padded.append(Row(line, cells + [""] * (width - len(cells))))
    return Table(path, titles, padded, column, delimiter)


def lines(text: str) -> Iterator[str]:
    """One by one, with their ends. `io.StringIO` would copy the text, at four bytes a letter."""
    return (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, tidied."""
    return ((number, tidy(line)) for number, line in enumerate(lines(text), 1) if line.strip())


def rows(text: str, delimiter: str, path: str) -> Iterator[Row]:
    """The rows that are not blank, without their empty last cells."""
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
    """The delimiter and the column with which the most different images are named."""
    found: dict[tuple[str, int], tuple] = {}
    for delimiter in DELIMITERS:
        if delimiter == " " and found:  # A last resort, since names and labels hold spaces too.
            break
        cells = (row.cells for row in rows(text, delimiter, path) if len(row.cells) > 1)
        found |= {(delimiter, c): x for c, x in columns.file_evidence(cells, index).items()}
    return max(found, key=found.__getitem__, default=None)


def _split_off_header(
    every: Sequence[Row], column: int, index: FileIndex
) -> tuple[Row | None, Callable[[], Iterator[Row]]]:
    """Drops titles and comments. Rows between the header and the first known image are data."""

    def is_data(row: Row) -> bool:
        cell = row.cells[column] if len(row.cells) > max(column, 1) else ""
        return bool(cell) and (has_image_name(cell) or index.has(cell))

    def is_comment(row: Row) -> bool:
        cells = row.cells
        return cells[0].startswith("#") and not (len(cells) > column and index.has(cells[column]))

    def data_from(at: int) -> Callable[[], Iterator[Row]]:
        return lambda: itertools.filterfalse(is_comment, itertools.islice(every, at, None))

    first = next(at for at, row in enumerate(every) if is_data(row) and not is_comment(row))
    width = len(every[first].cells)
    above = {at: _uncommented(row) for at, row in enumerate(every[:first])}
    known = {
        at: sum(bool(role(cell)) for cell in row.cells)
        for at, row in above.items()
        # A header may be written as a comment, but most comments are prose.
        if len(row.cells) > 1 and (not is_comment(every[at]) or _may_title(row, width, column))
    }
    if any(known.values()):
        at = max(known, key=lambda at: (known[at], -at if is_comment(every[at]) else at))
        return above[at], data_from(at + 1)
    if first - 1 in known:
        lacking = width - len(above[first - 1].cells)
        is_even = all(len(row.cells) == width for row in data_from(first)())
        if lacking <= 0 or (lacking == 1 and column == 0 and is_even):
            return above[first - 1], data_from(first)
    return None, data_from(first)


def _may_title(comment: Row, width: int, column: int) -> bool:
    cells = comment.cells
    return len(cells) == width or (len(cells) > width and role(cells[column]) == "file")


def _uncommented(row: Row) -> Row:
    """`# file,label`, as NumPy writes a header. In `#,file,label` the sign is a title."""
    first, *rest = row.cells
    return Row(row.line, [first.lstrip("# ") or first, *rest])
