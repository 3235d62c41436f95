"""What a `dict` or a `set` would do for a key to each image, in a tenth of the memory."""

from __future__ import annotations

import array
import bisect
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")

_LOW = 2**32 - 1


class Lookup(Generic[T]):
    """Finds values by any of their keys. It keeps half of each key's hash beside the value's
    position, and checks what it finds against the value itself."""

    def __init__(self, values: Sequence[T], keys_of: Callable[[T], Iterable[Hashable]]) -> None:
        self._values, self._keys_of = values, keys_of
        entries = ((hash(k) & _LOW) << 32 | at for at, x in enumerate(values) for k in keys_of(x))
        self._entries = array.array("Q", entries)
        np.frombuffer(self._entries, np.uint64).sort()

    def __contains__(self, key: Hashable) -> bool:
        return any(self.entries(key))

    def entries(self, key: Hashable) -> Iterator[tuple[int, T]]:
        """The values that have this key, in order, each after its position."""
        entries, start, last = self._entries, (hash(key) & _LOW) << 32, -1
        index = bisect.bisect_left(entries, start)
        while index < len(entries) and (at := entries[index] - start) <= _LOW:
            if at != last and key in self._keys_of(value := self._values[at]):
                yield at, value
            index, last = index + 1, at

    def values(self, key: Hashable) -> list[T]:
        return [value for _, value in self.entries(key)]


def count_distinct(values: Iterable[Hashable]) -> int:
    """By their hashes, so two values in 10^19 pairs count as one."""
    hashes = np.fromiter(map(hash, values), np.int64)
    hashes.sort()
    return int(np.count_nonzero(hashes[1:] != hashes[:-1])) + bool(len(hashes))


def firsts(keys: np.ndarray) -> np.ndarray:
    """For each key, the position of the first that equals it."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    ordered, starts = keys[order], np.arange(len(keys), dtype=np.int32)
    starts[1:][ordered[1:] == ordered[:-1]] = 0
    found = np.empty_like(order)
    found[order] = order[np.maximum.accumulate(starts)]
    return found


def runs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions in the order of their keys, and where each key's begin and the last's end."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    begins = np.flatnonzero(np.diff(keys[order], prepend=-1))
    return order, np.append(begins, len(keys)).astype(np.int32)
