"""Where the images' bytes are. A row of the table names its store by a position in a list.

Stores can be pickled, so that a task can take them to another process.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from tpu_utils import storage
from tputrain.data.files import File

Row = Mapping[str, Any]
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")


@dataclasses.dataclass(frozen=True)
class Folder:
    """Image files in a local folder or a bucket."""

    path: str
    prefix: str = ""  # The start of the rows' names that is not part of the path.

    def read(self, row: Row) -> bytes:
        path = storage.join(self.path, row["file"].removeprefix(self.prefix))
        if "\\x" in path and not storage.exists(path):
            path = os.fsdecode(unescaped(path))
        return storage.read_bytes(path)


@dataclasses.dataclass(frozen=True)
class Scratch:
    """Image files end to end in the scratch file. Only this process and its forks can read them."""

    descriptor: int

    def read(self, row: Row) -> bytes:
        return os.pread(self.descriptor, row["size"], row["offset"])


@dataclasses.dataclass(frozen=True)
class Arrays(Scratch):
    """Arrays of one shape and type in the scratch file."""

    dtype: np.dtype
    shape: tuple[int, ...]

    def array(self, content: bytes) -> np.ndarray:
        return np.frombuffer(content, self.dtype).reshape(self.shape)


Store = Folder | Scratch


class Stores:
    """The stores of one conversion.

    What comes in an archive or an array is copied into one nameless scratch file. So it can be read
    in any order, no member's name reaches the file system, and a killed run leaves nothing behind.
    """

    SCRATCH = 0  # The position of the store of files that `copy` makes.

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.all: list[Store] = [Scratch(self._file.fileno())]

    def add(self, store: Store) -> int:
        self.all.append(store)
        return len(self.all) - 1

    def add_arrays(self, dtype: np.dtype, shape: tuple[int, ...]) -> int:
        return self.add(Arrays(self._file.fileno(), dtype, shape))

    def copy(self, name: str, content: IO[bytes], modified: int) -> File:
        offset = self._file.tell()
        try:
            shutil.copyfileobj(content, self._file)
            self._file.flush()
        except OSError as error:  # A full disk's message must say which disk.
            error.filename = f"$TMPDIR={tempfile.gettempdir()}"
            raise
        size = self._file.tell() - offset
        return File(name, size, modified, functools.partial(self._open, offset, size), offset)

    def file(self, row: Row) -> File:
        """Returns a row's image as a file."""
        store = self.all[row["store"]]

        def opened() -> IO[bytes]:
            return io.BytesIO(store.read(row))

        return File(row["file"], row["size"], row["modified"], opened, row["offset"])

    def _open(self, offset: int, size: int) -> IO[bytes]:
        return io.BytesIO(os.pread(self._file.fileno(), size, offset))


def unescaped(name: str) -> bytes:
    """The inverse of `printable`: a name's bytes, including those that are not UTF-8."""
    return _ESCAPED_BYTE.sub(lambda x: bytes([int(x[1], 16)]), name.encode())
