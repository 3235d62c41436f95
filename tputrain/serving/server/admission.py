"""Admission control: the server's limits, and the counters that enforce them.

Only the event loop's thread may use the counters.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

from tputrain.serving.server.errors import HttpError


class Limits(NamedTuple):
    """The upper limits of the server. /health reports them under these names."""

    body_bytes: int  # The size of one request's body.
    spool_bytes: int  # The total size of the bodies that are arriving or waiting for memory.
    buffer_bytes: int  # The total size of the bodies that are in memory, being answered.
    pixels: int  # The pixels of one image.
    queue: int  # Images that have arrived and are not yet answered.
    decoded: int  # Images that are being decoded, or are decoded and not yet answered.
    batch_size: int


class Queue:
    """Counts the images that wait for an answer, and rejects requests over the limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.length = 0

    @contextlib.contextmanager
    def reserve(self) -> Iterator[Callable[[int], None]]:
        """Reserves one slot for a request whose body has arrived but is not yet parsed.

        Yields a function that changes the number of slots, once the request's images are counted.
        """
        reserved = 0

        def set_num_images(num_images: int) -> None:
            nonlocal reserved
            if num_images > self.limit:
                raise HttpError(
                    f"The request has {num_images:,} images, over the limit of {self.limit:,} "
                    "(--max_queue). Send fewer at a time.",
                    413,
                )
            new_length = self.length - reserved + num_images
            if new_length > self.limit:
                raise HttpError(
                    f"The queue is at its limit of {self.limit:,} images (--max_queue). Try again.",
                    503,
                )
            self.length = new_length
            reserved = num_images

        set_num_images(1)
        try:
            yield set_num_images
        finally:
            self.length -= reserved


class WeightedSemaphore:
    """Limits the total amount that is held at once, first come first served.

    An amount that is over the limit by itself is let in when nothing else is held.
    """

    def __init__(self, limit: int) -> None:
        self.used = 0
        self._limit = limit
        self._first_in_line = asyncio.Lock()
        self._released = asyncio.Event()

    @contextlib.asynccontextmanager
    async def hold(self, amount: int) -> AsyncIterator[None]:
        async with self._first_in_line:
            while self.used and self.used + amount > self._limit:
                self._released.clear()
                await self._released.wait()
            self.used += amount
        try:
            yield
        finally:
            self.used -= amount
            self._released.set()
