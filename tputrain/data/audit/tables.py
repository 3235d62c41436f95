"""An audit as the CSV files that `convert` takes back, as --corrections and --groups."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator
from typing import Any

from tpu_utils import storage
from tputrain.api.results import Audited
from tputrain.data import outputs, spreadsheet

_log = logging.getLogger(__name__)


def write(found: Audited) -> None:
    groups = (
        {"file": image.file, "group": number, "split": image.split, "label": image.label}
        for number, twins in enumerate(found.near_duplicates, 1)
        for image in twins.images
    )
    _replace(found.groups, spreadsheet.content(outputs.GROUP_COLUMNS, groups))
    _replace(
        found.corrections, spreadsheet.content(outputs.CORRECTION_COLUMNS, _corrections(found))
    )


def _corrections(found: Audited) -> Iterator[dict[str, Any]]:
    """A row to an image. As written, it changes only the labels that are believed wrong."""
    rows: dict[str, dict[str, Any]] = {}

    def row(image: Any, reason: str) -> dict[str, Any]:
        unchanged = {"label": image.label, "exclude": "false", "was": image.label, "reason": ""}
        cells = rows.setdefault(image.file, {"file": image.file, "split": image.split} | unchanged)
        cells["reason"] += f", {reason}" if cells["reason"] else reason
        return cells

    for suspect in found.suspect_labels or []:
        cells = row(suspect, "believed wrong" if suspect.believed_wrong else "doubtful")
        cells |= {"suggested": suspect.suggested, "confidence": suspect.confidence}
        if suspect.believed_wrong:
            cells["label"] = suspect.suggested
    for kind in ("blank", "dark", "blurred", "outliers"):
        for image in getattr(found, kind) or []:
            row(image, kind.removesuffix("s"))
    return iter(rows.values())


def _replace(path: str, content: bytes) -> None:
    """What is there may hold someone's review, so it is kept under another name."""
    if storage.exists(path) and storage.read_bytes(path) != content:
        names = (f"{path.removesuffix('.csv')}.{n}.csv" for n in itertools.count(1))
        storage.copy(path, kept := next(itertools.filterfalse(storage.exists, names)))
        _log.info("The earlier %s is kept as %s.", path, kept)
    storage.write_bytes(path, content)
