"""Finds the image that a cell of a label file means."""

from __future__ import annotations

import array
import bisect
import functools
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np
import pyarrow.compute as pc

from tputrain.data.class_names import tidy
from tputrain.data.convert import table
from tputrain.data.convert.table import Column

_ADDRESS = re.compile(r"/|\w+://[^\[\]]*$")
_UPLOAD = re.compile(r"(?:.*/)?upload/(?:\d+/)?[0-9a-f]{8}-(.+)")  # Label Studio's.
_NUMBER = re.compile(r"0*(\d+)(?:\.0|\.[a-z]\w*)?", re.IGNORECASE)


def spelling(cell: str) -> str:
    return posixpath.normpath(tidy(cell).replace("\\", "/"))


class FileIndex:
    """Looks images up by name. An image is its position in `names`.

    A cell may lack the extension, the first folders or a number's leading zeros. It may differ in
    case, have another machine's folders in front, or be an address that a labelling tool gave it.
    """

    def __init__(
        self, names: Column, template: str = "{}", file_by_id: Mapping[str, str] | None = None
    ) -> None:
        self.names = names
        self._template = template
        self._file_by_id = file_by_id
        self._by_ending: dict[int, _HashIndex] = {}  # By the number of folders in the ending.

    def __len__(self) -> int:
        return len(self.names)

    def name(self, image: int) -> str:
        return self.names[image].as_py()

    def has(self, cell: str, folder: str = "") -> bool:
        return bool(self.find(cell, folder))

    def find(self, cell: str, folder: str = "") -> list[int]:
        """Returns the images that fit best: none, one, or several if the cell is ambiguous.

        A relative path may start at `folder`.
        """
        if self._file_by_id is not None:
            cell = self._file_by_id.get(cell, "")
        if not cell:
            return []
        for found in self._attempts(self._template.replace("{}", cell), folder):
            if found:
                return found
        return []

    def has_name(self, word: str) -> bool:
        """A stricter `has`, for any word of a text: 7 is not taken for 007.jpg."""
        return any(self._endings(spelling(word))) if word.isdecimal() else self.has(word)

    def _attempts(self, cell: str, folder: str) -> Iterator[list[int]]:
        """Yields the images that fit in each way, from the strictest to the loosest."""
        path = spelling(cell)
        if folder:
            yield self._by_path.find(spelling(f"{folder}/{path}"))
        yield self._by_path.find(path)
        yield from self._endings(path)

        if _ADDRESS.match(cell):
            address = urlsplit(cell)
            query = parse_qs(address.query)
            [path, *_] = query.get("d") or query.get("filepath") or [unquote(address.path)]
            yield from self._endings(spelling(path))
        upload = _UPLOAD.fullmatch(path)
        if upload:
            yield self._by_upload_name.find(_upload_name(upload[1]))
        number = _NUMBER.fullmatch(path)
        if number:
            yield self._by_number.find(number[1])

    def _endings(self, path: str) -> Iterator[list[int]]:
        parts = path.casefold().lstrip("/").split("/")
        for depth in reversed(range(min(len(parts), self._max_depth + 1))):
            if depth not in self._by_ending:
                self._by_ending[depth] = _HashIndex(self.names, functools.partial(_ending, depth))
            found = self._by_ending[depth].find("/".join(parts[-depth - 1 :]))
            # If the cell has more folders, only an image's whole path will do, or cat/1.jpg
            # would find dog/1.jpg.
            if depth + 1 < len(parts):
                found = [image for image in found if self.name(image).count("/") == depth]
            yield found

    @functools.cached_property
    def _max_depth(self) -> int:
        return pc.max(pc.count_substring(self.names, "/")).as_py() or 0

    @functools.cached_property
    def _by_path(self) -> _HashIndex:
        return _HashIndex(self.names, lambda name: [spelling(name)])

    @functools.cached_property
    def _by_upload_name(self) -> _HashIndex:
        return _HashIndex(self.names, lambda name: [_upload_name(posixpath.basename(name))])

    @functools.cached_property
    def _by_number(self) -> _HashIndex:
        def number(name: str) -> list[str]:
            match = _NUMBER.fullmatch(posixpath.basename(name))
            return [match[1]] if match else []

        return _HashIndex(self.names, number)


class _HashIndex:
    """Maps keys to images through sorted 64-bit hashes, in a tenth of a dictionary's memory."""

    def __init__(self, names: Column, keys_of: Callable[[str], Iterable[str]]) -> None:
        hashes = array.array("q")
        images = array.array("i")
        for image, name in enumerate(table.values(names)):
            for key in keys_of(name):
                hashes.append(hash(key))
                images.append(image)
        order = np.argsort(hashes, kind="stable")
        self._hashes = np.asarray(hashes)[order].data
        self._images = np.asarray(images)[order].data

    def find(self, key: str) -> list[int]:
        wanted = hash(key)
        position = bisect.bisect_left(self._hashes, wanted)
        found = []
        while position < len(self._hashes) and self._hashes[position] == wanted:
            found.append(self._images[position])
            position += 1
        return found


def _ending(depth: int, name: str) -> list[str]:
    """Returns the path's last `depth` folders and its name, with and without the extension."""
    parts = spelling(name).casefold().split("/")
    if len(parts) <= depth:
        return []
    ending = "/".join(parts[-depth - 1 :])
    stem, _, extension = ending.rpartition(".")
    has_extension = stem and "/" not in extension
    return [ending, stem] if has_extension else [ending]


def _upload_name(name: str) -> str:
    """Label Studio turns the spaces in an upload's name to `_`, and drops most punctuation."""
    return re.sub(r"[^-\w.]", "", tidy(name).replace(" ", "_")).casefold()
