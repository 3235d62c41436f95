"""Joins the rows of sheets to the images. An image with several rows gets all their labels."""

from __future__ import annotations

import bisect
import collections
import itertools
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import UserError, abbreviate
from tputrain.api.requests import Convert
from tputrain.data.convert import table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import cells, matching
from tputrain.data.convert.labels.file_index import spelling
from tputrain.data.convert.labels.rows import STRAY_SHARE, Rows
from tputrain.data.convert.table import Listing, Skipped

NO_ROW = "not in the label file"
_VALUES = ("labels", "split", "group", "weight")


class _AllRows:
    """The rows of several sheets, end to end."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.table = table.concat([part.table for part in parts])
        self.images = table.to_numpy(self.table["image"])
        self._parts = parts
        self._starts = [0, *itertools.accumulate(len(part.sheet) for part in parts)]

    def line(self, row: int) -> str:
        part, own_row = self._locate(row)
        return part.sheet.line(own_row)

    def place(self, row: int) -> str:
        part, own_row = self._locate(row)
        return part.sheet.place(own_row)

    def file_cell(self, row: int) -> str:
        part, own_row = self._locate(row)
        return part.sheet.cell(own_row, part.file_column or 0)

    def are_of_one_sheet(self, row: int, other: int) -> bool:
        return self._locate(row)[0] is self._locate(other)[0]

    def _locate(self, row: int) -> tuple[Rows, int]:
        number = bisect.bisect_right(self._starts, row) - 1
        return self._parts[number], row - self._starts[number]


def join(images: pa.Table, parts: Sequence[Rows], request: Convert) -> Listing:
    origins: dict[str, str] = {}
    for part in parts:
        origins = part.origins | origins
    table.release_memory()

    rows = _AllRows(parts)
    wanted = np.flatnonzero(rows.table["is_wanted"]).astype(np.int32)
    first_row = np.full(len(images), -1, np.int32)
    first_row[rows.images[wanted[::-1]]] = wanted[::-1]
    given = [name for name in _VALUES if rows.table[name].null_count < len(rows.table)]
    found = {name: table.take(rows.table[name], first_row) for name in given}
    found["weight"] = found["weight"].fill_null(1)

    later_rows = wanted[first_row[rows.images[wanted]] != wanted]
    merged = _merged_labels(rows, first_row, later_rows)
    _check_stray_repeats(rows, merged, images, first_row, request)
    found["labels"] = table.replace(found["labels"], merged)
    joined = table.labelled(images, **found)

    reasons, missing = _left_out(rows, first_row)
    joined = table.with_columns(joined, skipped=table.replace(joined["skipped"], reasons))
    joined = table.skip(joined, first_row < 0, NO_ROW)
    joined = _without_unwanted(joined, parts[0].sheet.path, request)

    taken = [line for part in parts for line in part.taken]
    num_classless = int(table.equals(table.kept(joined, "labels"), "").sum())
    if num_classless:
        taken.append(f"Of no class: {num_classless:,} image(s), so the set is multi-label")
    own_names = one_list_of_names([cells.class_names(part.sheet, part.used) for part in parts])
    return Listing(joined, origins, taken, missing, own_names)


def one_list_of_names(lists: Collection[list[str] | None]) -> list[str] | None:
    given = list(filter(None, lists))
    if any(names != given[0] for names in given):
        raise UserError(
            "The input's files have different lists of class names. Give one set's.",
            code="mismatched_classes",
        )
    return given[0] if given else None


def _merged_labels(rows: _AllRows, first_row: np.ndarray, later_rows: np.ndarray) -> dict[int, str]:
    """Returns all the labels of each image that has several rows."""
    first_rows = first_row[rows.images[later_rows]]
    firsts = table.rows(rows.table.take(first_rows))
    laters = table.rows(rows.table.take(later_rows))
    merged: dict[int, set[str]] = collections.defaultdict(set)
    pairs = zip(first_rows.tolist(), later_rows.tolist(), firsts, laters, strict=True)
    for first_position, position, first, later in pairs:
        if any(first[name] != later[name] for name in ("split", "group", "weight")):
            raise UserError(
                f"{rows.place(position)}: this image is also on {rows.place(first_position)}, with "
                "another weight, group or split. Make the rows agree.",
                code="conflicting_rows",
            )
        cell, first_cell = rows.file_cell(position), rows.file_cell(first_position)
        if spelling(cell) != spelling(first_cell) and rows.are_of_one_sheet(
            position, first_position
        ):
            raise UserError(
                f"{rows.place(position)}: {cell} and {first_cell} lead to the same image. Write "
                "the paths as they are below --input.",
                code="ambiguous_file_name",
            )
        merged[later["image"]].update(table.unpack(first["labels"]), table.unpack(later["labels"]))
    return {image: table.pack(labels) for image, labels in merged.items()}


def _check_stray_repeats(
    rows: _AllRows,
    merged: dict[int, str],
    images: pa.Table,
    first_row: np.ndarray,
    request: Convert,
) -> None:
    """A few images that are listed again with another label would make the set multi-label."""
    repeated = sorted(image for image, packed in merged.items() if len(table.unpack(packed)) > 1)
    num_images = int((first_row >= 0).sum())
    are_few = 0 < len(repeated) <= max(1, STRAY_SHARE * num_images) and num_images > 1
    if request.multi_label is not None or not are_few:
        return
    if any(len(table.unpack(packed)) > 1 for packed in table.distinct(rows.table["labels"])):
        return
    examples = []
    for image in repeated[:5]:
        lines = [rows.line(row) for row in np.flatnonzero(rows.images == image).tolist()]
        examples.append(f"{table.name_at(images, image)} ({' and '.join(lines)})")
    raise AmbiguousInput(
        f"{rows.place(first_row[repeated[0]])}: {len(repeated):,} of {num_images:,} images are "
        f"listed again with another label, such as {abbreviate(examples)}. If that is a slip, "
        "delete the wrong rows.",
        Reading("To leave those images out", multi_label=False),
        Reading("If they have both labels, so that the set is multi-label", multi_label=True),
        code="ambiguous_multi_label",
    )


def _left_out(rows: _AllRows, first_row: np.ndarray) -> tuple[dict[int, str], list[Skipped]]:
    """Returns why each image with only unwanted rows is skipped, and the rows without an image."""
    reasons = {}
    missing = []
    unwanted = np.flatnonzero(pc.invert(rows.table["is_wanted"]))
    for position, row in zip(unwanted.tolist(), table.rows(rows.table.take(unwanted)), strict=True):
        line = rows.line(position)
        if row["image"] == matching.NO_IMAGE:
            name = rows.file_cell(position)
            if name or row["labels"]:  # Else it is a row of units or totals.
                missing.append(Skipped(name, f"no such image ({line})"))
        elif first_row[row["image"]] < 0:
            reason = "gives it no label" if row["labels"] is None else "is of no split"
            reasons[row["image"]] = f"{line} {reason}"
    return reasons, missing


def _without_unwanted(images: pa.Table, path: str, request: Convert) -> pa.Table:
    """Applies --nomulti_label and --unlabelled=skip."""
    if all(len(table.unpack(packed)) == 1 for packed in table.distinct(images["labels"])):
        return images
    sizes = table.map_distinct(images["labels"], lambda packed: len(table.unpack(packed)), "int32")
    sizes = table.to_numpy(sizes.fill_null(1))
    if request.multi_label is False:
        images = table.skip(images, sizes > 1, "it has several labels")
    if request.multi_label is False or request.unlabelled == "skip":
        return table.skip(images, sizes == 0, "it is of no class")

    num_classless = int((sizes == 0).sum())
    is_stated = request.unlabelled or request.no_label or request.multi_label
    is_stray = 0 < num_classless <= STRAY_SHARE * table.is_kept(images).sum()
    if is_stray and not is_stated and sizes.max() == 1:
        raise AmbiguousInput(
            f"{path} gives {num_classless:,} image(s) no class, such as "
            f"{table.first_name(images, sizes == 0)}, and all others one.",
            Reading("To leave them out", unlabelled="skip"),
            Reading("To keep them, so that the set is multi-label", unlabelled="keep"),
            code="unlabelled_images",
        )
    return images
