"""Ends a process cleanly: on a signal, on a stall, and together with a job's other hosts."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from hparams.errors import Interrupted
from tpu_utils import storage

_log = logging.getLogger(__name__)
# Set while this process is connected to other JAX hosts. It waits for them, then disconnects.
disconnect: Callable[[], None] | None = None
# Set while a crash reporter watches this process. It tells the reporter that the exit is intended.
stop_crash_reporter: Callable[[], None] | None = None


@contextlib.contextmanager
def ending_together() -> Iterator[None]:
    """Waits for the other hosts after the block finishes or is interrupted.

    A host that exited earlier would abort the chief, which may still be writing a checkpoint or an
    export.
    """
    try:
        yield
    except Interrupted:
        with stop_requests():  # This host's own SIGTERM may still arrive, and must not end it.
            _disconnect()
        raise
    _disconnect()


def _disconnect() -> None:
    global disconnect
    if disconnect:
        disconnect()
        disconnect = None


def exit_process(code: int) -> NoReturn:
    """Exits the process with this exit code.

    After an error or a second Ctrl-C it may still be connected to other hosts. A normal exit would
    then wait for them forever, so it exits at once, and they fail in turn.
    """
    if disconnect:
        sys.stdout.flush()
        sys.stderr.flush()
        _exit_at_once(code)
    sys.exit(code)


def _exit_at_once(code: int) -> NoReturn:
    if stop_crash_reporter:
        stop_crash_reporter()
    os._exit(code)


def record_error(message: str) -> None:
    """Writes the message as JSON to $TPUTRAIN_RESULT_FILE, if a supervising program set that."""
    path = os.environ.get("TPUTRAIN_RESULT_FILE")
    if path:
        with contextlib.suppress(OSError):  # The error may be a full disk.
            storage.write_bytes(path, json.dumps({"error": message}).encode())


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Yields an event that SIGTERM and Ctrl-C set, instead of ending the process.

    A second Ctrl-C raises KeyboardInterrupt.
    """
    requested = threading.Event()

    def handle(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    previous = {}
    if threading.current_thread() is threading.main_thread():  # Only it may set handlers.
        for number in (signal.SIGTERM, signal.SIGINT):
            previous[number] = signal.signal(number, handle)
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def watchdog(minutes: float, was_preempted: Callable[[], bool]) -> Iterator[Callable[[], None]]:
    """Yields a function to call on progress. Exits the process after `minutes` without a call.

    The exit code is 75 if the TPU was preempted, and 1 otherwise. 0 minutes turns the watchdog off.
    """
    last_progress = time.monotonic()
    done = threading.Event()
    timeout_seconds = minutes * 60

    def report_progress() -> None:
        nonlocal last_progress
        last_progress = time.monotonic()

    def watch() -> None:
        while not done.wait(min(10, timeout_seconds / 10)):
            if time.monotonic() - last_progress > timeout_seconds:
                message = (
                    f"no progress for {minutes:g} minutes (runtime.stall_minutes). Check that the "
                    "data and the TPU can be reached, then run the same command to resume."
                )
                _log.error("Error: %s", message)
                record_error(message)
                # The main thread is stuck inside TensorFlow, where no exception reaches it.
                _exit_at_once(75 if was_preempted() else 1)

    if minutes:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield report_progress
    finally:
        done.set()
