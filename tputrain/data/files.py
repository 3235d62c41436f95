"""The files that a user hands us, and finding them in a folder."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from tpu_utils import storage

_JUNK = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}


class File(NamedTuple):
    """A file in a folder or an archive."""

    name: str  # Its path below the top, with forward slashes.
    size: int
    modified: int  # Any number that changes when the file does.
    open: Callable[[], IO[bytes]]
    offset: int = 0  # Where an archive's member lies in the scratch file.

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()


def is_junk(name: str) -> bool:
    """Whether a path is, or lies in, something hidden or left by an operating system."""
    is_hidden = name.startswith(".") or "/." in name
    return is_hidden or not _JUNK.isdisjoint(name.lower().split("/"))


def at(path: str, name: str | None = None) -> File:
    return with_stat(path, name or posixpath.basename(path), stat(path))


def stat(path: str) -> tuple[int, int]:
    """Returns a file's size and modification time."""
    try:
        return storage.stat(path)
    except OSError:  # A broken link. Opening it will say so.
        return 0, 0


def with_stat(path: str, name: str, size_and_time: tuple[int, int]) -> File:
    return File(name, *size_and_time, functools.partial(storage.open_file, path))


def walk(folder: str) -> Iterator[File]:
    """Yields the files that `names_below` names."""
    top = storage.join(folder, "")
    return (at(top + name, name) for name in names_below(folder))


def names_below(folder: str) -> Iterator[str]:
    """Names every file below `folder` that is not junk, in name order. Links are followed."""
    if storage.is_remote(folder):
        return iter(sorted(_remote_names(folder)))
    return _local_names(folder, "", set())


def _local_names(folder: str, prefix: str, ancestors: set[str]) -> Iterator[str]:
    """Yields the relative path of every file below `folder`, in the order of their names."""
    real = os.path.realpath(folder)
    if any(os.path.commonpath([real, path]) == real for path in ancestors):
        return  # A link to a folder that we are inside would never end.
    for name in sorted(_entries(folder)):
        if name.endswith("/"):
            yield from _local_names(os.path.join(folder, name), prefix + name, ancestors | {real})
        else:
            yield prefix + name


def _entries(folder: str) -> Iterator[str]:
    """Yields the names in a folder. Those of subfolders end in a slash."""
    for entry in os.scandir(folder):
        if is_junk(entry.name):
            continue
        if entry.is_file(follow_symlinks=False):  # Known without asking the disk.
            yield entry.name
        elif os.path.isdir(entry):
            yield f"{entry.name}/"
        elif os.path.isfile(entry) or not os.path.exists(entry):  # Reading a pipe would hang.
            yield entry.name


def _remote_names(folder: str) -> Iterator[str]:
    for parent, _, names in storage.gfile().walk(folder):
        paths = (storage.join(parent, name)[len(folder) :].lstrip("/") for name in names if name)
        yield from (path for path in paths if not is_junk(path))
