"""Lists that lie on disk, so that a listing of millions of images takes next to no memory."""

from __future__ import annotations

import array
import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, TypeVar

import numpy as np

T = TypeVar("T")

_BUFFER_BYTES = 2**18


class Scratch:
    """Bytes to be read back in any order. Past a first few, they go to a nameless file in $TMPDIR,
    which lasts as long as this does. Threads and forked processes may read at once."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._written, self._buffer = 0, bytearray()

    def add(self, content: bytes) -> int:
        """Returns the offset."""
        offset = self._written + len(self._buffer)
        self._buffer += content
        if len(self._buffer) > _BUFFER_BYTES:
            try:
                self._flush()
            except OSError as error:  # A full disk's message must say which disk.
                error.filename = f"$TMPDIR={tempfile.gettempdir()}"
                raise
        return offset

    def _flush(self) -> None:
        if not self._file:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        while self._buffer:
            size = self._file.write(self._buffer)
            self._written, self._buffer = self._written + size, self._buffer[size:]

    def read(self, offset: int, size: int) -> bytes:
        if self._file and offset < self._written:
            return os.pread(self._file.fileno(), size, offset)
        return bytes(self._buffer[offset - self._written : offset - self._written + size])


class Spool(Sequence[T]):
    """A list that can only grow. Its values are pickled a chunk at a time: long chunks are quicker
    to go through in order, and short ones at random. Each read makes the value anew.

    Plain tuples pickle several times as fast as objects, so a subclass turns its values into those.
    """

    def __init__(
        self, values: Iterable[T] = (), chunk: int = 12, scratch: Scratch | None = None
    ) -> None:
        self._chunk, self._scratch = chunk, scratch or Scratch()
        self._spans = array.array("q")  # Each stored chunk's offset and size.
        self._open: list[Any] = []  # The values after those chunks.
        self._recent: tuple[int, list[Any]] = (-1, [])
        for value in values:
            self.append(value)

    def append(self, value: T) -> None:
        self._open.append(self.pack(value))
        if len(self._open) == self._chunk:
            content, self._open = pickle.dumps(self._open), []
            self._spans.extend((self._scratch.add(content), len(content)))

    def pack(self, value: T) -> Any:
        return value

    def unpack(self, packed: Any) -> T:
        return packed

    def __len__(self) -> int:
        return len(self._spans) // 2 * self._chunk + len(self._open)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return Selection(self, range(len(self))[at])
        number, within = divmod(at if at >= 0 else range(len(self))[at], self._chunk)
        return self.unpack(self._loaded(number)[within])

    def __iter__(self) -> Iterator[T]:
        chunks = map(self._loaded, range(len(self._spans) // 2 + 1))
        packed = itertools.chain.from_iterable(chunks)
        return packed if type(self) is Spool else map(self.unpack, packed)

    def _loaded(self, number: int) -> list[Any]:
        if 2 * number == len(self._spans):
            return self._open
        if (recent := self._recent)[0] != number:
            content = self._scratch.read(self._spans[2 * number], self._spans[2 * number + 1])
            self._recent = recent = number, pickle.loads(content)
        return recent[1]


class Selection(Sequence[T]):
    """Some of `values`, in the order of their positions."""

    def __init__(self, values: Sequence[T], positions: Sequence[int] | np.ndarray) -> None:
        self._values, self._positions = values, positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return Selection(self._values, self._positions[at])
        return self._values[int(self._positions[at])]

    def __iter__(self) -> Iterator[T]:
        return map(self._values.__getitem__, map(int, self._positions))

    def unordered(self) -> Selection[T]:
        """In the order in which they are stored, which is the quickest to read."""
        return Selection(self._values, np.sort(self._positions))
