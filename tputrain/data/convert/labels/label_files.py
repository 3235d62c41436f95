"""Labels the images by the files of --labels."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import UserError
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.convert import table
from tputrain.data.convert.inputs import Inputs, with_split
from tputrain.data.convert.labels import folder_names, join, paths, rows, split_cells
from tputrain.data.convert.labels.file_index import FileIndex
from tputrain.data.convert.labels.sheet import Sheet
from tputrain.data.convert.readers import delimited, formats
from tputrain.data.convert.readers.sources import LabelFile, text_of
from tputrain.data.convert.table import Listing


def read(opened: Inputs, request: Convert, names: Collection[str]) -> Listing:
    """`names` are those of --class_names."""
    index = index_of(opened.images["file"], opened, request)
    given = [with_split(value) for value in dict.fromkeys(as_list(request.labels))]
    files = [opened.file(path) for _, path in given]
    # Only beside other labels does a name such as val.csv make a split of a whole file.
    splits = [split_cells.split_of_file(file.name) for file in files]
    if len(set(splits)) < 2 and not request.class_from:
        splits = [split_cells.split_of_file(path) for _, path in given]
        if len(set(splits)) < 2:
            splits = [None] * len(splits)
    sheets = []
    for (stated, path), file, split in zip(given, files, splits, strict=True):
        for sheet in formats.label_sheets(LabelFile(path, file, request, index)):
            sheets.append(dataclasses.replace(sheet, split=stated or sheet.split or split))
    return of_sheets(sheets, index, opened, request, names)


def of_sheets(
    sheets: Sequence[Sheet],
    index: FileIndex,
    opened: Inputs,
    request: Convert,
    names: Collection[str],
) -> Listing:
    """Joins sheets to the input's images, or to those that they hold themselves."""
    parts = []
    held_images: list[pa.Table] = []
    for sheet in sheets:
        table.release_memory()
        part = rows.read(sheet, index, request, names)
        if not any(table.distinct(part.table["labels"].filter(part.table["is_wanted"]))):
            raise UserError(
                f"{sheet.path} gives no image a label. Fill in its label column.", code="no_labels"
            )
        if sheet.images is not None:
            images = pc.add(part.table["image"], pa.scalar(sum(map(len, held_images)), "int32"))
            part = dataclasses.replace(part, table=table.with_columns(part.table, image=images))
            held_images.append(sheet.images.select(table.ADDRESS.names))
        parts.append(part)
    listing = join.join(table.concat(held_images) if held_images else opened.images, parts, request)
    table.release_memory()
    listing = _with_reasons(listing, sheets, index)

    notes = [f"Splits: {sheet.path} is {sheet.split}" for sheet in sheets if sheet.split]
    listing = dataclasses.replace(listing, taken=listing.taken + notes)
    if not held_images and not request.class_from:
        listing = with_folder_splits(listing, opened)
    has_own_splits = len(table.distinct(table.kept(listing.table, "split"))) > 1
    if request.resplit or not (has_own_splits or request.split_list or request.class_from):
        for part in parts:
            part.chooser.check_unused(part.used)
    return listing


def index_of(names: table.Column, opened: Inputs, request: Convert) -> FileIndex:
    """Returns an index of these images that heeds --file_template and --file_ids."""
    template = request.file_template or "{}"
    if "{}" not in template:
        raise UserError(
            f"--file_template={template} must hold {{}}, which stands for the cell.",
            code="bad_flag_value",
        )
    index = FileIndex(names, template)
    if not request.file_ids:
        return index
    path = str(request.file_ids)
    sheet = delimited.find(text_of(opened.file(path), path, request.encoding), path, index)
    if sheet is None or sheet.file_column is None:
        raise UserError(
            f"--file_ids={path} must have rows of an id and an image of --input.",
            code="bad_file_ids",
        )
    ids = sheet.columns[1 if sheet.file_column == 0 else 0]
    pairs = zip(table.values(ids), table.values(sheet.columns[sheet.file_column]), strict=True)
    return FileIndex(names, template, dict(pairs))


def with_folder_splits(listing: Listing, opened: Inputs) -> Listing:
    """Images that have no split yet keep their folders', if that gives one to each."""

    def split_of(folder: str) -> str | None:
        stated = next(one.split for one in opened.all if f"{folder}/".startswith(one.prefix))
        return stated or folder_names.split_of(f"{folder}/")

    images = listing.table
    if not table.kept(images, "split").null_count:
        return listing
    by_folder = table.map_distinct(paths.folders_of(images), split_of)
    images = table.with_columns(images, split=pc.coalesce(images["split"], by_folder))
    splits = table.kept(images, "split")
    if splits.null_count or len(table.distinct(splits)) < 2:
        return listing
    # `train` and `test tube` are class folders if no label is in both.
    labels = table.kept(images, "labels")
    by_split = [
        table.distinct(labels.filter(table.equals(splits, x))) for x in table.distinct(splits)
    ]
    is_named_so = all(len(each) == 1 and split_cells.split_in(each[0]) for each in by_split)
    if is_named_so:
        return listing
    return dataclasses.replace(listing, table=images, taken=[*listing.taken, paths.SPLITS_TAKEN])


def _with_reasons(listing: Listing, sheets: Sequence[Sheet], index: FileIndex) -> Listing:
    """Adds what the readers say about the images and rows that they left out."""
    reasons = {}
    missing = list(listing.missing)
    for sheet in sheets:
        for entry in sheet.skipped:
            found = index.find(entry.path) if sheet.images is None else []
            if not found:
                missing.append(entry)
            elif listing.table["skipped"][found[0]].is_valid:
                reasons[found[0]] = entry.reason
    skipped = table.replace(listing.table["skipped"], reasons)
    images = table.with_columns(listing.table, skipped=skipped)
    return dataclasses.replace(listing, table=images, missing=missing)
