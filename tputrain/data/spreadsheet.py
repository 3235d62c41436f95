"""Writes CSV files that a spreadsheet opens with users' text intact."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tpu_utils import storage


def write(path: str, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """A value that is missing or None leaves its cell empty."""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows({column: _inert(value) for column, value in row.items()} for row in rows)
    # The byte order mark is what makes spreadsheets read the file as UTF-8.
    storage.write_bytes(storage.absolute(path), text.getvalue().encode("utf-8-sig"))


def _inert(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value
