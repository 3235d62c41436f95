"""Writes an audit as the CSV files that `convert` takes back, as --corrections and --groups."""

from __future__ import annotations

import collections
import itertools
import logging

from hparams.errors import warn
from tpu_utils import storage
from tputrain.api.results import Audited
from tputrain.data import outputs, spreadsheet
from tputrain.data.audit import review
from tputrain.data.audit.findings import Findings
from tputrain.data.audit.images import Images
from tputrain.data.audit.records import Records
from tputrain.data.audit.review import Row
from tputrain.data.convert.corrections import NO_CLASS

_log = logging.getLogger(__name__)
# These describe the latest audit, even in a filled row. Each audit numbers its sets anew.
_REFRESHED_COLUMNS = ("found_in", "duplicate_set")
_SUGGESTION_COLUMNS = ("suggested", "confidence", "reason")


def write_corrections(path: str, records: Records, images: Images, findings: Findings) -> None:
    """Writes the undecided rows, and after them all that a person has filled in at `path`."""
    # The file is read again, since it may have been saved while the audit ran.
    earlier = review.read(path, records.config.data.encoding)
    new_rows = _suggestions(records, images, findings)
    located = review.locate(earlier.rows, images)
    kept_rows = []
    for row, image in zip(earlier.rows, located, strict=True):
        if image is not None:
            row = _updated(row, new_rows.get(image) or _blank_row(records, images, image))
        else:
            row = row | dict.fromkeys(_REFRESHED_COLUMNS, "")
        kept_rows.append(row)
    needs_no_row = set(located) | _settled(images, findings)
    rows = [row for image, row in new_rows.items() if image not in needs_no_row] + kept_rows

    if earlier.is_prefilled:
        warn(
            f"An earlier tputrain wrote {path} with its own suggestions as the labels. It is kept "
            f"as {_back_up(path)}. Only the cells that a person changed in it are carried over, so "
            "fill in again any suggestion that you had accepted.",
            code="prefilled_corrections",
        )
    spreadsheet.write(path, review.all_columns(earlier.user_columns), rows)


def write_groups(result: Audited) -> None:
    rows = []
    for number, duplicates in enumerate(result.near_duplicates, 1):
        for image in duplicates.images:
            rows.append(
                {"file": image.file, "group": number, "split": image.split, "label": image.label}
            )
    content = spreadsheet.content(outputs.GROUP_COLUMNS, rows)
    # The user may have added groups to the earlier file.
    if storage.exists(result.groups) and storage.read_bytes(result.groups) != content:
        _log.info("The earlier %s is kept as %s.", result.groups, _back_up(result.groups))
    storage.write_bytes(result.groups, content)


def _suggestions(records: Records, images: Images, findings: Findings) -> dict[int, Row]:
    """Returns a row for each image that a check found. No row holds a decision."""
    reasons = collections.defaultdict(list)
    for suspect in findings.label_check.suspects:
        reasons[suspect.image].append("believed wrong" if suspect.believed_wrong else "doubtful")
    for flaw, measures in findings.flawed.items():
        for image in measures:
            reasons[image].append(flaw.removesuffix("s"))
    for members in findings.duplicate_sets:
        for image in members:
            reasons[image].append("near-duplicate")

    rows = {}
    for image, image_reasons in reasons.items():
        rows[image] = _blank_row(records, images, image) | {"reason": ", ".join(image_reasons)}
    for suspect in findings.label_check.suspects:
        rows[suspect.image]["suggested"] = records.label_text(suspect.suggested) or NO_CLASS
        rows[suspect.image]["confidence"] = f"{suspect.confidence:.4f}"
    for number, members in enumerate(findings.duplicate_sets, 1):
        for image in members:
            rows[image]["duplicate_set"] = str(number)
    return rows


def _settled(images: Images, findings: Findings) -> set[int]:
    """Returns the near-duplicates that a person has decided on, and that do not leak."""
    sets = zip(findings.duplicate_sets, findings.leaks_by_set, strict=True)
    harmless = [image for members, num_leaked in sets if not num_leaked for image in members]
    return {image for image in harmless if images.is_decided[image]}


def _blank_row(records: Records, images: Images, image: int) -> Row:
    return dict.fromkeys(outputs.CORRECTION_COLUMNS, "") | {
        "file": images.files[image],
        "was": records.label_text(images.labels[image]) or NO_CLASS,
        "found_in": records.split_name(image),
        "pixel_digest": images.pixel_digests[image],
    }


def _updated(row: Row, new_row: Row) -> Row:
    """Returns a person's row with this audit's findings. Their own cells stay."""
    if not row["label"] and not row["exclude"]:  # It has only a note.
        return row | new_row
    row = row | {column: new_row[column] for column in _REFRESHED_COLUMNS}
    if new_row["suggested"]:
        row |= {column: new_row[column] for column in _SUGGESTION_COLUMNS}
    return row


def _back_up(path: str) -> str:
    """Copies NAME.csv to the first free NAME.N.csv, and returns that path."""
    candidates = (f"{path.removesuffix('.csv')}.{number}.csv" for number in itertools.count(1))
    backup = next(itertools.filterfalse(storage.exists, candidates))
    storage.copy(path, backup)
    return backup
