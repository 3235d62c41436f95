"""A --labels in JSON or JSON Lines: a known tool's export, or any plain list or mapping."""

from __future__ import annotations

import dataclasses
import posixpath
import re
from typing import Any

from hparams.errors import UserError, abbreviate
from tputrain.data.convert import coco, columns, json_text, label_studio, rows, table, vertex_ai
from tputrain.data.convert.listing import Listing
from tputrain.data.convert.source import Source
from tputrain.data.convert.split_cells import split_in

SUFFIXES = (".json", ".jsonl", ".ndjson")
_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_SAMPLE = 100

Record = dict[str, Any]


def read(source: Source) -> Listing | None:
    if not is_json(source):
        return None
    content = _content(source)
    for export in (coco.read, label_studio.read, vertex_ai.read):
        if listing := export(source, content):
            return listing
    names = None
    match content:
        case {"classes": [str(), *_] as names, "labels": dict() | list() as content}:
            pass  # FiftyOne's labels.json.
    records = _records(content, source)
    if records and all(record.keys() <= {"file", "split"} for record in records):
        raise UserError(
            f"{source.path} lists images, but no labels. If it gives their splits, pass it as "
            "--split_list.",
            code="no_labels",
        )
    folder = posixpath.dirname(source.files[0].name)
    class_names = {"label": list(map(str, names))} if names else None
    return rows.listing(
        source,
        table.of_records(
            source.path, records, class_names=class_names, unit="entry", folder=folder
        ),
    )


def is_json(source: Source) -> bool:
    if not source.files[0].name.lower().endswith(SUFFIXES):
        return bool(_START.match(source.text))
    json_text.check_size(source.files[0].size, source.path)
    return True


def file_table(source: Source) -> table.Table:
    """For a list of images that need not have labels."""
    found = table.of_records(source.path, _records(_content(source), source), unit="entry")
    evidence = columns.file_evidence((row.cells for row in found.rows), source.images)
    if not evidence:
        raise UserError(
            f"{source.path} names none of the labelled images.", code="no_matching_images"
        )
    return dataclasses.replace(found, file_column=max(evidence, key=evidence.__getitem__))


def _content(source: Source) -> Any:
    found = json_text.values(source.text, source.path)
    return found[0] if len(found) == 1 and not _is_record(found[0], source) else found


def _is_record(value: Any, source: Source) -> bool:
    """As the only line of a file is, or Label Studio's file for one task."""
    if not isinstance(value, dict):
        return False
    return label_studio.is_task(value) or (
        _name_images(list(value.values()), source) and not _name_images(list(value), source)
    )


def _records(content: Any, source: Source) -> list[Record]:
    if isinstance(content, list):
        return [_record(entry, at, source) for at, entry in enumerate(content, 1)]
    if isinstance(content, dict):
        parts = {key: part for key, part in content.items() if isinstance(part, dict | list)}
        of_files = [key for key, part in parts.items() if _name_images(list(part), source)]
        splits = list(filter(split_in, parts))  # Beside them there may be a list of the classes.
        if splits and (splits == [*parts] or len(splits) > 1 and {*of_files} <= {*splits}):
            return [{**x, "split": key} for key in splits for x in _records(parts[key], source)]
        if not of_files and any(map(source.images.has, content)):
            return [
                {**value, "file": key} if isinstance(value, dict) else {"file": key, "label": value}
                for key, value in content.items()
            ]
        if len(parts) == 1:  # Beside notes such as a version.
            return _records(parts.popitem()[1], source)
        if of_files and all(isinstance(part, list) for part in content.values()):
            if len(of_files) > 1 and not any(map(table.role, parts)):
                return [{"file": file, "label": [key]} for key in parts for file in parts[key]]
            if len({len(part) for part in parts.values()}) == 1:
                return [
                    dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)
                ]
    keys = f" Its keys: {abbreviate(list(content))}." if isinstance(content, dict) else ""
    raise UserError(
        f"{source.path} does not pair images of --input with labels in a known way.{keys} Write "
        'entries such as {"file": "1.jpg", "label": "cat"}, one a line or in a list.',
        code="unknown_label_format",
    )


def _record(entry: Any, number: int, source: Source) -> Record:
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


def _name_images(values: list[Any], source: Source) -> bool:
    """Numbers do not count: with images called 1.jpg and 2.jpg, class ids would."""
    texts = (value for value in values[:_SAMPLE] if isinstance(value, str))
    return any(source.images.has(text) for text in texts if not text.isdecimal())
