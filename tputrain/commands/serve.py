"""`tputrain serve`."""

import dataclasses
import importlib.util
import os
import re
import socket

from hparams.errors import UserError
from tpu_utils import guards
from tputrain.api.requests import Serve
from tputrain.api.results import Served
from tputrain.commands import load
from tputrain.commands.common import sockets
from tputrain.serving.server import hosting


def run(request: Serve) -> Served:
    if not all(importlib.util.find_spec(name) for name in ("aiohttp", "prometheus_client")):
        raise UserError(
            "Serving needs the extra `serve`. Run pip install '.[serve]' in tputrain's folder.",
            code="missing_extra",
        )
    if request.name is not None and not re.fullmatch(r"[^/:]+", request.name):
        raise UserError(
            f"--name={request.name} is a part of the server's routes. Give a name without / or :.",
            code="bad_flag_value",
        )
    request = dataclasses.replace(request, export_dir=request.export_dir or hosting.export_dir())
    port = hosting.port() if request.port is None else request.port
    routes = hosting.routes()
    with _listen(request.host, port) as listener, guards.stop_requests() as stop:
        export_dir = load.prepare(request)

        from input_pipeline.limits import MAX_PIXELS
        from tputrain.serving.server import lifecycle
        from tputrain.serving.server.admission import Limits
        from tputrain.serving.server.repository import Repository

        limits = Limits(
            body_bytes=request.max_body_mb * 2**20,
            spool_bytes=max(request.max_spool_mb, request.max_body_mb) * 2**20,
            buffer_bytes=request.max_buffer_mb * 2**20,
            pixels=min(request.max_megapixels * 10**6, MAX_PIXELS),
            queue=request.max_queue,
            # Enough for the running batch, the next one, and one image being decoded on each core.
            decoded=2 * request.max_batch_size + (os.cpu_count() or 1),
            batch_size=request.max_batch_size,
        )
        repository = Repository(export_dir, request.name)
        num_requests = lifecycle.serve(repository, listener, limits, routes, stop)
    return Served(requests=num_requests)


def _listen(host: str, port: int) -> socket.socket:
    # An unset shell variable gives an empty host, which would listen on every address.
    if not host:
        raise UserError(
            "--host is empty. Give 127.0.0.1, or 0.0.0.0 to serve other machines.",
            code="bad_flag_value",
        )
    return sockets.listen(host, port, "--port or --host")


def describe(served: Served) -> str:
    return f"Stopped. Requests answered: {served.requests:,}."
