"""A --labels in JSON or JSON Lines: a known tool's export, or any plain list or mapping."""

from __future__ import annotations

import re
from typing import Any

from hparams.errors import UserError, abbreviate
from tputrain.data.convert.labels import sheet
from tputrain.data.convert.labels.sheet import Sheet, role
from tputrain.data.convert.labels.split_cells import split_in
from tputrain.data.convert.readers import coco, json_text, label_studio, vertex_ai
from tputrain.data.convert.readers.sources import LabelFile

SUFFIXES = (".json", ".jsonl", ".ndjson")
_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_SAMPLE = 100

Record = dict[str, Any]


def read(source: LabelFile) -> Sheet | None:
    if not is_json(source):
        return None
    content = _content(source)
    for export in (coco, label_studio, vertex_ai):
        found = export.from_json(source, content)
        if found is not None:
            return found
    class_names = {}
    match content:
        case {"classes": [str(), *_] as names, "labels": dict() | list() as content}:  # FiftyOne's.
            class_names["label"] = list(map(str, names))
        case {"_via_img_metadata": dict() as content}:  # A VIA project.
            pass
    records = _records(content, source)
    if records and all(record.keys() <= {"file", "split"} for record in records):
        raise UserError(
            f"{source.path} lists images, but no labels. If it gives their splits, pass it as "
            "--split_list.",
            code="no_labels",
        )
    return sheet.of_records(source.path, records, "entry", class_names=class_names)


def is_json(source: LabelFile) -> bool:
    if not source.has_suffix(*SUFFIXES):
        return bool(_START.match(source.text))
    json_text.check_size(source.file.size, source.path)
    return True


def file_sheet(source: LabelFile) -> Sheet:
    """For a list of images that need not have labels."""
    return sheet.of_records(source.path, _records(_content(source), source), "entry")


def _content(source: LabelFile) -> Any:
    found = json_text.values(source.text, source.path)
    return found[0] if len(found) == 1 and not _is_record(found[0], source) else found


def _is_record(value: Any, source: LabelFile) -> bool:
    """As the only line of a file is, or Label Studio's file for one task."""
    if not isinstance(value, dict):
        return False
    return label_studio.is_task(value) or (
        _name_images(list(value.values()), source) and not _name_images(list(value), source)
    )


def _records(content: Any, source: LabelFile) -> list[Record]:
    if isinstance(content, list):
        return [_record(entry, number, source) for number, entry in enumerate(content, 1)]
    records = _records_of_object(content, source) if isinstance(content, dict) else None
    if records is None:
        keys = f" Its keys: {abbreviate(list(content))}." if isinstance(content, dict) else ""
        raise UserError(
            f"{source.path} does not pair images of --input with labels in a known way.{keys} "
            'Write entries such as {"file": "1.jpg", "label": "cat"}, one a line or in a list.',
            code="unknown_label_format",
        )
    return records


def _records_of_object(content: dict[str, Any], source: LabelFile) -> list[Record] | None:
    parts = {key: part for key, part in content.items() if isinstance(part, dict | list)}
    of_files = [key for key, part in parts.items() if _name_images(list(part), source)]
    splits = list(filter(split_in, parts))
    # Beside the splits there may be a list of the classes.
    if splits and (splits == list(parts) or (len(splits) > 1 and set(of_files) <= set(splits))):
        return [{**x, "split": key} for key in splits for x in _records(parts[key], source)]
    if not of_files and any(map(source.images.has, content)):  # By file.
        return [
            {**value, "file": key} if isinstance(value, dict) else {"file": key, "label": value}
            for key, value in content.items()
        ]
    if content and all(_is_record(value, source) for value in content.values()):  # By VIA's ids.
        return list(content.values())
    if len(parts) == 1:  # Beside notes such as a version.
        return _records(parts.popitem()[1], source)
    if of_files and all(isinstance(part, list) for part in content.values()):
        if len(of_files) > 1 and not any(map(role, parts)):  # By class.
            return [{"file": file, "label": [key]} for key in parts for file in parts[key]]
        if len({len(part) for part in parts.values()}) == 1:  # By column.
            return [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]
    return None


def _record(entry: Any, number: int, source: LabelFile) -> Record:
    match entry:
        case dict():
            return entry
        case str():
            return {"file": entry}
        case [str() as file, label]:
            return {"file": file, "label": label}
        case list():
            return {str(column): value for column, value in enumerate(entry, 1)}
    raise UserError(
        f"{source.path}, entry {number}: {str(entry)[:60]!r} is not an image with its label. "
        'Write entries such as {"file": "1.jpg", "label": "cat"}.',
        code="bad_annotation",
    )


def _name_images(values: list[Any], source: LabelFile) -> bool:
    """Numbers do not count: with images called 1.jpg and 2.jpg, class ids would."""
    texts = (value for value in values[:_SAMPLE] if isinstance(value, str))
    return any(source.images.has(text) for text in texts if not text.isdecimal())
