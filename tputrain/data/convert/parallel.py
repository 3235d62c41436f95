"""Threads for the two passes over the images. Pillow and file access release the GIL."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import TypeVar

from tpu_utils import progress

MAX_THREADS = 16
Item = TypeVar("Item")
Result = TypeVar("Result")


def each_batch(
    description: str,
    work: Callable[[int, Iterable[Item]], Result],
    batches: Sequence[Sequence[Item]],
    least_threads: int = 1,
) -> list[Result]:
    """Calls `work(index, items)` for every batch. An error or Ctrl-C ends them all at once."""
    stop, lock = threading.Event(), threading.Lock()

    def counted(batch: Sequence[Item]) -> Iterator[Item]:
        for item in batch:
            if stop.is_set():
                raise futures.CancelledError
            yield item
            with lock:
                bar.update()

    threads = max(least_threads, min(os.cpu_count() or 1, MAX_THREADS))
    with progress.bar(description, sum(map(len, batches)), " images") as bar:
        pool = futures.ThreadPoolExecutor(threads)
        try:
            jobs = [pool.submit(work, i, counted(batch)) for i, batch in enumerate(batches)]
            for job in futures.as_completed(jobs):
                job.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    return [job.result() for job in jobs]
