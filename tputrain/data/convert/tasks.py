"""Runs the tasks of the stages that touch every image, on all of this machine's cores.

A task can be pickled, and running it again does no harm. So Apache Beam can run it too.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import mmap
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Protocol, TypeVar

from hparams.errors import Failure
from tputrain.data import images

Task = TypeVar("Task")
Result = TypeVar("Result")

_MIN_IMAGES_TO_FORK = 1000  # Fewer are quick, or else large, and Pillow releases the GIL.
_stopped = mmap.mmap(-1, 1)  # Forked workers share this byte.


class Runner(Protocol):
    def __call__(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], num_images: int
    ) -> contextlib.AbstractContextManager[Iterator[Result]]:
        """Gives the results in the tasks' order. An error that a task raises is raised again."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def raise_if_stopped() -> None:
    """A task calls this for each image, so that an error or Ctrl-C need not wait for its end."""
    if _stopped[0]:
        raise futures.CancelledError


@contextlib.contextmanager
def run_here(
    function: Callable[[Task], Result], tasks: Iterable[Task], num_images: int
) -> Iterator[Iterator[Result]]:
    """The default `Runner`. It works only a little ahead of its caller."""
    workers = cores()
    pool = _forked_pool(workers) if workers > 1 and num_images >= _MIN_IMAGES_TO_FORK else None
    pool = pool or futures.ThreadPoolExecutor(workers)
    try:
        yield _in_order((pool.submit(function, task) for task in tasks), workers + 1)
    except BrokenProcessPool:
        raise Failure(
            "A process that reads the images was killed, most likely for lack of memory. Free "
            "some, or allow fewer cores with `taskset`, and run the command again.",
            code="worker_killed",
        ) from None
    finally:
        _stopped[0] = 1
        pool.shutdown(cancel_futures=True)
        _stopped[0] = 0


def _in_order(started: Iterable[futures.Future[Result]], at_once: int) -> Iterator[Result]:
    pending: collections.deque[futures.Future[Result]] = collections.deque()
    for future in started:
        pending.append(future)
        if len(pending) >= at_once:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _forked_pool(workers: int) -> futures.Executor | None:
    """For small images most of the work is Python's own, which only processes can share out.

    They are forked, and so can read the nameless scratch file.
    """
    # TensorFlow's threads and its clients for buckets do not survive a fork, nor does macOS.
    if sys.platform != "linux" or "tensorflow" in sys.modules:
        return None
    context = multiprocessing.get_context("fork")
    try:
        return futures.ProcessPoolExecutor(workers, context, _start_worker, (context.Lock(),))
    except OSError:  # Some containers have no /dev/shm, which its locks need.
        return None


def _start_worker(large_image_lock: Any) -> None:
    images.large_image_lock = large_image_lock
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    gc.freeze()  # Or a collection would copy every page that is shared with the parent.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker that outlived a killed `convert` would keep its lock on the folder."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
