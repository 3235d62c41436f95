"""The CSV files of a review, as `audit` writes them and spreadsheets save them again."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

from hparams.errors import UserError
from tputrain.data import spreadsheet
from tputrain.data.convert.readers import delimited

_MAX_TITLE_ROWS = 20


def rows(text: str, path: str, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row's line, and its cells by header. It has `file`, and some of `wanted`."""
    for delimiter in delimited.DELIMITERS:
        remaining = delimited.rows(text, delimiter, path)
        for _, cells in itertools.islice(remaining, _MAX_TITLE_ROWS):
            headers = [cell.lower() for cell in cells]
            if "file" in headers and any(header in headers for header in wanted):
                return _by_header(remaining, headers, path)
    others = " or ".join(f"`{header}`" for header in wanted)
    raise UserError(f"{path} needs a header with `file` and {others}.", code="missing_column")


def _by_header(
    remaining: Iterator[delimited.Row], headers: list[str], path: str
) -> Iterator[tuple[int, dict[str, str]]]:
    for line, cells in remaining:
        if len(cells) > len(headers):
            raise UserError(
                f"{path}, line {line}: this row has more cells than the header.",
                code="malformed_row",
            )
        row = dict(itertools.zip_longest(headers, map(spreadsheet.unescaped, cells), fillvalue=""))
        if row["file"] and row["file"].lower() != "file":  # Joined files repeat their header.
            yield line, row
