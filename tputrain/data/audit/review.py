"""Reads the corrections.csv of an earlier audit, as a person has filled it in and saved it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

import pyarrow as pa

from hparams.errors import abbreviate, warn
from tpu_utils import storage
from tputrain.data import files, outputs
from tputrain.data.audit.images import Images
from tputrain.data.class_names import tidy
from tputrain.data.convert.corrections import NO_CLASS
from tputrain.data.convert.labels.columns import one_hot_value
from tputrain.data.convert.labels.file_index import FileIndex
from tputrain.data.convert.readers.review import all_cells, digest_in
from tputrain.data.convert.readers.sources import text_of

Row = dict[str, str]  # Cells by column. It has every column of the review.


@dataclasses.dataclass(frozen=True)
class Review:
    user_columns: list[str]  # Those that `audit` does not write.
    rows: list[Row]  # Only those with a decision, or with a note in one of `user_columns`.
    is_prefilled: bool = False  # Whether an earlier release wrote its suggestions into `label`.


def read(path: str, encoding: str | None) -> Review:
    """Returns an empty review if there is no such file."""
    text = text_of(files.at(path), path, encoding) if storage.exists(path) else ""
    if not text.strip():
        return Review([], [])
    columns, rows = all_cells(text, path)
    rows = [dict.fromkeys(outputs.CORRECTION_COLUMNS, "") | row for row in rows]
    is_prefilled = _is_prefilled(columns, rows)
    user_columns = [column for column in columns if column not in outputs.CORRECTION_COLUMNS]
    if is_prefilled:
        rows = [_without_prefilled_cells(row) for row in rows]
        user_columns = [column for column in user_columns if column != "split"]

    filled = []
    for row in rows:
        if any(row[column] for column in ["label", "exclude", *user_columns]):
            filled.append({column: row[column] for column in all_columns(user_columns)})
    return Review(user_columns, filled, is_prefilled)


def all_columns(user_columns: list[str]) -> list[str]:
    return [*outputs.CORRECTION_COLUMNS, *user_columns]


def locate(rows: list[Row], images: Images) -> list[int | None]:
    """Returns each row's image, or None. As in `convert`, a moved file is found by its pixels."""
    index = FileIndex(pa.array(images.files, pa.string()))
    found: list[int | None] = []
    for row in rows:
        digest = digest_in(row)
        named = index.find(row["file"])
        if digest:
            named = [image for image in named if images.pixel_digests[image] in ("", digest)]
        found.append(named[0] if len(named) == 1 else None)

    # Of identical files, one that has a row of its own is not the moved file of another row.
    has_row = set(found)
    wanted = {digest_in(row) for row in rows} - {""}
    by_digest = collections.defaultdict(list)
    for image, digest in enumerate(images.pixel_digests):
        if digest in wanted and image not in has_row:
            by_digest[digest].append(image)
    for position, row in enumerate(rows):
        if found[position] is None and by_digest[digest_in(row)]:
            found[position] = by_digest[digest_in(row)].pop(0)
    return found


def apply(review: Review, images: Images, class_names: Sequence[str]) -> Images:
    """Returns the images with the review's labels and exclusions."""
    id_by_name = {tidy(name): class_id for class_id, name in enumerate(class_names)}
    labels = list(images.labels)
    is_decided = images.is_decided.copy()
    is_excluded = images.is_excluded.copy()
    unknown = set()
    for row, image in zip(review.rows, locate(review.rows, images), strict=True):
        if image is None:  # It may have been removed from the data already.
            continue
        if one_hot_value(row["exclude"]) == 1:
            is_excluded[image] = True
        elif row["label"] in id_by_name:
            labels[image] = [id_by_name[row["label"]]]
            is_decided[image] = True
        elif row["label"]:
            names = _label_names(row["label"])
            if names <= id_by_name.keys():
                labels[image] = sorted(id_by_name[name] for name in names)
                is_decided[image] = True
            unknown |= names - id_by_name.keys()
    if unknown:
        warn(
            f"{outputs.CORRECTIONS_NAME} has labels that are no class of the data: "
            f"{abbreviate(sorted(unknown))}. Their rows are kept, and do not count as decisions.",
            code="unknown_class",
        )
    return dataclasses.replace(
        images, labels=labels, is_decided=is_decided, is_excluded=is_excluded
    )


def _is_prefilled(columns: list[str], rows: list[Row]) -> bool:
    """Whether this is an earlier release's file, even if the user has deleted some columns."""
    if {"found_in", "pixel_digest", "duplicate_set"} & set(columns):
        return False
    if not {"was", "suggested", "confidence", "reason"} & set(columns):
        return False
    return "split" in columns or any(one_hot_value(row["exclude"]) == 0 for row in rows)


def _without_prefilled_cells(row: Row) -> Row:
    """Keeps only what a person has surely changed in an earlier release's row.

    That release wrote `suggested` as the label where it believed the label wrong, else `was`.
    """
    if not row["reason"]:
        prefilled = [row["was"], row["suggested"]]
    elif "believed wrong" in row["reason"]:
        prefilled = [row["suggested"]]
    else:
        prefilled = [row["was"]]
    is_changed = all(prefilled) and row["label"] not in prefilled
    return row | {
        "label": row["label"] if is_changed else "",
        "exclude": "" if one_hot_value(row["exclude"]) == 0 else row["exclude"],
    }


def _label_names(cell: str) -> set[str]:
    if cell == NO_CLASS:
        return set()
    return {name.strip() for name in cell.split("|")} - {""}
