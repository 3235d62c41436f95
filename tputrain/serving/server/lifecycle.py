"""Runs the server until it is told to stop, and then lets it finish what it has accepted."""

from __future__ import annotations

import asyncio
import logging
import socket
import threading
import time

from aiohttp import web

from tputrain.serving.server.admission import Limits
from tputrain.serving.server.app import Service
from tputrain.serving.server.errors import MALFORMED_HTTP
from tputrain.serving.server.hosting import Routes
from tputrain.serving.server.repository import Repository

_log = logging.getLogger(__name__)
_DRAIN_SECONDS = 25  # Kubernetes kills a process 30 seconds after asking it to stop.
_POLL_SECONDS = 0.1


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filters out aiohttp's tracebacks for malformed HTTP. The client has already been told."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, MALFORMED_HTTP)


_log.addFilter(_is_worth_logging)


def serve(
    repository: Repository,
    listener: socket.socket,
    limits: Limits,
    routes: Routes,
    stop: threading.Event,
) -> int:
    """Serves until `stop` is set. Returns the number of requests that were answered."""
    service = Service(repository, limits, routes)
    watcher = threading.Thread(target=repository.watch, args=(stop,), name="watcher", daemon=True)
    watcher.start()
    _log.info(
        "Serving version %d of %s at %s\nLimits: %s bytes per request, %s pixels per image, "
        "%s images in the queue.",
        repository.current.version.number,
        repository.name,
        _url(listener),
        f"{limits.body_bytes:,}",
        f"{limits.pixels:,}",
        f"{limits.queue:,}",
    )
    asyncio.run(_run(service, listener, stop))
    service.batcher.close()
    watcher.join()
    return service.num_answered


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"http://{host}:{port}"


async def _run(service: Service, listener: socket.socket, stop: threading.Event) -> None:
    runner = web.AppRunner(
        service.app, logger=_log, access_log=None, handler_cancellation=True, shutdown_timeout=2
    )
    await runner.setup()
    site = web.SockSite(runner, listener, backlog=1024)
    await site.start()
    while not stop.is_set():
        await asyncio.sleep(_POLL_SECONDS)
    # aiohttp's own shutdown stops reading, and would drop a request whose body is still arriving.
    service.is_draining = True
    await site.stop()
    _log.info("Stopping, once the accepted requests are answered.")
    deadline = time.monotonic() + _DRAIN_SECONDS
    while service.num_in_progress and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    await runner.cleanup()
