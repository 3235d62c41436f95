"""Reads each row of a sheet: its image, its labels, and its split, group and weight."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import UserError, abbreviate
from tputrain.api.requests import Convert
from tputrain.data.convert import classes, table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import cells, columns, matching, split_cells
from tputrain.data.convert.labels.columns import Chooser, Columns
from tputrain.data.convert.labels.file_index import FileIndex
from tputrain.data.convert.labels.sheet import Sheet, role
from tputrain.data.images import has_image_name

# If no more of the images than this have several labels, or none, they may be slips.
STRAY_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class Rows:
    sheet: Sheet
    file_column: int | None  # None if the sheet holds its images.
    used: Columns
    chooser: Chooser
    table: pa.Table  # With `image`, `labels`, `split`, `group`, `weight` and `is_wanted`.

    @property
    def taken(self) -> list[str]:
        sheet, used = self.sheet, self.used

        def listed(chosen: Collection[int]) -> str:
            noun = "columns" if len(chosen) > 1 else "column"
            return f"{noun} {abbreviate([sheet.name(x) for x in chosen], 8)} of {sheet.path}"

        lines = [] if self.file_column is None else [f"Files: {listed([self.file_column])}"]
        lines.append(f"Labels: {'one-hot ' if used.one_hot else ''}{listed(used.labels)}")
        for name, column in used.optional.items():
            heading = "Presence" if name == "presence" else f"{name.title()}s"
            lines.append(f"{heading}: {listed([column])}")
        if used.unused:
            lines.append(f"Not used: {listed(used.unused)}")
        return [*lines, *sheet.notes]

    @property
    def origins(self) -> dict[str, str]:
        """For each label, where it is first written."""
        wanted_labels = pc.if_else(self.table["is_wanted"], self.table["labels"], None)
        return table.origins(wanted_labels, self.sheet.place)


def read(sheet: Sheet, index: FileIndex, request: Convert, names: Collection[str]) -> Rows:
    """`names` are those of --class_names."""
    if not len(sheet):
        raise UserError(f"{sheet.path} has no rows.", code="empty_label_file")
    if sheet.images is None:
        file = columns.file_column(sheet, index, request.file_column)
        images = matching.candidates(sheet, file, index)
    else:
        file = None
        images = np.arange(len(sheet), dtype=np.int32)
    has_image = images != matching.NO_IMAGE
    chooser = Chooser(sheet, has_image, request)
    used = chooser.choose(file, index)
    if file is not None and sheet.delimiter:
        _check_quotes(sheet, [file, *used.labels], index)

    labels = cells.labels(sheet, used, request, names)
    if "presence" in used.optional:
        labels = pc.if_else(_presence(sheet, used.optional["presence"], has_image), labels, "")
    if request.unlabelled in ("keep", "keep_all"):
        labels = labels.fill_null("")
    is_wanted = has_image & table.is_set(labels)
    splits = _splits(sheet, used, is_wanted, request)
    is_wanted &= ~table.equals(splits, "skip")
    if file is not None:
        images = matching.settled(images, sheet, file, index, splits)

    found = table.labelled(pa.table({"image": images}), labels, split=splits, is_wanted=is_wanted)
    if "group" in used.optional:
        groups = sheet.columns[used.optional["group"]]
        found = table.with_columns(found, group=pc.if_else(pc.equal(groups, ""), None, groups))
    if "weight" in used.optional:
        found = table.with_columns(
            found, weight=_weights(sheet, used.optional["weight"], is_wanted)
        )
    rows = Rows(sheet, file, used, chooser, found)
    if not request.label_column and not sheet.label_headers:
        _check_one_image_per_class(rows)
    if not request.unlabelled:
        _check_blank_cells(rows, has_image & ~table.is_set(labels))
    return rows


def _presence(sheet: Sheet, column: int, has_image: np.ndarray) -> table.Column:
    def is_present(cell: str) -> bool:
        answer = columns.is_present(sheet.headers[column], cell)
        if cell and answer is None:
            raise UserError(
                f"{sheet.place_of(column, cell)}: {cell!r} stands in the presence column "
                f"{sheet.name(column)}. Write 1 if the image has the row's label, and else 0.",
                code="bad_cell",
            )
        return bool(answer)

    return table.map_distinct(pc.if_else(has_image, sheet.columns[column], ""), is_present, "bool")


def _splits(sheet: Sheet, used: Columns, is_wanted: np.ndarray, request: Convert) -> table.Column:
    splits = pa.nulls(len(sheet), pa.string())
    if "split" in used.optional:
        column = used.optional["split"]
        counts = table.counts(sheet.columns[column].filter(is_wanted))
        meanings = split_cells.meanings(sheet, column, counts, request.split_values)
        splits = table.map_distinct(sheet.columns[column], meanings.get)
    if sheet.split:
        return splits.fill_null(sheet.split)
    return splits if sheet.images is None else pc.coalesce(splits, sheet.images["split"])


def _weights(sheet: Sheet, column: int, is_wanted: np.ndarray) -> np.ndarray:
    def weight(cell: str) -> float:
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
            raise UserError(
                f"{sheet.place_of(column, cell)}: the weight {cell} is ambiguous. Write it without "
                "a comma.",
                code="bad_weight",
            )
        # A mark that is followed by three digits and another kind of mark groups thousands.
        digits = re.sub(r"([,. ])(?=\d{3}(?!\1)[,.])", "", cell).replace(",", ".")
        try:
            number = float(digits or 1)
        except ValueError:
            number = -1
        if not 0 <= number < 1e30:
            raise AmbiguousInput(
                f"{sheet.place_of(column, cell)}: the weight {cell!r} must be a number, 0 or more.",
                Reading("If the column holds no sample weights", weight_column="none"),
                code="bad_weight",
            )
        return number

    wanted_cells = pc.if_else(is_wanted, sheet.columns[column], "")
    return table.to_numpy(table.map_distinct(wanted_cells, weight, "float64")).astype(np.float32)


def _check_quotes(sheet: Sheet, essential: list[int], index: FileIndex) -> None:
    """Only a cell that is not used may have several lines, and it may not swallow other rows."""
    for column, values in enumerate(sheet.columns):
        for row in np.flatnonzero(pc.match_substring(values, "\n")):
            words = re.split(r'[\n,;\t|"]', sheet.cell(row, column).partition("\n")[2])
            if column in essential or any(has_image_name(x) and index.has(x) for x in words):
                raise UserError(
                    f"{sheet.place(row)}: a cell runs over several lines. Is a quote missing?",
                    code="unclosed_quote",
                )


def _check_one_image_per_class(rows: Rows) -> None:
    sheet, column = rows.sheet, rows.used.labels[0]
    labels = rows.table["labels"].filter(rows.table["is_wanted"])
    if not classes.are_all_different(labels):
        return
    # A sample of a large set, such as ImageNet, has one image for each id.
    are_ids = all(classes.as_number(label) is not None for label in table.values(labels))
    if are_ids and role(sheet.headers[column]) == "label":
        return
    names = [sheet.name(column) for column in rows.used.labels]
    raise AmbiguousInput(
        f"{sheet.path}: nearly every image would be its own class, such as {labels[0].as_py()!r} "
        f"in the column {names[0]}. If these are the images' ids, the file may be for --file_ids.",
        *rows.chooser.label_readings(rows.used.unused),
        *_without_labels(rows),
        Reading("If they are classes", label_column=names),
        code="one_image_per_class",
    )


def _without_labels(rows: Rows) -> list[Reading]:
    if rows.used.unused or rows.sheet.images is not None:
        return []
    return [Reading("If the folders give the classes", labels=None)]


def _check_blank_cells(rows: Rows, is_blank: np.ndarray) -> None:
    """Where images may have several labels, a blank cell may mean none, or not yet labelled."""
    if not rows.sheet.delimiter or not is_blank.any():  # Other formats tell [] from null.
        return
    label_sets = table.distinct(rows.table["labels"])
    is_multi_label = any(len(table.unpack(packed)) != 1 for packed in label_sets)
    if label_sets and (is_multi_label or cells.is_plural(rows.sheet, rows.used)):
        raise AmbiguousInput(
            f"{rows.sheet.place(is_blank.argmax())}: the labels of {is_blank.sum():,} image(s) are "
            "blank.",
            Reading("If they show none of the classes", unlabelled="keep"),
            Reading("If nobody has labelled them", unlabelled="skip"),
            code="unlabelled_images",
        )
