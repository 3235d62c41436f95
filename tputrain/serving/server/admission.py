"""The server's limits, and its count of what it has accepted. For the event loop's thread only."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

from tputrain.serving.server.errors import Refusal


class Limits(NamedTuple):
    body_bytes: int
    spool_bytes: int  # Of the bodies that are arriving, or are waiting for the buffer.
    buffer_bytes: int  # Of the bodies that are in memory, being answered.
    pixels: int  # Of one image.
    queue: int  # Images that have arrived and are not yet answered.
    decoded: int  # Images that are being decoded, or are decoded and not yet answered.
    batch_size: int


class Queue:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.length = 0

    @contextlib.contextmanager
    def place(self) -> Iterator[Callable[[int], None]]:
        """Holds one place for a request whose body has arrived. Once its images are counted, the
        yielded function makes that a place for each."""
        held = 0

        def resize(images: int) -> None:
            nonlocal held
            if images > self.limit:
                raise Refusal(
                    f"The request has {images:,} images, over the limit of {self.limit:,} "
                    "(--max_queue). Send fewer at a time.",
                    413,
                )
            if self.length + images - held > self.limit:
                raise Refusal(
                    f"The queue is at its limit of {self.limit:,} images (--max_queue). Try again.",
                    503,
                )
            self.length, held = self.length + images - held, images

        resize(1)
        try:
            yield resize
        finally:
            self.length -= held


class Budget:
    """A semaphore with weights, first come first served. An amount over the limit runs alone."""

    def __init__(self, limit: int) -> None:
        self.used = 0
        self._limit = limit
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def take(self, amount: int) -> AsyncIterator[None]:
        async with self._first_in_line:
            while self.used and self.used + amount > self._limit:
                self._freed.clear()
                await self._freed.wait()
            self.used += amount
        try:
            yield
        finally:
            self.used -= amount
            self._freed.set()
