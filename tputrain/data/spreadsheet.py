"""Writes CSV files that are safe to open in a spreadsheet.

A spreadsheet runs a cell that starts with `=`, `+`, `-` or `@` as a formula. File and class names
can start so too. Such cells are escaped with a leading apostrophe.
"""

import collections
import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tpu_utils import storage

MAX_PROBABILITY_COLUMNS = 100


def write(path: str, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    storage.write_bytes(storage.absolute(path), content(columns, rows))


def content(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> bytes:
    """Returns the bytes of a CSV file. A value that is missing or None gives an empty cell."""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    for row in rows:
        writer.writerow({column: _escape(value) for column, value in row.items()})
    # Without the byte order mark, spreadsheets do not read the file as UTF-8.
    return text.getvalue().encode("utf-8-sig")


def probability_columns(class_names: Sequence[str]) -> list[str]:
    """Returns a header for each class's probability, or none if there are too many classes."""
    if len(class_names) > MAX_PROBABILITY_COLUMNS:
        return []
    counts = collections.Counter(class_names)
    return [
        f"probability_{name}" if counts[name] == 1 else f"probability_{name} ({class_id})"
        for class_id, name in enumerate(class_names)
    ]


def _escape(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and _looks_like_formula(value):
        return f"'{value}"
    return value


def unescaped(cell: str) -> str:
    """Removes the apostrophe that `write` added. Spreadsheets keep it when they save the file."""
    if cell.startswith("'") and _looks_like_formula(cell[1:]):
        return cell[1:]
    return cell


def _looks_like_formula(text: str) -> bool:
    # Text such as '=1 is escaped too. Otherwise `unescaped` could not tell it from an escaped =1.
    return text.lstrip("'").lstrip().startswith(("=", "+", "-", "@"))
