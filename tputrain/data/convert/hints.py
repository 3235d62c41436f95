"""Looks through the input's other files for what a corrected command could name. It takes none."""

from __future__ import annotations

import contextlib
import heapq
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from hparams.errors import UserError
from input_pipeline.text import decode_text
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data import class_names
from tputrain.data.convert import advice, classes, json_labels
from tputrain.data.convert.contents import Contents, with_split
from tputrain.data.convert.file_index import FileIndex
from tputrain.data.convert.source import Source
from tputrain.data.convert.split_cells import are_splits, split_of_file
from tputrain.data.files import File

_MOST_FILES = 100  # Detection sets have a text file to each image.
_HEAD_BYTES = 2**14
_NAMES = re.compile("(?i)class|label|name|categor|synset|words|mapping")
_SPLITS = re.compile("(?i)split|partition")
_UNHELPFUL = re.compile("(?i)submission|licen[cs]e|readme")
_MOST_NAME_BYTES = 2**23
_MOST_JSON_BYTES = 2**26


class Mention(NamedTuple):
    """A text file whose first lines name images."""

    path: str
    file: File
    lines: list[list[str]]  # The words of each.
    split: str | None

    @property
    def width(self) -> int:
        return min(map(len, self.lines))

    @property
    def is_json(self) -> bool:
        return self.file.name.lower().endswith(json_labels.SUFFIXES)


def mentions(contents: Contents, request: Convert, index: FileIndex) -> list[Mention]:
    """Largest first. Those that the command names already are left out."""
    found = []
    for file in _texts(contents, request):
        head = _head(file)
        lines = [re.findall(r'[^\s,;|"]+', line) for line in head.splitlines() if line.strip()]
        words = {*(word for line in lines for word in line), *re.split(r'[\r\n\t,;|"]', head)}
        is_json = ".json" in file.name.lower()
        if lines and sum(index.has(word) for word in words) >= max(
            2, 0 if is_json else len(lines) / 2
        ):
            lines = lines[:-1] if file.size > _HEAD_BYTES and lines[1:] else lines
            found.append(Mention(contents.path_of(file), file, lines, split_of_file(file.name)))
    return sorted(found, key=lambda mention: -mention.file.size)


def label_files(
    contents: Contents, request: Convert, images: Iterable[File], names: Collection[str] = ()
) -> list[str]:
    """The likeliest label file of these images, with those of its other splits. It must hold some
    of the classes' `names`, if there are any."""
    index = FileIndex(images)
    found = [
        one
        for one in mentions(contents, request, index)
        if (not names or any(x in names for line in one.lines for x in line))
        and (_has_labels(one, request, index) if one.is_json else one.width > 1)
    ]
    if request.labels:  # One with fewer columns is a test set's, which lacks the labels.
        given = _head(contents.file(with_split(as_list(request.labels)[0])[1])).splitlines()
        width = len(re.findall(r'[^\s,;|"]+', given[0])) if given else 0
        found = [one for one in found if len(one.lines[0]) >= width and one.split]
    if not found:
        return []
    best = max(found, key=lambda one: (one.split == "train", bool(_NAMES.search(one.file.name))))
    by_split = {best.split: best.path}
    for one in found if best.split else ():
        if one.split and len(one.lines[0]) == len(best.lines[0]):
            by_split.setdefault(one.split, one.path)
    return list(by_split.values())


def own_splits(contents: Contents, request: Convert, index: FileIndex) -> dict[str, Any]:
    """Flags for the first list of each split, or else for a table of splits."""
    found = []
    for one in mentions(contents, request, index):
        if not one.is_json:
            found.append(one)
        elif columns := _json_columns(Source(one.path, [one.file], request, index)):
            if any(are_splits(cells) and len(set(cells)) > 1 for cells in columns):
                return {"split_list": [one.path]}
            found += [one] * bool(one.split)
    by_split: dict[str, str] = {}
    for one in sorted(found, key=lambda one: (len(one.path), one.path)):
        if one.split:
            by_split.setdefault(one.split, one.path)
    if by_split.keys() - {"train"}:
        return {"split_list": list(by_split.values())}
    tables = {one.path for one in found if one.width > 1}
    for file in _texts(contents, request):
        if not _SPLITS.search(posixpath.basename(file.name)):
            continue
        if (path := contents.path_of(file)) in tables:
            return {"split_list": [path]}
        if not (request.labels or request.file_ids) and (
            ids := file_ids(contents, request, index, file)
        ):
            return {"split_list": [path], "file_ids": ids}
    return {}


def file_ids(contents: Contents, request: Convert, index: FileIndex, labels: File) -> str | None:
    """A table that gives a file to the ids with which the rows of `labels` start."""
    starts = {re.split(r"[\s,;|]", line.strip())[0] for line in _head(labels).splitlines()}
    for one in mentions(contents, request, index):
        if one.width > 1 and len(starts & {line[0] for line in one.lines}) > 1:
            return one.path
    return None


def names_file(contents: Contents, request: Convert, labels: Collection[str]) -> str | None:
    """A file that names these labels, which are ids or codes."""
    if not all(re.search(r"\d", label) for label in labels):
        return None
    for file in _texts(contents, request):
        if not _NAMES.search(posixpath.basename(file.name)) or file.size > _MOST_NAME_BYTES:
            continue
        with contextlib.suppress(UserError, OSError), advice.quietly():
            read = class_names.parse(
                decode_text(file.read(), file.name, request.encoding), file.name
            )
            if read.table and classes.key_column(read.table, labels):
                names = read.table.names
            elif len(read.names) == len(labels) and None not in map(classes.as_number, labels):
                names = read.names
            else:
                continue
            if all(classes.as_number(name) is None and name not in labels for name in names):
                return contents.path_of(file)
    return None


def _has_labels(one: Mention, request: Convert, index: FileIndex) -> bool:
    """JSON's lines say nothing of its shape, so it is tried. A large file is taken on trust."""
    try:
        with advice.quietly():
            source = Source(one.path, [one.file], Convert(encoding=request.encoding), index)
            return one.file.size > _MOST_JSON_BYTES or bool(json_labels.read(source))
    except (UserError, OSError) as error:
        return isinstance(error, advice.Mendable)


def _json_columns(source: Source) -> list[list[str]]:
    """None of a file that --split_list would not take."""
    if source.files[0].size <= _MOST_JSON_BYTES:
        with contextlib.suppress(UserError, OSError), advice.quietly():
            rows = json_labels.file_table(source).rows
            return list(map(list, zip(*(row.cells for row in rows), strict=True)))
    return []


def _texts(contents: Contents, request: Convert) -> Iterator[File]:
    flags = [request.labels, request.split_list, request.file_ids, request.class_names]
    flags += [request.corrections, request.groups]
    used = {contents.file(with_split(path)[1]).name for flag in flags for path in as_list(flag)}
    texts = (
        file
        for file in contents.texts
        if file.name not in used and not _UNHELPFUL.search(posixpath.basename(file.name))
    )
    yield from heapq.nsmallest(_MOST_FILES, texts, lambda file: (file.name.count("/"), -file.size))


def _head(file: File) -> str:
    """Only to look for names in, so what does not decode may go."""
    with contextlib.suppress(OSError), file.open() as stream:
        return stream.read(_HEAD_BYTES).replace(b"\0", b"").decode("utf-8-sig", "ignore")
    return ""
