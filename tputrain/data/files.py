"""The files that a user hands us, and finding them in a folder."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from tpu_utils import storage

_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}


@dataclass(frozen=True, slots=True)
class File:
    """A file in a folder or an archive."""

    name: str  # Its path below the top, with forward slashes.
    size: int
    modified: int  # Any number that changes when the file does.
    open: Callable[[], IO[bytes]]

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()


def is_junk(name: str) -> bool:
    """Whether a path is, or lies in, something hidden or left by an operating system."""
    return any(part.startswith(".") or part.lower() in _JUNK for part in name.split("/"))


def at(path: str, name: str | None = None) -> File:
    try:
        size, modified = storage.stat(path)
    except OSError:  # A broken link. Opening it will say so.
        size, modified = 0, 0
    name = name or posixpath.basename(path)
    return File(name, size, modified, functools.partial(storage.open_file, path))


def walk(folder: str) -> list[File]:
    """Every file below `folder` that is not junk, in name order. Links are followed."""
    names = _remote_names(folder) if storage.is_remote(folder) else _local_names(folder, "", set())
    return [at(storage.join(folder, name), name) for name in sorted(names)]


def _local_names(folder: str, prefix: str, above: set[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if any(os.path.commonpath([real, path]) == real for path in above):
        return  # A link to a folder that we are inside would never end.
    for entry in list(os.scandir(folder)):
        if is_junk(entry.name):
            continue
        if os.path.isdir(entry):
            yield from _local_names(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif os.path.isfile(entry) or not os.path.exists(entry):  # Reading a pipe would hang.
            yield prefix + entry.name


def _remote_names(folder: str) -> Iterator[str]:
    for parent, _, names in storage.gfile().walk(folder):
        paths = (storage.join(parent, name)[len(folder) :].lstrip("/") for name in names if name)
        yield from (path for path in paths if not is_junk(path))
