"""Looks through the input's other files for what an offered command could name."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from hparams.errors import UserError
from input_pipeline.text import decode_text
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data import class_names
from tputrain.data.convert import classes, corrections, table
from tputrain.data.convert.inputs import Inputs, with_split
from tputrain.data.convert.labels import split_cells
from tputrain.data.convert.labels.file_index import FileIndex
from tputrain.data.convert.labels.sheet import Sheet
from tputrain.data.convert.readers import cvat, formats, json_labels, workbook
from tputrain.data.convert.readers.sources import LabelFile, text_of
from tputrain.data.files import File

_MAX_FILES = 100  # Detection sets have a text file to each image.
_MAX_SPLIT_LISTS = 3000  # Some sets have three to each class.
_HEAD_BYTES = 2**14
_MAX_NAMES_BYTES = 2**23
_MAX_PARSED_BYTES = 2**26
_OF_NAMES = re.compile("(?i)class|label|name|categor|synset|words|mapping")
_OF_SPLITS = re.compile("(?i)split|partition")
_UNHELPFUL = re.compile(f"(?i)submission|licen[cs]e|readme|{corrections.FILE_NAME}")
_STRUCTURED = (*json_labels.SUFFIXES, cvat.SUFFIX, ".labels")  # Lines say nothing of their shape.


class _Mention(NamedTuple):
    """A file whose first lines name images."""

    path: str
    file: File
    lines: list[list[str]]  # The words of each.
    images: set[str]  # The words that name images.
    split: str | None  # What its name says.

    @property
    def width(self) -> int:
        return min(map(len, self.lines))

    @property
    def is_structured(self) -> bool:
        return self.file.name.lower().endswith(_STRUCTURED)


class Hints:
    def __init__(self, opened: Inputs, request: Convert) -> None:
        self._inputs = opened
        self._request = request
        flags = [request.labels, request.split_list, request.file_ids, request.class_names]
        flags += [request.corrections, request.groups]
        paths = {with_split(path)[1] for flag in flags for path in as_list(flag)} - {"none"}
        used = {opened.file(path).name for path in paths}
        self._files = [
            file
            for one in opened.all
            for file in [*one.others, *one.excluded]
            if file.name.lower().endswith(formats.LABEL_SUFFIXES)
            and file.name not in used
            and not _UNHELPFUL.search(posixpath.basename(file.name))
        ]
        self._files.sort(key=lambda file: (file.name.count("/"), -file.size))

    def label_files(self, names: table.Column, labels: Collection[str] = ()) -> list[str]:
        """Returns the likeliest label file of these images, and those of its other splits.

        If `labels` are given, it must hold some of them.
        """
        index = FileIndex(names)
        found = []
        for mention in self._mentions(self._files[:_MAX_FILES], index):
            has_labels = not labels or any(x in labels for line in mention.lines for x in line)
            if has_labels and self._has_columns(mention, index):
                found.append(mention)
        if self._request.labels:  # One with fewer columns is a test set's, which lacks the labels.
            given = self._inputs.file(with_split(as_list(self._request.labels)[0])[1])
            width = len(_words(_head(given).partition("\n")[0]))
            found = [x for x in found if len(x.lines[0]) >= width and x.split]
        if not found:
            return []
        best = max(found, key=lambda x: (x.split == "train", bool(_OF_NAMES.search(x.file.name))))
        by_split = {best.split: best.path}
        for mention in found:
            if best.split and mention.split and len(mention.lines[0]) == len(best.lines[0]):
                by_split.setdefault(mention.split, mention.path)
        return list(by_split.values())

    def split_flags(self, names: table.Column) -> dict[str, Any]:
        """Returns the flags that take the set's own splits, if it seems to have any."""
        index = FileIndex(names)
        of_one_split = [x for x in self._files if split_cells.split_of_file(x.name)]
        candidates = dict.fromkeys(self._files[:_MAX_FILES] + of_one_split[:_MAX_SPLIT_LISTS])
        mentions = []
        for mention in self._mentions(list(candidates), index):
            if mention.is_structured:
                sheet = self._file_sheet(mention, index)
                if sheet is None:
                    continue
                for cells in map(table.distinct, sheet.columns):
                    if len(cells) > 1 and split_cells.are_splits(cells):
                        return {"split_list": [mention.path]}
            mentions.append(mention)
        lists = _one_fold([mention for mention in mentions if mention.split])
        if any(mention.split != "train" for mention in lists):
            return {"split_list": [mention.path for mention in lists]}

        tables = {mention.path for mention in mentions if mention.width > 1}
        for file in self._files[:_MAX_FILES]:
            if _OF_SPLITS.search(posixpath.basename(file.name)):
                path = self._inputs.path_of(file)
                if path in tables:
                    return {"split_list": [path]}
                if self._request.file_ids and len(_words(_head(file))) > 2:
                    return {"split_list": [path]}
                file_ids = None if self._request.labels else self.file_ids(names, file)
                if file_ids:
                    return {"split_list": [path], "file_ids": file_ids}
        return {}

    def file_ids(self, names: table.Column, labels: File) -> str | None:
        """Returns a table that gives other files to the ids that start the rows of `labels`."""
        index = FileIndex(names)
        ids = {words[0] for words in map(_words, _head(labels).splitlines()) if words}
        for mention in self._mentions(self._files[:_MAX_FILES], index):
            pairs = [(x[0], x[1]) for x in mention.lines if len(x) > 1 and x[0] in ids]
            pairs = [(key, name) for key, name in pairs if not name.isdecimal() and index.has(name)]
            if len(pairs) > 1 and any(index.find(key) != index.find(name) for key, name in pairs):
                return mention.path
        return None

    def names_file(self, labels: Collection[str]) -> str | None:
        """Returns a file that names these labels, if they are ids or codes."""
        if not labels or not all(re.search(r"\d", label) for label in labels):
            return None
        for file in self._files[:_MAX_FILES]:
            if _OF_NAMES.search(posixpath.basename(file.name)) and file.size <= _MAX_NAMES_BYTES:
                names = self._names_in(file, labels)
                if names and all(classes.as_number(x) is None and x not in labels for x in names):
                    return self._inputs.path_of(file)
        return None

    def _names_in(self, file: File, labels: Collection[str]) -> list[str]:
        try:
            found = class_names.parse(text_of(file, file.name, self._request.encoding), file.name)
        except (UserError, OSError):
            return []
        keyed = classes.by_keys(found.table, labels) if found.table else None
        if keyed:
            return keyed.names
        are_ids = None not in map(classes.as_number, labels)
        return found.names if are_ids and len(found.names) == len(labels) else []

    def _mentions(self, files: list[File], index: FileIndex) -> list[_Mention]:
        """Returns those of the files that name images, largest first."""
        found = []
        for file in files:
            head = _head(file)
            lines = list(filter(None, map(_words, head.splitlines())))
            words = {*_words(head), *re.split(r'[\n\t,;|"]', head)}
            images = set(filter(index.has_name, words))
            if file.size > _HEAD_BYTES and len(lines) > 1:
                lines.pop()  # It is cut off.
            split = split_cells.split_of_file(file.name)
            mention = _Mention(self._inputs.path_of(file), file, lines, images, split)
            is_whole_list = split and len(images) == len(lines) == 1 == len(lines[0])
            if (
                len(images) >= max(2, 0 if mention.is_structured else len(lines) / 2)
                or is_whole_list
            ):
                found.append(mention)
        return sorted(found, key=lambda mention: -mention.file.size)

    def _has_columns(self, mention: _Mention, index: FileIndex) -> bool:
        if not mention.is_structured:
            return mention.width > 1
        if mention.file.size > _MAX_PARSED_BYTES:
            return True
        try:
            formats.label_sheets(self._source(mention, index))
        except UserError as error:
            return error.code == "ambiguous_label_column"
        return True

    def _file_sheet(self, mention: _Mention, index: FileIndex) -> Sheet | None:
        """Returns None for a file that --split_list would not take."""
        if mention.file.size > _MAX_PARSED_BYTES or mention.file.name.endswith(cvat.SUFFIX):
            return None
        try:
            return formats.file_sheet(self._source(mention, index))
        except UserError:
            return None

    def _source(self, mention: _Mention, index: FileIndex) -> LabelFile:
        return LabelFile(
            mention.path, mention.file, Convert(encoding=self._request.encoding), index
        )


def _one_fold(lists: list[_Mention]) -> list[_Mention]:
    """Returns the split lists of one cross-validation fold, where the input has several folds.

    Lists are alternatives if their names differ only in digits (train1.txt, train2.txt), or if
    they name the same split and share an image. Of those, the shortest name is kept.
    """
    chosen = []
    series = set()
    listed: dict[tuple, set[str]] = {}
    for mention in sorted(lists, key=lambda mention: (len(mention.path), mention.path)):
        folder, name = posixpath.split(mention.path)
        own_series = (folder, re.sub(r"\d", "", name))
        others = listed.setdefault((folder, mention.split), set())
        if own_series not in series and others.isdisjoint(mention.images):
            chosen.append(mention)
            series.add(own_series)
            others |= mention.images
    return chosen


def _words(text: str) -> list[str]:
    return re.findall(r'[^\s,;|"]+', text)


def _head(file: File) -> str:
    try:
        if workbook.is_workbook(file):
            return "".join(workbook.sheets_as_text(file, file.name).values())[:_HEAD_BYTES]
        with file.open() as stream:
            head = stream.read(_HEAD_BYTES)
    except (UserError, OSError):
        return ""
    return decode_text(head)
