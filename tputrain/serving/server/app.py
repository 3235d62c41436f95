"""The server's routes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import logging
import time
from collections.abc import Iterator
from importlib import resources
from typing import Any, TypeVar

import numpy as np
import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from tputrain.data.images import Unreadable
from tputrain.serving import predict
from tputrain.serving.intake import Admitted, Intake, Row
from tputrain.serving.runtimes import SingleFile
from tputrain.serving.server import errors, forms, rest_api, uploads
from tputrain.serving.server.admission import Budget, Limits, Queue
from tputrain.serving.server.batcher import Batcher
from tputrain.serving.server.errors import Refusal
from tputrain.serving.server.metrics import Metrics
from tputrain.serving.server.repository import Repository, Servable
from training.outputs import CLASSIFY

T = TypeVar("T")

_log = logging.getLogger(__name__)
_POLICY = "default-src 'self'; img-src blob: data:; style-src 'unsafe-inline'"


class Service:
    def __init__(self, repository: Repository, limits: Limits) -> None:
        self._repository, self._limits, self._metrics = repository, limits, Metrics()
        self.batcher = Batcher(limits.batch_size, self._metrics)
        # A request passes these in this order.
        self._spool = uploads.Spool(limits)
        self._queue = Queue(limits.queue)
        self._buffer = Budget(limits.buffer_bytes)
        self._decoded = Budget(limits.decoded)
        self.is_draining = False
        self.unanswered = 0
        self.answered = 0
        self._metrics.uploads.set_function(lambda: len(self._spool.arriving))
        self._metrics.spool_bytes.set_function(lambda: self._spool.size)
        self._metrics.queue.set_function(lambda: self._queue.length)
        self._metrics.buffer_bytes.set_function(lambda: self._buffer.used)
        self._metrics.version.set_function(lambda: repository.current.version.number)
        self.app = web.Application(middlewares=[self._answer])
        self.app.add_routes(
            [
                web.route("*", "/{_:[vV]1/.*}", self._rest_api, name="v1"),
                web.post("/predict", self._upload, name="predict"),
                web.get("/health", self._health, name="health"),
                web.get("/metrics", self._scrape, name="metrics"),
                web.get("/", _file("page.html", "text/html"), name="page"),
                web.get("/page.js", _file("page.js", "text/javascript"), name="script"),
            ]
        )

    @web.middleware
    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Gives every error one form, and counts every request."""
        started = time.perf_counter()
        try:
            response = await handler(request)
        except Refusal as refusal:
            response = _json({"error": str(refusal)}, refusal.status)
        except web.HTTPException as error:
            message = f"{error.reason}: {request.method} {request.path}"
            response = _json({"error": message}, error.status)
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
        except Exception as error:
            _log.exception("A request failed.")
            response = _json({"error": f"{type(error).__name__}: see the server's log."}, 500)
        if response.status == 503:
            response.headers["Retry-After"] = "1"
        # A connection is not used again while an unread body stands before its next request.
        if self.is_draining or request.can_read_body:
            response.force_close()
        route = request.match_info.route.name or "other"
        self._metrics.requests.labels(route, response.status).inc()
        self._metrics.request_seconds.labels(route).observe(time.perf_counter() - started)
        self.answered += 1
        return response

    async def _rest_api(self, request: web.Request) -> web.Response:
        repository = self._repository
        asked = rest_api.address(request.method, request.rel_url.raw_path)
        if asked.verb == "status":
            return _json(rest_api.status(repository, asked))
        servable = rest_api.servable_at(repository, asked)
        if asked.verb == "metadata":
            return _json(rest_api.metadata(repository.name, servable))
        with self._accepted(request) as upload:
            await upload.receive(uploads.copy_body)
            with self._queue.place() as resize:
                async with self._buffer.take(upload.size):
                    (body,) = await upload.read([upload.size])
                    call = await asyncio.to_thread(rest_api.predict_request, body, servable)
                    del body  # Its images have been copied out of it.
                    resize(len(call.images))
                    rows = _all(await self._outputs(servable, call.signature, call.images))
        return _json(rest_api.predict_response(rows, call.is_columnar))

    async def _upload(self, request: web.Request) -> web.Response:
        """As `tputrain predict`: it fails only if no file can be read."""
        top_k = request.query.get("top_k", "1")
        if not (top_k.isdecimal() and len(top_k) < 10 and int(top_k)):
            raise Refusal("top_k must be a whole number, at least 1.")
        with self._accepted(request) as upload:
            fields = await self._receive_fields(request, upload)
            with self._queue.place() as resize:
                async with self._buffer.take(upload.size):
                    contents = await upload.read([field.size for field in fields])
                    files = await asyncio.to_thread(forms.files, fields, contents)
                    resize(len(files))
                    servable = self._repository.current
                    found = await self._outputs(servable, CLASSIFY, [file for _, file in files])
        names = [name for name, _ in files]
        if isinstance(found[0], Unreadable) and not any(isinstance(f, dict) for f in found):
            raise errors.of_image(names[0], found[0])
        class_names = servable.runtime.description["class_names"]
        rows = [
            {"file": name} | predict.answer(outputs, class_names, int(top_k))
            for name, outputs in zip(names, found, strict=True)
        ]
        return _json({"predictions": rows, "version": servable.version.number})

    async def _health(self, request: web.Request) -> web.Response:
        if self.is_draining:
            raise Refusal("The server is shutting down.", 503)
        name, version = self._repository.name, self._repository.current.version.number
        return _json({"model": name, "version": version, "limits": self._limits._asdict()})

    async def _scrape(self, request: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})

    @contextlib.contextmanager
    def _accepted(self, request: web.Request) -> Iterator[uploads.Upload]:
        """The server does not stop while a request is in this block."""
        if self.is_draining:
            raise Refusal("The server is shutting down.", 503)
        self.unanswered += 1
        try:
            with contextlib.closing(uploads.Upload(request, self._spool)) as upload:
                yield upload
        finally:
            self.unanswered -= 1

    async def _receive_fields(
        self, request: web.Request, upload: uploads.Upload
    ) -> list[forms.Field]:
        """A body that is no form counts as a form of one file."""
        if request.content_type == "multipart/form-data":
            copy = functools.partial(forms.copy_fields, max_images=self._limits.queue)
            return await upload.receive(copy)
        await upload.receive(uploads.copy_body)
        return [forms.Field(upload.size, file_name="image")]

    async def _outputs(
        self, servable: Servable, signature: str, images: list[bytes] | np.ndarray
    ) -> list[Row | Unreadable]:
        """A batch at a time, since a decoded image may be far larger than its file."""
        found: list[Row | Unreadable] = []
        for start in range(0, len(images), self._limits.batch_size):
            batch = images[start : start + self._limits.batch_size]
            async with self._decoded.take(len(batch)):
                found += await self._run(servable, signature, batch)
        return found

    async def _run(
        self, servable: Servable, signature: str, images: list[bytes] | np.ndarray
    ) -> list[Row | Unreadable]:
        admitted = await asyncio.to_thread(self._admit, servable, images)
        readable = [image for image in admitted if isinstance(image, Admitted)]
        futures = self.batcher.submit(servable, signature, readable)
        answers = iter(await asyncio.gather(*map(asyncio.wrap_future, futures)))
        return [next(answers) if isinstance(image, Admitted) else image for image in admitted]

    def _admit(
        self, servable: Servable, images: list[bytes] | np.ndarray
    ) -> list[Admitted | Unreadable]:
        if isinstance(images, np.ndarray):
            return [Admitted.of_view(image) for image in images]
        runtime, found = servable.runtime, list[Admitted | Unreadable]()
        inlet = Intake(runtime, self._limits.pixels)
        for file in images:
            try:
                image = inlet.admit(file)
                if isinstance(runtime, SingleFile):  # Decoded here, while the model runs others.
                    image = Admitted.of_view(runtime.view(bytes(image.content)))
                found.append(image)
            except Unreadable as error:
                error.__cause__ = error.__context__ = None  # Their frames hold the pixels.
                found.append(error.with_traceback(None))
        return found


def _all(found: list[T | Unreadable]) -> list[T]:
    """As in TensorFlow Serving, a request is answered whole or not at all."""
    for index, each in enumerate(found):
        if isinstance(each, Unreadable):
            raise errors.of_image(f"Image {index}", each)
    return [each for each in found if not isinstance(each, Unreadable)]


def _json(value: Any, status: int = 200) -> web.Response:
    text = json.dumps(value, default=lambda x: x.decode() if isinstance(x, bytes) else x.tolist())
    return web.Response(body=f"{text}\n".encode(), status=status, content_type="application/json")


def _file(name: str, content_type: str) -> Handler:
    text = resources.files(__package__).joinpath(name).read_text("utf-8")
    headers = {"Content-Security-Policy": _POLICY}

    async def send(request: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type, headers=headers)

    return send
