"""Spreads the two passes over the images across every core.

For small images most of the work is Python's own, which only processes can share out. They are
forked, and so have the listing and its scratch files without a copy.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import mmap
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from hparams.errors import Failure
from tputrain.data import images

Job = TypeVar("Job")
Result = TypeVar("Result")

_LEAST_TO_FORK = 1000  # Images. Fewer are quick, or else large, and Pillow releases the GIL.
_work: Callable[[Any], Any]  # A forked worker's.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def batch_size(num_images: int, most: int) -> int:
    """Small enough for every core to get several batches."""
    return max(1, min(most, num_images // (4 * cores())))


@contextlib.contextmanager
def mapped(
    work: Callable[[Job], Iterator[Result]], jobs: Iterable[Job], num_images: int
) -> Iterator[Iterator[list[Result]]]:
    """Gives each job's results in order, and works only a little ahead. Both must pickle. After
    an error or Ctrl-C, a worker ends at its next result."""
    workers, stopped = cores(), mmap.mmap(-1, 1)  # Forked processes share this byte.

    def batch(job: Job) -> list[Result]:
        return list(itertools.takewhile(lambda _: not stopped[0], work(job)))

    forked = _forked(workers, batch) if workers > 1 and num_images >= _LEAST_TO_FORK else None
    pool, task = (forked, _in_worker) if forked else (futures.ThreadPoolExecutor(workers), batch)
    try:
        yield in_order((pool.submit(task, job) for job in jobs), 2 * workers)
    except BrokenProcessPool:
        raise Failure(
            "A process that reads the images was killed, most likely for lack of memory. Free "
            "some, or allow fewer cores with `taskset`, and run the command again.",
            code="worker_killed",
        ) from None
    finally:
        stopped[0] = 1
        pool.shutdown(cancel_futures=True)


def in_order(started: Iterable[futures.Future[Result]], at_once: int) -> Iterator[Result]:
    pending: collections.deque[futures.Future[Result]] = collections.deque()
    for future in started:
        pending.append(future)
        if len(pending) >= at_once:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _forked(workers: int, work: Callable[[Any], Any]) -> futures.Executor | None:
    # TensorFlow's threads and its clients for buckets do not survive a fork, nor does macOS.
    if sys.platform != "linux" or "tensorflow" in sys.modules:
        return None
    context = multiprocessing.get_context("fork")
    try:
        return futures.ProcessPoolExecutor(workers, context, _start, (work, context.Lock()))
    except OSError:  # Some containers have no /dev/shm, which its locks need.
        return None


def _start(work: Callable[[Any], Any], large_image_lock: Any) -> None:
    global _work
    _work, images.large_image_lock = work, large_image_lock
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    gc.freeze()  # Or a collection would copy every page that is shared with it.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _in_worker(job: Any) -> Any:
    return _work(job)


def _end_with_parent() -> None:
    """A worker that outlived a killed `convert` would keep its lock on the folder."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
