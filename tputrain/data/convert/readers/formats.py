"""Chooses the reader for a label file or a data set. The first that knows the format reads it."""

from __future__ import annotations

import dataclasses

from hparams.errors import UserError, abbreviate
from tputrain.data.convert.labels import sheet, split_cells
from tputrain.data.convert.labels.sheet import Sheet
from tputrain.data.convert.readers import (
    cifar,
    cvat,
    delimited,
    idx,
    json_labels,
    label_list,
    label_studio,
    npz,
    parquet,
    vertex_ai,
    webdataset,
    workbook,
)
from tputrain.data.convert.readers.sources import DataSet, LabelFile
from tputrain.data.convert.table import Listing

LABEL_SUFFIXES = (
    ".csv",
    ".tsv",
    ".txt",
    ".lst",
    ".list",
    ".labels",
    cvat.SUFFIX,
    parquet.SUFFIX,
    *json_labels.SUFFIXES,
    *workbook.SUFFIXES,
)


def array_set(source: DataSet) -> Listing | None:
    return cifar.read(source) or idx.read(source) or npz.read(source)


def embedded_set(source: DataSet) -> Sheet | None:
    """Reads shards that hold both the images and their labels."""
    found = parquet.read(source)
    return webdataset.read(source) if found is None else found


def label_sheets(source: LabelFile) -> list[Sheet]:
    """Reads a --labels. Only a workbook has several sheets."""
    sheets = _of_workbook(source) or [_label_sheet(source)]
    return [dataclasses.replace(each, folder=source.folder) for each in sheets]


def file_sheet(source: LabelFile) -> Sheet:
    """Reads a list of images that need not have labels, such as a --split_list."""
    found: Sheet | None = None
    if json_labels.is_json(source):
        found = json_labels.file_sheet(source)
    else:
        lines = (cells[0] for _, cells in delimited.single_column(source.text))
        are_images = [source.images.has(line, source.folder) for line in lines]
        if 2 * sum(are_images) < len(are_images):
            found = delimited.find(source.text, source.path, source.images)
    if found is None:
        rows = delimited.single_column(source.text)
        found = sheet.of_rows(source.path, [""], rows, file_column=0)
    return dataclasses.replace(found, folder=source.folder)


def _label_sheet(source: LabelFile) -> Sheet:
    readers = (parquet.read_labels, label_list.read_array, cvat.read, json_labels.read)
    for read in (*readers, vertex_ai.read_csv):
        found = read(source)
        if found is not None:
            return found
    found = delimited.find(source.text, source.path, source.images)
    if found is None:
        return label_list.read_lines(source)
    return label_studio.from_csv(source, found) or sheet.with_nested_columns(found)


def _of_workbook(source: LabelFile) -> list[Sheet]:
    """Returns the sheets that name images. If there are several, each must be a split's."""
    if not workbook.is_workbook(source.file):
        return []
    sheets = {}
    for name, text in workbook.sheets_as_text(source.file, source.path).items():
        found = delimited.find(text, f"{source.path}, sheet {name}", source.images)
        if found is not None:
            sheets[name] = dataclasses.replace(sheet.with_nested_columns(found), unit="row")
    if len(sheets) < 2:
        return list(sheets.values())
    if not all(map(split_cells.split_in, sheets)):
        raise UserError(
            f"Several sheets of {source.path} name images: {abbreviate(list(sheets))}. Name each "
            "for its split, or save the one that is meant as a file of its own.",
            code="several_sheets",
        )
    return [dataclasses.replace(x, split=split_cells.split_in(name)) for name, x in sheets.items()]
