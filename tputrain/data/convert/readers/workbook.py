"""Excel's .xlsx workbooks."""

from __future__ import annotations

import csv
import io
import re
import warnings
import zipfile
from typing import Any

from hparams.errors import UserError
from tputrain.data.convert import archives
from tputrain.data.files import File

SUFFIXES = (".xlsx", ".xlsm")
_OTHER_SUFFIXES = (".xls", ".ods", ".numbers")
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)""")


def is_workbook(file: File) -> bool:
    return file.name.lower().endswith((*SUFFIXES, *_OTHER_SUFFIXES))


def sheets_as_text(file: File, path: str) -> dict[str, str]:
    """Returns each visible sheet that is not empty as tab-separated text, a line to a row.

    People lay sheets out as they do CSV files, with titles and blank rows, so one reader will do.
    """
    import openpyxl

    content = io.BytesIO(file.read())
    texts = {}
    try:
        with zipfile.ZipFile(content) as archive:
            archives.check_expansion(file, sum(entry.file_size for entry in archive.infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and other features that we never read.
            book = openpyxl.load_workbook(content, read_only=True, data_only=True)
            for sheet in book.worksheets:
                if sheet.sheet_state == "visible":
                    texts[sheet.title] = _text(sheet)
    except UserError:
        raise
    except Exception as error:  # The library's errors are of every kind.
        raise UserError(
            f"{path} cannot be read as an .xlsx workbook ({error}). Save it as .xlsx or as CSV.",
            code="damaged_input",
        ) from None
    return {name: text for name, text in texts.items() if text.strip('\t\n"')}


def _text(sheet: Any) -> str:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    merged = _merged_rows(sheet)
    above: dict[int, tuple[str, int]] = {}  # A column's merged cell, and its last row.
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = ["" if value is None else str(value).replace("\n", " ") for value in row]
        for column, last in merged.get(number, []):
            if column < len(cells):
                above[column] = (cells[column], last)
        above = {column: x for column, x in above.items() if number <= x[1]}
        if any(cells):
            for column, (cell, _) in above.items():
                cells += [""] * (column + 1 - len(cells))
                cells[column] = cell
        while cells and not cells[-1]:
            cells.pop()
        writer.writerow(cells)
    return text.getvalue()


def _merged_rows(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """For each row where merged cells start, their columns and last rows.

    Only the first row holds such a cell's value. openpyxl leaves the ranges out when it streams.
    """
    from openpyxl.utils import column_index_from_string

    merged: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as source:
        for letters, first, last in _MERGED.findall(source.read()):
            column = column_index_from_string(letters.decode()) - 1
            merged.setdefault(int(first), []).append((column, int(last)))
    return merged
