"""Vertex AI's JSON Lines for image classification, as its data sets import and export them."""

from __future__ import annotations

from typing import Any

from hparams.errors import UserError
from tputrain.data.convert import rows, table
from tputrain.data.convert.listing import Listing
from tputrain.data.convert.source import Source

_IMAGE = "imageGcsUri"
_USE = "aiplatform.googleapis.com/ml_use"


def read(source: Source, content: Any) -> Listing | None:
    if not isinstance(content, list) or not any(
        isinstance(x, dict) and _IMAGE in x for x in content
    ):
        return None
    records = [_record(item, f"{source.path}, entry {at}") for at, item in enumerate(content, 1)]
    return rows.listing(source, table.of_records(source.path, records, unit="entry"))


def _record(item: Any, place: str) -> dict[str, Any]:
    try:
        if item.get("boundingBoxAnnotations"):
            raise UserError(
                f"{place} has boxes. Export a classification annotation set.",
                code="no_image_level_labels",
            )
        one, several = item.get("classificationAnnotation"), item.get("classificationAnnotations")
        annotations = several if one is None else [one]
        labels = annotations and [annotation["displayName"].strip() for annotation in annotations]
        if "" in (labels or ()):
            raise ValueError
        others = dict(item.get("dataItemResourceLabels") or {})
        return {
            "file": item[_IMAGE],
            "label": labels,
            "split": others.pop(_USE, None) or "unassigned",
            **{key: x for key, x in others.items() if table.role(key) in (None, "group", "weight")},
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"{place} lacks the {_IMAGE}, or the annotations with a displayName, that Vertex AI "
            "writes. Correct it, or export it again.",
            code="bad_annotation",
        ) from None
