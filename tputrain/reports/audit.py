"""The HTML page that `tputrain audit` writes, with thumbnails of the images that it flagged."""

from __future__ import annotations

import dataclasses
import posixpath

from tputrain.api.results import Audited
from tputrain.data.audit.findings import Findings
from tputrain.data.audit.records import Records
from tputrain.reports import figures, templates

# The page shows only the start of each list. The CSV files have the rest.
_MAX_DUPLICATE_GROUPS = 60
_MAX_IMAGES_PER_GROUP = 6
_MAX_SUSPECT_LABELS = 200
_MAX_IMAGES_PER_FLAW = 48


def with_page(result: Audited, records: Records, findings: Findings, data_dir: str) -> Audited:
    """Returns the result with its `html` filled in."""
    # Images are identified by their index in the records.
    duplicate_sets = findings.duplicate_sets[:_MAX_DUPLICATE_GROUPS]
    groups = [_images_to_show(members) for members in duplicate_sets]
    sections = {}
    for flaw, images in findings.flawed.items():
        sections[flaw] = list(images)[:_MAX_IMAGES_PER_FLAW]
    suspects = findings.label_check.suspects[:_MAX_SUSPECT_LABELS]
    sections["suspects"] = [suspect.image for suspect in suspects]

    shown: set[int] = set()
    for group in groups:
        shown.update(group.values())
    for section in sections.values():
        shown.update(section)
    thumbnails = _read_thumbnails(records, sorted(shown))

    html = templates.render(
        "audit.html",
        title=f"Audit of {posixpath.basename(data_dir)}",
        audit=result,
        duplicate_groups=groups,
        sections=sections,
        thumbnails=thumbnails,
    )
    return dataclasses.replace(result, html=html)


def _images_to_show(group: list[int]) -> dict[int, int]:
    """Returns the first and last few images of a group of near-duplicates, by position in it.

    A group is ordered by split, so this shows both sides of a leak.
    """
    half = _MAX_IMAGES_PER_GROUP // 2
    shown = {}
    for position, image in enumerate(group):
        if position < half or position >= len(group) - half:
            shown[position] = image
    return shown


def _read_thumbnails(records: Records, indices: list[int]) -> dict[int, str]:
    """Reads these images again, and returns a thumbnail's data URL for each."""
    images = zip(indices, records.images(indices), strict=False)
    return {index: figures.thumbnail(image.pixels) for index, image in images}
