"""Runs the images of concurrent requests together."""

from __future__ import annotations

import collections
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

from tputrain.data.images import Unreadable
from tputrain.serving import intake
from tputrain.serving.intake import Admitted, Row
from tputrain.serving.server.metrics import Metrics
from tputrain.serving.server.repository import Servable


class _Task(NamedTuple):
    kind: tuple[Servable, str, type]  # Only tasks of one kind can share a batch.
    image: Admitted
    future: Future


class Batcher:
    """Nothing waits for a batch to fill: a batch is what arrived while the last one ran."""

    def __init__(self, max_images: int, metrics: Metrics) -> None:
        self._max_images, self._metrics = max_images, metrics
        self._waiting: collections.deque[_Task] = collections.deque()
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="batcher", daemon=True)
        self._thread.start()

    def submit(
        self, servable: Servable, signature: str, images: list[Admitted]
    ) -> list[Future[Row | Unreadable]]:
        tasks = [_Task((servable, signature, type(i.content)), i, Future()) for i in images]
        with self._changed:
            # A cancelled task's request has given its bytes back to the budget.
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
        batch: list[_Task] = []
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            while self._waiting and self._fits(batch, self._waiting[0]):
                task = self._waiting.popleft()
                if task.future.set_running_or_notify_cancel():  # Or its client has left.
                    batch.append(task)
        return batch

    def _fits(self, batch: list[_Task], task: _Task) -> bool:
        is_alike = not batch or task.kind == batch[0].kind
        return is_alike and intake.has_room([t.image for t in batch], task.image, self._max_images)

    def _run(self, batch: list[_Task]) -> None:
        if not batch:
            return
        (servable, signature, _), started = batch[0].kind, time.perf_counter()
        try:
            found = intake.run(servable.runtime, [task.image for task in batch], signature)
        except Exception as error:
            for task in batch:
                task.future.set_exception(error)
            return
        self._metrics.batch_size.observe(len(batch))
        self._metrics.batch_seconds.observe(time.perf_counter() - started)
        for task, outputs in zip(batch, found, strict=True):
            task.future.set_result(outputs)
