"""Excel's .xlsx workbooks."""

from __future__ import annotations

import csv
import io
import warnings
import zipfile
from typing import Any

from hparams.errors import UserError
from tputrain.data.convert import archives
from tputrain.data.files import File

SUFFIXES = (".xlsx", ".xlsm")
_OTHER_SUFFIXES = (".xls", ".ods", ".numbers")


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
    for row in sheet.iter_rows(values_only=True):
        cells = ["" if value is None else str(value).replace("\n", " ") for value in row]
        while cells and not cells[-1]:
            cells.pop()
        writer.writerow(cells)
    return text.getvalue()
