"""The server's routes, and the path of a request from its body to the model."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import functools
import json
import logging
import time
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np
import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from tputrain.data.images import Options, Unreadable, encode, upright
from tputrain.serving.image_inputs import ImageOutputs, ImagePreparer, PreparedImage
from tputrain.serving.predict import ImageResult
from tputrain.serving.server import errors, forms, rest_api, uploads
from tputrain.serving.server.admission import Limits, Queue, WeightedSemaphore
from tputrain.serving.server.batcher import Batcher
from tputrain.serving.server.errors import HttpError
from tputrain.serving.server.hosting import Routes
from tputrain.serving.server.metrics import Metrics
from tputrain.serving.server.repository import Repository, Servable
from training.signatures import CLASSIFY, EMBED

_log = logging.getLogger(__name__)
_PREVIEW_SIDE = 448
_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src blob: data:; style-src 'unsafe-inline'"


class Service:
    """The aiohttp application, and the state that its handlers share."""

    def __init__(self, repository: Repository, limits: Limits, routes: Routes) -> None:
        self._repository = repository
        self._limits = limits
        self._routes = routes
        self._metrics = Metrics()
        self.batcher = Batcher(limits.batch_size, self._metrics)
        # A request must pass each of these limits, in this order.
        self._spool = uploads.Spool(limits)
        self._queue = Queue(limits.queue)
        self._buffer = WeightedSemaphore(limits.buffer_bytes)
        self._decoded = WeightedSemaphore(limits.decoded)
        self.is_draining = False  # True once the server takes no new requests.
        self.num_in_progress = 0
        self.num_answered = 0

        self._metrics.uploads.set_function(lambda: len(self._spool.arriving))
        self._metrics.spool_bytes.set_function(lambda: self._spool.size)
        self._metrics.queue.set_function(lambda: self._queue.length)
        self._metrics.buffer_bytes.set_function(lambda: self._buffer.used)
        self._metrics.version.set_function(lambda: repository.current.version.number)

        self.app = web.Application(middlewares=[self._middleware])
        self.app.add_routes(
            [
                web.route("*", "/{_:[vV]1/.*}", self._rest_api, name="v1"),
                web.post("/predict", self._predict, name="predict"),
                web.get("/health", self._health, name="health"),
                web.get("/metrics", self._prometheus_metrics, name="metrics"),
                web.get("/", _static_file("page.html", "text/html"), name="page"),
                web.get("/page.js", _static_file("page.js", "text/javascript"), name="script"),
            ]
        )
        self._add_hosting_routes()

    def _add_hosting_routes(self) -> None:
        """Adds the paths that a hosting service asked for. They never hide one of our own."""
        own_pages = ("/", "/page.js", "/health", "/metrics", f"/v1/models/{self._repository.name}")
        predict, health = self._routes
        if predict and predict != "/predict":  # `_predict` tells the two kinds of request apart.
            self.app.router.add_post(predict, self._hosted_predict, name="hosted_predict")
        if health and health not in own_pages:  # Each of those answers 200 already.
            self.app.router.add_get(health, self._health, name="hosted_health")

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Turns every error into a JSON response, and records each request in the metrics."""
        started = time.perf_counter()
        try:
            response = await handler(request)
        except HttpError as error:
            response = _json_response({"error": str(error)}, error.status)
        except web.HTTPException as error:
            message = f"{error.reason}: {request.method} {request.path}"
            response = _json_response({"error": message}, error.status)
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
        except Exception as error:
            _log.exception("A request failed.")
            response = _json_response(
                {"error": f"{type(error).__name__}: see the server's log."}, 500
            )
        if response.status == 503:
            response.headers["Retry-After"] = "1"
        # A connection with an unread body cannot be reused: the body would be read as a request.
        if self.is_draining or request.can_read_body:
            response.force_close()
        route = request.match_info.route.name or "other"
        self._metrics.requests.labels(route, response.status).inc()
        self._metrics.request_seconds.labels(route).observe(time.perf_counter() - started)
        self.num_answered += 1
        return response

    async def _rest_api(self, request: web.Request) -> web.Response:
        """Answers the routes of TensorFlow Serving's REST API."""
        repository = self._repository
        target = rest_api.parse_path(request.method, request.rel_url.raw_path)
        if target.verb == "status":
            return _json_response(rest_api.status(repository, target))
        servable = rest_api.find_servable(repository, target)
        if target.verb == "metadata":
            return _json_response(rest_api.metadata(repository.name, servable))
        return await self._predict_json(request, servable)

    async def _hosted_predict(self, request: web.Request) -> web.Response:
        return await self._predict_json(request, self._repository.current)

    async def _predict_json(self, request: web.Request, servable: Servable) -> web.Response:
        """Answers TensorFlow Serving's predict call, whose form Vertex AI uses too."""
        with self._accept(request) as upload:
            await upload.receive(uploads.copy_body)
            with self._queue.reserve() as set_num_images:
                async with self._buffer.hold(upload.size):
                    (body,) = await upload.read([upload.size])
                    parsed = await asyncio.to_thread(rest_api.parse_predict_request, body, servable)
                    del body  # Its images have been copied out of it.
                    set_num_images(len(parsed.images))
                    outcomes = await self._run(servable, parsed.signature, parsed.images)
        return _json_response(rest_api.predict_response(_require_all(outcomes), parsed.is_columnar))

    async def _predict(self, request: web.Request) -> web.Response:
        """Classifies uploaded files. Like `tputrain predict`, it fails only if none can be read."""
        if self._routes.predict == "/predict" and request.content_type == "application/json":
            return await self._hosted_predict(request)
        top_k = _parse_top_k(request)
        with self._accept(request) as upload:
            fields = await self._receive_fields(request, upload)
            with self._queue.reserve() as set_num_images:
                async with self._buffer.hold(upload.size):
                    contents = await upload.read([field.size for field in fields])
                    files = await asyncio.to_thread(forms.image_files, fields, contents)
                    set_num_images(len(files))
                    servable = self._repository.current
                    outcomes = await self._run(servable, CLASSIFY, [file for _, file in files])
                    previews = {}
                    if request.query.get("preview") == "true":
                        previews = await self._previews(servable, files, outcomes)
        names = [name for name, _ in files]
        failures = [outcome for outcome in outcomes if isinstance(outcome, Unreadable)]
        if len(failures) == len(outcomes):
            raise errors.for_unreadable_image(names[0], failures[0])

        class_names = servable.runtime.description["class_names"]
        predictions = []
        for index, (name, outcome) in enumerate(zip(names, outcomes, strict=True)):
            result = ImageResult(name)
            result.add(outcome)
            prediction = result.to_prediction(class_names, top_k).to_json()
            if EMBED in result.outputs:  # The export is a backbone.
                prediction["embedding"] = result.outputs[EMBED]
            if index in previews:
                prediction["preview"] = previews[index]
            predictions.append(prediction)
        return _json_response({"predictions": predictions, "version": servable.version.number})

    async def _previews(
        self,
        servable: Servable,
        files: list[tuple[str, bytes]],
        outcomes: list[ImageOutputs | Unreadable],
    ) -> dict[int, str]:
        """Returns a small picture of each file that the model could read, by the file's index."""
        options = ImagePreparer(servable.runtime).options
        previews = {}
        for index, (_, content) in enumerate(files):
            if isinstance(outcomes[index], Unreadable):
                continue
            async with self._decoded.hold(1):
                with contextlib.suppress(Unreadable):  # Pillow may refuse what TensorFlow read.
                    previews[index] = await asyncio.to_thread(_preview, content, options)
        return previews

    async def _health(self, request: web.Request) -> web.Response:
        if self.is_draining:
            raise HttpError("The server is shutting down.", 503)
        return _json_response(
            {
                "model": self._repository.name,
                "version": self._repository.current.version.number,
                "limits": self._limits._asdict(),
            }
        )

    async def _prometheus_metrics(self, request: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})

    @contextlib.contextmanager
    def _accept(self, request: web.Request) -> Iterator[uploads.Upload]:
        """Yields the request's upload, and counts the request as in progress until the block ends.

        A server that is shutting down waits for the requests in progress, and answers new ones
        with 503.
        """
        if self.is_draining:
            raise HttpError("The server is shutting down.", 503)
        self.num_in_progress += 1
        try:
            with contextlib.closing(uploads.Upload(request, self._spool)) as upload:
                yield upload
        finally:
            self.num_in_progress -= 1

    async def _receive_fields(
        self, request: web.Request, upload: uploads.Upload
    ) -> list[forms.Field]:
        """Receives the body as form fields. A body that is not a form counts as a single file."""
        if request.content_type == "multipart/form-data":
            copy = functools.partial(forms.copy_fields, max_images=self._limits.queue)
            return await upload.receive(copy)
        await upload.receive(uploads.copy_body)
        return [forms.Field(upload.size, file_name="image")]

    async def _run(
        self, servable: Servable, signature: str, images: list[bytes] | np.ndarray
    ) -> list[ImageOutputs | Unreadable]:
        """Returns each image's outputs, or its error.

        It takes one batch at a time, since a decoded image may be far larger than its file.
        """
        outcomes: list[ImageOutputs | Unreadable] = []
        for start in range(0, len(images), self._limits.batch_size):
            batch = images[start : start + self._limits.batch_size]
            async with self._decoded.hold(len(batch)):
                outcomes += await self._run_batch(servable, signature, batch)
        return outcomes

    async def _run_batch(
        self, servable: Servable, signature: str, images: list[bytes] | np.ndarray
    ) -> list[ImageOutputs | Unreadable]:
        prepared = await asyncio.to_thread(self._prepare, servable, images)
        readable = [image for image in prepared if isinstance(image, PreparedImage)]
        futures = self.batcher.submit(servable, signature, readable)
        outcomes = iter(await asyncio.gather(*[asyncio.wrap_future(future) for future in futures]))
        # The images that could not be prepared keep their places, with their errors.
        return [image if isinstance(image, Unreadable) else next(outcomes) for image in prepared]

    def _prepare(
        self, servable: Servable, images: list[bytes] | np.ndarray
    ) -> list[PreparedImage | Unreadable]:
        """Gets images ready for the batcher. It runs on a worker thread."""
        if isinstance(images, np.ndarray):
            return [PreparedImage.from_pixels(pixels) for pixels in images]
        runtime = servable.runtime
        preparer = ImagePreparer(runtime, self._limits.pixels)
        prepared: list[PreparedImage | Unreadable] = []
        for file in images:
            try:
                image = preparer.prepare(file)
                if runtime.takes_pixels:
                    # Decoding it here overlaps with the model's work on other images.
                    image = PreparedImage.from_pixels(runtime.preprocess(bytes(image.content)))
                prepared.append(image)
            except Unreadable as error:
                # The frames of its traceback, and of its causes, would keep the pixels in memory.
                error.__cause__ = None
                error.__context__ = None
                prepared.append(error.with_traceback(None))
        return prepared


