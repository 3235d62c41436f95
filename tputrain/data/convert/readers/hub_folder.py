"""Images with a `metadata.jsonl` beside them, as the Hugging Face Hub's ImageFolder takes them."""

from __future__ import annotations

import dataclasses
import posixpath

from tputrain.data.convert.labels import folder_names, sheet
from tputrain.data.convert.labels.sheet import Sheet, role
from tputrain.data.convert.readers import json_text, parquet
from tputrain.data.convert.readers.sources import DataSet, text_of
from tputrain.data.files import File

_NAMES = ("metadata.jsonl", "metadata.parquet")


def read(source: DataSet) -> list[Sheet]:
    """Metadata with no column of labels, or beside class folders, is only read as --labels."""
    found = [file for file in source.files if posixpath.basename(file.name) in _NAMES]
    if not found or source.request.labels or source.has_other_labels():
        return []
    sheets = []
    for file in found:
        metadata = _sheet(file, source)
        if source.request.label_column or "label" in map(role, metadata.headers):
            folder = posixpath.dirname(file.name)
            split = source.input.split or folder_names.split_of(file.name)
            sheets.append(dataclasses.replace(metadata, folder=folder, split=split))
    if all(each.split for each in sheets):
        return sheets
    return [dataclasses.replace(each, split=None) for each in sheets]


def _sheet(file: File, source: DataSet) -> Sheet:
    if file.name.endswith(parquet.SUFFIX):
        return parquet.label_sheet(file, file.name)
    json_text.check_size(file.size, file.name)
    values = json_text.values(text_of(file, file.name, source.request.encoding), file.name)
    if len(values) == 1 and isinstance(values[0], list):  # Written as one list, not as lines.
        values = values[0]
    records = (value if isinstance(value, dict) else {} for value in values)
    return sheet.of_records(file.name, records, "entry")
