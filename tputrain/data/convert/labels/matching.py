"""Matches the rows of a sheet to the images that they name."""

from __future__ import annotations

import posixpath

import numpy as np

from hparams.errors import abbreviate
from tputrain.data.convert import inputs, table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import folder_names, split_cells
from tputrain.data.convert.labels.file_index import FileIndex
from tputrain.data.convert.labels.sheet import Sheet

NO_IMAGE = -1
_SEVERAL = -2


def candidates(sheet: Sheet, column: int, index: FileIndex) -> np.ndarray:
    """Returns each row's image, or NO_IMAGE. `settled` decides the rows that fit several."""

    def image_of(cell: str) -> int:
        found = index.find(cell, sheet.folder)
        if len(found) > 1:
            return _SEVERAL
        return found[0] if found else NO_IMAGE

    return np.fromiter(map(image_of, table.values(sheet.columns[column])), np.int32, len(sheet))


def settled(
    images: np.ndarray, sheet: Sheet, column: int, index: FileIndex, splits: table.Column
) -> np.ndarray:
    """Of several images with one name, takes that in the sheet's folder, or in its row's split."""
    images = images.copy()
    split_of_sheet = split_cells.split_of_file(f"{sheet.folder}/{posixpath.basename(sheet.path)}")
    own_folder = posixpath.basename(sheet.folder)
    for row in np.flatnonzero(images == _SEVERAL).tolist():
        cell = sheet.cell(row, column)
        found = {index.name(image): image for image in index.find(cell, sheet.folder)}
        split = splits[row].as_py() or split_of_sheet
        paths = list(found)
        paths = [x for x in paths if sheet.folder and x.startswith(f"{sheet.folder}/")] or paths
        paths = [x for x in paths if split and folder_names.split_of(x) == split] or paths
        paths = [x for x in paths if own_folder in x.split("/")[:-1]] or paths
        if len(paths) > 1:
            raise _ambiguous(f"{sheet.place(row)}: {cell}", paths)
        images[row] = found[paths[0]]
    return images


def _ambiguous(cell: str, paths: list[str]) -> AmbiguousInput:
    likeliest, *others = sorted(paths, key=_unlikeliness)
    readings = []
    if _unlikeliness(likeliest) != _unlikeliness(others[0]):
        patterns = [inputs.exclude_pattern(_top_folder_apart(x, likeliest)) for x in others]
        readings.append(Reading(f"If it is {likeliest}", exclude=patterns))
    return AmbiguousInput(
        f"{cell} could be any of {abbreviate(paths)}. Write its whole path, or leave the others "
        "out with --exclude.",
        *readings,
        code="ambiguous_file_name",
    )


def _unlikeliness(path: str) -> tuple[bool, bool]:
    is_mask = any(map(folder_names.is_of_masks, path.split("/")[:-1]))
    return is_mask, folder_names.split_of(path) not in (None, "train")


def _top_folder_apart(path: str, other: str) -> str:
    """Returns the topmost folder of `path` that does not hold `other`."""
    depth = len(posixpath.commonprefix([path.split("/"), other.split("/")]))
    return "/".join(path.split("/")[: depth + 1])
