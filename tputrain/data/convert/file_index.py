"""Finds the image that a cell of a label file means."""

from __future__ import annotations

import collections
import posixpath

from hparams.errors import printable
from tputrain.data.class_names import tidy
from tputrain.data.files import File


def spelling(cell: str) -> str:
    return posixpath.normpath(tidy(cell).replace("\\", "/"))


class FileIndex:
    """A cell may lack the extension or the first folders, add folders of another machine in
    front, or differ in case."""

    def __init__(self, images: list[File]) -> None:
        self._exact = {spelling(printable(image.name)): image for image in images}
        self._by_ending: dict[str, list[File]] = collections.defaultdict(list)
        for name, image in self._exact.items():
            for ending in _endings(name.casefold()):
                for key in {ending, posixpath.splitext(ending)[0]}:
                    self._by_ending[key].append(image)

    def find(self, cell: str) -> list[File]:
        """Every image that fits: none, one, or several if the cell is ambiguous."""
        path = spelling(cell)
        if path in self._exact:
            return [self._exact[path]]
        whole, *shorter = _endings(path.casefold())
        if whole in self._by_ending:
            return self._by_ending[whole]
        for ending in shorter:
            # Only an image's whole path will do here, or cat/1.jpg would find dog/1.jpg.
            depth = ending.count("/")
            fits = [f for f in self._by_ending.get(ending, ()) if f.name.count("/") == depth]
            if fits:
                return fits
        return []


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
