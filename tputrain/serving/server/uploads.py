"""Receives bodies into temporary files. For the event loop's thread only.

A client decides how long its body takes to arrive. Until it has, the request holds nothing that
another must wait for: if room runs out here, the upload that has stalled longest is dropped.
"""

from __future__ import annotations

import asyncio
import contextlib
import resource
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from aiohttp import web

from tputrain.serving.server import errors
from tputrain.serving.server.admission import Limits
from tputrain.serving.server.errors import Refusal

T = TypeVar("T")
Write = Callable[[bytes], None]

BODY_SECONDS = 60
_IN_MEMORY_BYTES = 2**18  # A body up to this size needs no file.
_PROGRESS_BYTES = 2**16  # Less is no progress, or a byte now and then would hide a stall.


class Spool:
    """All the bodies that have not yet been read into memory."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.size = 0
        self.arriving: set[Upload] = set()

    def begin(self, upload: Upload) -> None:
        if len(self.arriving) >= _most_uploads():
            _most_stalled(self.arriving).drop("The server has too many uploads under way.")
        self.arriving.add(upload)

    def make_room(self) -> None:
        """For bytes that an arriving upload has just added. That one may be the one to go."""
        while self.size > self.limits.spool_bytes:
            _most_stalled(upload for upload in self.arriving if upload.size).drop(
                f"The bodies that wait are at their limit of {self.limits.spool_bytes:,} bytes "
                "(--max_spool_mb)."
            )


class Upload:
    def __init__(self, request: web.Request, spool: Spool) -> None:
        self.size = 0
        self.progressed_at = time.monotonic()
        self._request = request
        self._spool = spool
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._receiving: asyncio.Future
        self._why_dropped = ""

    async def receive(self, copy: Callable[[web.Request, Write], Awaitable[T]]) -> T:
        """`copy` reads the request's body, and writes what it needs of it."""
        self._check_size(self._request.content_length or 0)
        self._receiving = asyncio.ensure_future(self._copied(copy))
        self._spool.begin(self)
        try:
            return await asyncio.wait_for(self._receiving, BODY_SECONDS)
        except asyncio.CancelledError:
            if self._why_dropped:
                raise Refusal(f"{self._why_dropped} Try again.", 503) from None
            raise
        except asyncio.TimeoutError:
            raise Refusal(f"The body took over {BODY_SECONDS} seconds to arrive.", 408) from None
        except OSError as error:  # Nobody hears this answer. The metrics count it, as nginx does.
            raise Refusal(f"The connection was lost: {error}", 499) from None
        except (ValueError, LookupError, RuntimeError, *errors.MALFORMED) as error:
            raise Refusal(f"The body cannot be read: {error}") from None

    async def read(self, sizes: list[int]) -> list[bytes]:
        """Moves what was written into memory, as pieces of these sizes."""

        def pieces() -> list[bytes]:
            self._file.seek(0)
            return [self._file.read(size) for size in sizes]

        try:
            return await asyncio.to_thread(pieces)
        finally:
            self.close()

    def drop(self, reason: str) -> None:
        self._why_dropped = reason
        self._receiving.cancel()
        self.close()

    def close(self) -> None:
        self._spool.arriving.discard(self)
        self._spool.size -= self.size
        self.size = 0
        with contextlib.suppress(OSError):  # On a full disk, the last bytes cannot be flushed.
            self._file.close()

    async def _copied(self, copy: Callable[[web.Request, Write], Awaitable[T]]) -> T:
        result = await copy(self._request, self._write)
        self._spool.arriving.discard(self)  # From here on, it cannot be dropped.
        return result

    def _write(self, chunk: bytes) -> None:
        self._check_size(self._request.content.total_bytes)  # Unzipped, and with a form's headers.
        if (self.size + len(chunk)) // _PROGRESS_BYTES > self.size // _PROGRESS_BYTES:
            self.progressed_at = time.monotonic()
        self.size += len(chunk)
        self._spool.size += len(chunk)
        self._spool.make_room()
        if self._why_dropped:
            raise asyncio.CancelledError
        try:
            self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            raise Refusal(f"The server cannot store the body: {error.strerror}.", 503) from None

    def _check_size(self, num_bytes: int) -> None:
        limit = self._spool.limits.body_bytes
        if num_bytes > limit:
            raise Refusal(f"The body is over the limit of {limit:,} bytes (--max_body_mb).", 413)


async def copy_body(request: web.Request, write: Write) -> None:
    async for chunk in request.content.iter_any():
        write(chunk)


def _most_stalled(uploads: Iterable[Upload]) -> Upload:
    return min(uploads, key=lambda upload: upload.progressed_at)


def _most_uploads() -> int:
    """Each takes two file descriptors, a socket and a file. A third are left for other work."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return descriptors // 3
