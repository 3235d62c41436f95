"""Finds the image that a cell of a label file means."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence

from hparams.errors import printable
from tputrain.data.class_names import tidy
from tputrain.data.convert.lookup import Lookup
from tputrain.data.files import File, Files

Entry = tuple[int, File]  # An image, after its position in the index.


def spelling(cell: str) -> str:
    return posixpath.normpath(tidy(cell).replace("\\", "/"))


def spelt_name(file: File) -> str:
    return spelling(printable(file.name))


class FileIndex:
    """A cell may lack the extension or the first folders, add folders of another machine in
    front, or differ in case. Nothing is done until it is first asked."""

    def __init__(
        self,
        images: Iterable[File],
        template: str = "{}",
        file_of_id: Callable[[str], str] | None = None,
    ) -> None:
        self._images, self._template, self._file_of_id = images, template, file_of_id
        self._by_ending: dict[int, Lookup[File]] = {}  # By the number of folders in it.

    @functools.cached_property
    def files(self) -> Sequence[File]:
        return self._images if isinstance(self._images, Sequence) else Files(self._images)

    def has(self, cell: str, folder: str = "") -> bool:
        return any(self._fits(cell, folder))

    def find(self, cell: str, folder: str = "") -> list[Entry]:
        """Every image that fits: none, one, or several if the cell is ambiguous. A path may start
        at `folder`."""
        if len(found := list(self._fits(cell, folder))) < 2:
            return found
        return list({spelt_name(entry[1]): entry for entry in found}.values())

    def _fits(self, cell: str, folder: str) -> Iterator[Entry]:
        if self._file_of_id:
            cell = self._file_of_id(cell)
        if not cell:
            return
        path = spelling(self._template.replace("{}", cell))
        is_found = False
        for exact in (spelling(f"{folder}/{path}"), path) if folder else (path,):
            for entry in self._exact.entries(exact):
                is_found = True
                yield entry
            if is_found:
                return
        parts = path.casefold().lstrip("/").split("/")
        for depth in reversed(range(min(len(parts), self._most_folders + 1))):
            for entry in self._with_ending(depth).entries("/".join(parts[-depth - 1 :])):
                # If the cell has more, only an image's whole path will do, or cat/1.jpg would
                # find dog/1.jpg.
                if depth + 1 == len(parts) or entry[1].name.count("/") == depth:
                    is_found = True
                    yield entry
            if is_found:
                return

    @functools.cached_property
    def _exact(self) -> Lookup[File]:
        return Lookup(self.files, lambda file: (spelt_name(file),))

    @functools.cached_property
    def _most_folders(self) -> int:
        return max((spelt_name(file).count("/") for file in self.files), default=0)

    def _with_ending(self, depth: int) -> Lookup[File]:
        if depth not in self._by_ending:
            self._by_ending[depth] = Lookup(self.files, functools.partial(_endings, depth))
        return self._by_ending[depth]


def _endings(depth: int, file: File) -> tuple[str, ...]:
    """The path's last `depth` folders and the name, with and without its extension."""
    if len(parts := spelt_name(file).casefold().split("/")) <= depth:
        return ()
    ending = "/".join(parts[-depth - 1 :])
    return ending, posixpath.splitext(ending)[0]
