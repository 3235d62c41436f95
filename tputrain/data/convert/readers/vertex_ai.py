"""Vertex AI's JSON Lines and CSV for image classification, as its data sets import and export."""

from __future__ import annotations

import itertools
import re
from typing import Any

from hparams.errors import UserError
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import sheet, split_cells
from tputrain.data.convert.labels.sheet import Sheet, role
from tputrain.data.convert.labels.split_cells import UNASSIGNED
from tputrain.data.convert.readers import delimited
from tputrain.data.convert.readers.sources import LabelFile

_IMAGE = "imageGcsUri"
_USE = "aiplatform.googleapis.com/ml_use"
_SAMPLE_ROWS = 100


def from_json(source: LabelFile, content: Any) -> Sheet | None:
    if not isinstance(content, list):
        return None
    if not any(isinstance(item, dict) and _IMAGE in item for item in content):
        return None
    records = (_record(x, f"{source.path}, entry {number}") for number, x in enumerate(content, 1))
    return sheet.of_records(source.path, records, "entry")


def read_csv(source: LabelFile) -> Sheet | None:
    """Its rows are [ML_USE,]gs://FILE[,LABEL...], and any row may lack the first cell."""
    delimiter = next((x for x in ",;\t" if _is_import_file(source, x)), None)
    if delimiter is None:
        return None
    rows = []
    for line, cells in delimited.rows(source.text, delimiter, source.path):
        if _is_address(cells[0]):
            cells = ["", *cells]
        if len(cells) > 1 and _is_address(cells[1]):
            if any(re.fullmatch(r"\d?\.\d+", cell) for cell in cells[3:]):
                raise _boxes(f"{source.path}, line {line}")
            rows.append((line, [cells[0] or UNASSIGNED, *cells[1:]]))
        elif any(map(_is_address, cells)):
            raise UserError(
                f"{source.path}, line {line}: the image's address is not the first or the second "
                "cell, as it is in the other rows. Write the row as [ML_USE,]gs://FILE,LABEL.",
                code="bad_annotation",
            )
    width = max(3, *(len(cells) for _, cells in rows))
    label_headers = [f"label{number}" for number in range(1, width - 1)]
    firsts = {cell for _, cells in rows for cell in cells[2:3]}
    others = {cell for _, cells in rows for cell in cells[3:]}
    if others and others.isdisjoint(firsts) and not source.request.label_column:
        raise AmbiguousInput(
            f"{source.path}: the cells after the first label may be labels, or remarks.",
            Reading("If they are labels", label_column=label_headers),
            Reading("If they are remarks", label_column=label_headers[0]),
            code="ambiguous_label_column",
        )
    padded = ((line, cells + [""] * (width - len(cells))) for line, cells in rows)
    return sheet.of_rows(source.path, ["split", "file", *label_headers], padded, file_column=1)


def _is_address(cell: str) -> bool:
    return cell.lower().startswith("gs://")


def _is_import_file(source: LabelFile, delimiter: str) -> bool:
    """It has no header, and before an address there is at most a split."""
    if "gs://" not in source.text[: 2**14].lower():
        return False
    sample = itertools.islice(delimited.rows(source.text, delimiter, source.path), _SAMPLE_ROWS)
    uses = []
    has_labels = False
    for _, cells in sample:
        if _is_address(cells[0]):
            cells = ["", *cells]
        if len(cells) > 1 and _is_address(cells[1]):
            uses.append(cells[0] or UNASSIGNED)
            has_labels = has_labels or len(cells) > 2
        elif len(cells) > 1 and any(map(role, cells)):
            return False
    num_splits = sum(split_cells.are_splits([use]) for use in uses)
    return has_labels and 2 * num_splits > len(uses)


def _record(item: Any, place: str) -> dict[str, Any]:
    try:
        if item.get("boundingBoxAnnotations"):
            raise _boxes(place)
        one = item.get("classificationAnnotation")
        annotations = item.get("classificationAnnotations") if one is None else [one]
        labels = annotations and [annotation["displayName"].strip() for annotation in annotations]
        if "" in (labels or ()):
            raise ValueError
        others = dict(item.get("dataItemResourceLabels") or {})
        return {
            "file": item[_IMAGE],
            "label": labels,
            "split": others.pop(_USE, None) or UNASSIGNED,
            **{key: x for key, x in others.items() if role(key) in (None, "group", "weight")},
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"{place} lacks the {_IMAGE}, or the annotations with a displayName, that Vertex AI "
            "writes. Correct it, or export it again.",
            code="bad_annotation",
        ) from None


def _boxes(place: str) -> UserError:
    return UserError(
        f"{place} has boxes. Export a classification annotation set.", code="no_image_level_labels"
    )
