"""What a reader is given."""

from __future__ import annotations

import dataclasses
import functools
import posixpath

from hparams.errors import UserError, abbreviate
from input_pipeline.split_names import split_named
from input_pipeline.text import decode_text
from tputrain.api.requests import Convert
from tputrain.data.convert import table
from tputrain.data.convert.inputs import Input
from tputrain.data.convert.labels import folder_names, paths
from tputrain.data.convert.labels.file_index import FileIndex
from tputrain.data.convert.readers import workbook
from tputrain.data.convert.stores import Stores
from tputrain.data.files import File


@dataclasses.dataclass(frozen=True)
class LabelFile:
    """A file that a flag names, such as --labels."""

    path: str  # As the user gave it.
    file: File
    request: Convert
    images: FileIndex  # Those that it may name.

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.file.name)

    def has_suffix(self, *suffixes: str) -> bool:
        return self.file.name.lower().endswith(suffixes)

    @functools.cached_property
    def text(self) -> str:
        return text_of(self.file, self.path, self.request.encoding)


def text_of(file: File, path: str, encoding: str | None) -> str:
    """Returns a text file's content, or a workbook's one sheet as tab-separated text."""
    if not workbook.is_workbook(file):
        text = decode_text(file.read(), encoding)
        if "\0" in text:
            raise UserError(
                f"{path} is not text, nor in another format that is read. Save it as CSV.",
                code="not_plain_text",
            )
        return text
    sheets = workbook.sheets_as_text(file, path)
    if len(sheets) > 1:
        raise UserError(
            f"{path} has several sheets: {abbreviate(list(sheets))}. Save the one that is meant as "
            "a file of its own.",
            code="several_sheets",
        )
    return "".join(sheets.values())


@dataclasses.dataclass(frozen=True)
class DataSet:
    """One --input, which may bring its own labels."""

    input: Input
    request: Convert
    stores: Stores

    @property
    def path(self) -> str:
        return self.input.path

    @property
    def files(self) -> list[File]:
        """Those that are not images."""
        return self.input.others

    @property
    def has_images(self) -> bool:
        return len(self.input.images) > 0

    def has_other_labels(self) -> bool:
        """Whether a flag labels the image files, or they lie in class folders. That comes first."""
        if self.request.labels or self.request.class_from:
            return self.has_images
        found = []
        for folder in table.distinct(paths.folders_of(self.input.images)):
            names = f"{folder}/".removeprefix(self.input.prefix).split("/")
            found.append([name for name in names if _may_be_class(name)])
        found = list(filter(None, found))
        shared = len(posixpath.commonprefix(found))
        classes = {path[shared] for path in found if path[shared:]}
        has_class_folders = len(classes) > 1 and not folder_names.are_holders(classes)
        return has_class_folders and not self.request.label_column


def _may_be_class(name: str) -> bool:
    return bool(name) and not folder_names.is_plain_holder(name) and not split_named(name)
