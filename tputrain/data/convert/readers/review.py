"""The CSV files of a review, as `audit` writes them and spreadsheets save them again."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping

from hparams.errors import UserError
from tputrain.data import outputs, spreadsheet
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


def digest_in(row: Mapping[str, str]) -> str:
    """A spreadsheet mangles a digest that looks like a number. The name must then do."""
    cell = row.get("pixel_digest", "")
    return cell if re.fullmatch("[0-9a-f]{16}", cell) and not cell.isdecimal() else ""


def all_cells(text: str, path: str) -> tuple[list[str], list[dict[str, str]]]:
    """Returns the columns and the rows of a file that is to be written again.

    Unlike `rows`, it keeps every cell, and the headers of the user's own columns as they are.
    """
    for delimiter in delimited.DELIMITERS:
        lines = (row.cells for row in delimited.rows(text, delimiter, path))
        header = next(filter(_is_header, lines), None)
        if header:
            break
    else:
        raise UserError(
            f"{path} has no header with `file`, and `label` or `exclude`, so its decisions cannot "
            "be kept. Restore the header, or write somewhere else.",
            code="would_overwrite",
        )

    body = [cells for cells in lines if not _is_header(cells)]  # Joined files repeat their header.
    columns = _column_names(header, width=max(map(len, [header, *body])))
    cells_by_column = [
        dict(itertools.zip_longest(columns, map(spreadsheet.unescaped, cells), fillvalue=""))
        for cells in body
    ]
    return columns, cells_by_column


def _is_header(cells: list[str]) -> bool:
    names = {cell.lower() for cell in cells}
    return "file" in names and bool(names & {"label", "exclude"})


def _column_names(header: list[str], width: int) -> list[str]:
    """A column without a header, or with a repeated one, is named after its position."""
    names: list[str] = []
    for number, cell in itertools.zip_longest(range(1, width + 1), header):
        name = cell or ""
        if name.lower() in (*outputs.CORRECTION_COLUMNS, "split", "ignore_folders"):
            name = name.lower()
        if not name or name in names:
            name = f"{name or 'column'}_{number}"
        names.append(name)
    return names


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