def _parse_top_k(request: web.Request) -> int:
    text = request.query.get("top_k", "1")
    # The length is limited because `int` refuses a very long number.
    if not text.isdecimal() or len(text) >= 10 or int(text) < 1:
        raise HttpError("top_k must be an integer of at least 1.")
    return int(text)


def _preview(content: bytes, options: Options) -> str:
    """Returns a data: URL of a JPEG, for a file that a browser cannot show, such as a TIFF."""
    picture = upright(content, options)
    picture.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    jpeg = encode(picture, picture.height, picture.width, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _require_all(outcomes: list[ImageOutputs | Unreadable]) -> list[ImageOutputs]:
    """Returns the outputs. As in TensorFlow Serving, one unreadable image fails the request."""
    outputs = []
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, Unreadable):
            raise errors.for_unreadable_image(f"Image {index}", outcome)
        outputs.append(outcome)
    return outputs


def _json_response(value: Any, status: int = 200) -> web.Response:
    text = json.dumps(value, default=_to_json_value)
    return web.Response(body=f"{text}\n".encode(), status=status, content_type="application/json")


def _to_json_value(value: bytes | np.ndarray) -> Any:
    return value.decode() if isinstance(value, bytes) else value.tolist()


def _static_file(name: str, content_type: str) -> Handler:
    """Returns a handler that sends one of this package's files."""
    text = resources.files(__package__).joinpath(name).read_text("utf-8")
    headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY}

    async def send(request: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type, headers=headers)

    return send
