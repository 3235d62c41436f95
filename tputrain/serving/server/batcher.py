"""Dynamic batching: runs the images of concurrent requests through the model together."""

from __future__ import annotations

import collections
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

from tputrain.data.images import Unreadable
from tputrain.serving import image_inputs
from tputrain.serving.image_inputs import ImageOutputs, PreparedImage
from tputrain.serving.server.metrics import Metrics
from tputrain.serving.server.repository import Servable


class _BatchKey(NamedTuple):
    """What images must have in common to share a batch."""

    servable: Servable
    signature: str
    content_type: type  # Files or pixels.


class _Task(NamedTuple):
    key: _BatchKey
    image: PreparedImage
    future: Future


class Batcher:
    """Runs the model on a thread of its own.

    It never waits for a batch to fill: a batch is whatever arrived while the last one ran.
    """

    def __init__(self, max_images: int, metrics: Metrics) -> None:
        self._max_images = max_images
        self._metrics = metrics
        self._waiting: collections.deque[_Task] = collections.deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="batcher", daemon=True)
        self._thread.start()

    def submit(
        self, servable: Servable, signature: str, images: list[PreparedImage]
    ) -> list[Future[ImageOutputs | Unreadable]]:
        """Queues the images, and returns a future for each."""
        tasks = [
            _Task(_BatchKey(servable, signature, type(image.content)), image, Future())
            for image in images
        ]
        with self._changed:
            # Cancelled tasks are dropped now, since their images no longer count towards a limit.
            self._waiting = collections.deque(
                task for task in self._waiting if not task.future.cancelled()
            )
            self._waiting += tasks
            self._changed.notify()
        return [task.future for task in tasks]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while not self._is_closed:
            self._run(self._next_batch())

    def _next_batch(self) -> list[_Task]:
        """Waits for a task, and then takes as many as fit in one batch."""
        batch: list[_Task] = []
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            while self._waiting and self._fits(batch, self._waiting[0]):
                task = self._waiting.popleft()
                if task.future.set_running_or_notify_cancel():  # False if its client has left.
                    batch.append(task)
        return batch

    def _fits(self, batch: list[_Task], task: _Task) -> bool:
        if batch and task.key != batch[0].key:
            return False
        images = [other.image for other in batch]
        return image_inputs.fits_in_batch(images, task.image, self._max_images)

    def _run(self, batch: list[_Task]) -> None:
        if not batch:
            return
        servable, signature, _ = batch[0].key
        started = time.perf_counter()
        try:
            outcomes = image_inputs.run_batch(
                servable.runtime, [task.image for task in batch], signature
            )
        except Exception as error:
            for task in batch:
                task.future.set_exception(error)
            return
        self._metrics.batch_size.observe(len(batch))
        self._metrics.batch_seconds.observe(time.perf_counter() - started)
        for task, outcome in zip(batch, outcomes, strict=True):
            task.future.set_result(outcome)
