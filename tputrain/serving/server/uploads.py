"""Receives request bodies into temporary files. Only the event loop's thread may use this.

A slow client must not block the others. So no request ever waits for another's upload: if space
or file descriptors run out, the upload that has made no progress for longest is dropped.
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
from tputrain.serving.server.errors import HttpError

T = TypeVar("T")
Write = Callable[[bytes], None]

BODY_SECONDS = 60
_IN_MEMORY_BYTES = 2**18  # A body up to this size needs no file.
# Progress is counted in steps of this size, so that sending a byte now and then is still a stall.
_PROGRESS_BYTES = 2**16


class Spool:
    """Tracks all the bodies that have not yet been read into memory, and keeps them in limits."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.size = 0
        self.arriving: set[Upload] = set()

    def begin(self, upload: Upload) -> None:
        """Registers a new upload. If there are too many, another is dropped first."""
        if len(self.arriving) >= _max_uploads():
            _longest_stalled(self.arriving).drop("The server has too many uploads in progress.")
        self.arriving.add(upload)

    def make_room(self) -> None:
        """Drops uploads until the total size is in its limit. The caller's may be one of them."""
        while self.size > self.limits.spool_bytes:
            taking_space = [upload for upload in self.arriving if upload.size]
            _longest_stalled(taking_space).drop(
                f"Waiting requests are at their limit of {self.limits.spool_bytes:,} bytes "
                "(--max_spool_mb)."
            )


class Upload:
    """The body of one request, stored in a temporary file until there is memory for it."""

    def __init__(self, request: web.Request, spool: Spool) -> None:
        self.size = 0
        self.progressed_at = time.monotonic()
        self._request = request
        self._spool = spool
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._receiving: asyncio.Future
        self._drop_reason = ""

    async def receive(self, copy: Callable[[web.Request, Write], Awaitable[T]]) -> T:
        """Receives the body, and returns what `copy` returns.

        `copy` reads the request, and passes the bytes that should be kept to its second argument.
        """
        self._check_size(self._request.content_length or 0)
        self._receiving = asyncio.ensure_future(self._run_copy(copy))
        self._spool.begin(self)
        try:
            return await asyncio.wait_for(self._receiving, BODY_SECONDS)
        except asyncio.CancelledError:
            if self._drop_reason:
                raise HttpError(f"{self._drop_reason} Try again.", 503) from None
            raise
        except asyncio.TimeoutError:
            raise HttpError(f"The body took over {BODY_SECONDS} seconds to arrive.", 408) from None
        except OSError as error:
            # The client has left. The metrics count it under 499, which is nginx's code for that.
            raise HttpError(f"The connection was lost: {error}", 499) from None
        except (ValueError, LookupError, RuntimeError, *errors.MALFORMED_HTTP) as error:
            raise HttpError(f"The body cannot be read: {error}") from None

    async def read(self, sizes: list[int]) -> list[bytes]:
        """Returns the stored bytes as pieces of these sizes, and deletes the temporary file."""

        def read_pieces() -> list[bytes]:
            self._file.seek(0)
            return [self._file.read(size) for size in sizes]

        try:
            return await asyncio.to_thread(read_pieces)
        finally:
            self.close()

    def drop(self, reason: str) -> None:
        """Stops receiving. The request is answered with 503 and this reason."""
        self._drop_reason = reason
        self._receiving.cancel()
        self.close()

    def close(self) -> None:
        self._spool.arriving.discard(self)
        self._spool.size -= self.size
        self.size = 0
        with contextlib.suppress(OSError):  # On a full disk, the last bytes cannot be flushed.
            self._file.close()

    async def _run_copy(self, copy: Callable[[web.Request, Write], Awaitable[T]]) -> T:
        result = await copy(self._request, self._write)
        self._spool.arriving.discard(self)  # From here on, it cannot be dropped.
        return result

    def _write(self, chunk: bytes) -> None:
        # This counts decompressed bytes, and includes a form's headers.
        self._check_size(self._request.content.total_bytes)
        if (self.size + len(chunk)) // _PROGRESS_BYTES > self.size // _PROGRESS_BYTES:
            self.progressed_at = time.monotonic()
        self.size += len(chunk)
        self._spool.size += len(chunk)
        self._spool.make_room()
        if self._drop_reason:
            raise asyncio.CancelledError
        try:
            self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            raise HttpError(f"The server cannot store the body: {error.strerror}.", 503) from None

    def _check_size(self, num_bytes: int) -> None:
        limit = self._spool.limits.body_bytes
        if num_bytes > limit:
            raise HttpError(f"The body is over the limit of {limit:,} bytes (--max_body_mb).", 413)


async def copy_body(request: web.Request, write: Write) -> None:
    """The `copy` function of `Upload.receive` that keeps the whole body."""
    async for chunk in request.content.iter_any():
        write(chunk)


def _longest_stalled(uploads: Iterable[Upload]) -> Upload:
    return min(uploads, key=lambda upload: upload.progressed_at)


def _max_uploads() -> int:
    """Returns how many uploads may arrive at once.

    Each takes two file descriptors, for its socket and its file. A third of all are kept free.
    """
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return descriptors // 3
