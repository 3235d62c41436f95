"""--split_list: a list of one split's files, or a table that gives each file its split."""

from __future__ import annotations

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import UserError
from input_pipeline.split_names import SPLITS
from tputrain.api.requests import Convert
from tputrain.data.convert import table
from tputrain.data.convert.labels import columns, matching, split_cells
from tputrain.data.convert.labels.file_index import FileIndex
from tputrain.data.convert.labels.sheet import Sheet, role
from tputrain.data.convert.table import Listing, Skipped

NOT_LISTED = "in no split of --split_list"
_CHOICES = [*SPLITS, "skip"]


def apply(listing: Listing, sheets: list[Sheet], index: FileIndex, request: Convert) -> Listing:
    """Images that no list has are left out, or are for training if no list is of `train`.

    `index` is of the images that are not skipped.
    """
    chosen = np.full(len(index), -1, np.int8)  # Positions in _CHOICES.
    missing = list(listing.missing)
    taken = [line for line in listing.taken if not line.startswith("Splits")]
    for sheet in sheets:
        column = columns.file_column(sheet, index)
        images = matching.candidates(sheet, column, index)
        found = np.flatnonzero(images != matching.NO_IMAGE)
        if not len(found):
            raise UserError(
                f"--split_list={sheet.path} names none of the labelled images.",
                code="no_matching_images",
            )
        splits = _splits(sheet, column, found, request)
        images = matching.settled(images, sheet, column, index, splits)[found]
        choices = table.to_numpy(pc.index_in(splits.take(found), pa.array(_CHOICES)))
        before = chosen[images]
        chosen[images] = choices
        is_conflict = (chosen[images] != choices) | ((before >= 0) & (before != choices))
        if is_conflict.any():
            row = found[is_conflict.argmax()]
            raise UserError(
                f"{sheet.place(row)}: {sheet.cell(row, column)} is also listed in another split.",
                code="conflicting_rows",
            )
        for row in np.setdiff1d(np.arange(len(sheet)), found):
            if row > 0 or any(sheet.headers):  # The first line of a plain list may be a header.
                missing.append(
                    Skipped(sheet.cell(row, column), f"no such image ({sheet.place(row)})")
                )
        listed = ", ".join(_CHOICES[choice] for choice in np.unique(choices))
        taken.append(f"Splits: {sheet.path} lists {listed}")

    has_train = (chosen == _CHOICES.index("train")).any()
    chosen[chosen < 0] = _CHOICES.index("skip" if has_train else "train")
    of_all = np.full(len(listing.table), -1, np.int8)
    of_all[table.is_kept(listing.table)] = chosen
    is_skipped = of_all == _CHOICES.index("skip")
    of_all[is_skipped] = -1
    found_table = table.with_columns(listing.table, split=table.take(pa.array(SPLITS), of_all))
    found_table = table.skip(found_table, is_skipped, NOT_LISTED)
    return dataclasses.replace(listing, table=found_table, missing=missing, taken=taken)


def _splits(sheet: Sheet, file_column: int, found: np.ndarray, request: Convert) -> pa.Array:
    """Returns each row's split. `found` are the rows that name an image."""
    others = [column for column in range(len(sheet.headers)) if column != file_column]
    counts = {column: table.counts(sheet.columns[column].take(found)) for column in others}
    candidates = [
        column
        for column in others
        if role(sheet.headers[column]) == "split"
        or split_cells.seem_splits(sheet.headers[column], counts[column])
    ]
    split = sheet.split
    if not split and not candidates:
        split = split_cells.split_of_file(sheet.path)
    if split:
        return pa.repeat(split, len(sheet))
    if not candidates and len(others) != 1:
        raise UserError(
            f"Nothing says which split {sheet.path} lists. Put that first, as in "
            f"--split_list=validation={sheet.path}.",
            code="unknown_split",
        )
    column = (candidates or others)[0]
    meanings = split_cells.meanings(sheet, column, counts[column], request.split_values)
    return table.map_distinct(sheet.columns[column], lambda cell: meanings.get(cell, "train"))
