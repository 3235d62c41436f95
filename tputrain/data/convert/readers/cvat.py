"""CVAT's XML for images, in which a `tag` labels a whole image."""

from __future__ import annotations

import io
from typing import Any
from xml.etree import ElementTree

from hparams.errors import UserError
from tputrain.data.convert import table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import sheet
from tputrain.data.convert.labels.sheet import Sheet
from tputrain.data.convert.readers import json_text
from tputrain.data.convert.readers.sources import LabelFile

SUFFIX = ".xml"


def read(source: LabelFile) -> Sheet | None:
    if not source.has_suffix(SUFFIX):
        return None
    json_text.check_size(source.file.size, source.path)
    try:
        # Given text, the parser ignores the declared encoding, which a re-saved file has outlived.
        root = ElementTree.parse(io.StringIO(source.text.lstrip())).getroot()
    except ElementTree.ParseError as error:
        raise UserError(
            f"{source.path} is not XML ({error}). Export it again.", code="bad_annotation"
        ) from None
    images = root.findall("image")
    if not any(image.find("tag") is not None for image in images):
        raise UserError(
            f"{source.path} has no tags on whole images, as CVAT's export `CVAT for images` does. "
            "For the kinds of object in each image, export the task as COCO.",
            code="no_image_level_labels",
        )
    found = sheet.of_records(source.path, map(_record, images), "image", label_headers=["label"])
    tags = {tag.get("label") for tag in root.findall("image/tag")}
    if len(tags) == 1 and not source.request.label_column:
        _check_attributes(found, str(tags.pop()), source)
    return found


def _check_attributes(found: Sheet, tag: str, source: LabelFile) -> None:
    """Where all images have the same tag, the classes are likely in one of its attributes."""
    readings = [
        Reading(f"If the labels are in {header}", label_column=header)
        for header, column in zip(found.headers, found.columns, strict=True)
        if header.startswith(f"{tag}.") and len(set(table.distinct(column)) - {""}) > 1
    ]
    if not readings:
        return
    if source.request.extend or source.request.class_names:
        readings.append(Reading("If the tag is the class", label_column="label"))
    raise AmbiguousInput(
        f"Every tag in {source.path} is {tag!r}, and only their attributes differ.",
        *readings,
        code="ambiguous_label_column",
    )


def _record(image: ElementTree.Element) -> dict[str, Any]:
    tags = image.findall("tag")
    record: dict[str, Any] = {
        "file": image.get("name"),
        "label": [tag.get("label") for tag in tags] or None,
    }
    if image.get("subset", "default") != "default":
        record["subset"] = image.get("subset")
    for tag in tags:
        for attribute in tag.findall("attribute"):
            record[f"{tag.get('label')}.{attribute.get('name')}"] = attribute.text
    return record
