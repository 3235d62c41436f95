"""What ends an unattended run in good order: a signal, a stall, and a record of its error."""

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
# While this process is one of JAX's several: waits for the others, and then parts from them.
disconnect: Callable[[], None] | None = None
# While another process watches this one for a crash: tells it that this end is none.
stop_crash_reporter: Callable[[], None] | None = None


@contextlib.contextmanager
def ending_together() -> Iterator[None]:
    """Work that has finished, or that all hosts agreed to stop, ends when it has on every host.

    A host that left sooner would abort the chief, which still writes a checkpoint or an export.
    """
    try:
        yield
    except Interrupted:
        with stop_requests():  # A pod's hosts get their signals one by one, and some come late.
            _disconnect()
        raise
    _disconnect()


def _disconnect() -> None:
    global disconnect
    if disconnect:
        disconnect()
        disconnect = None


def leave(code: int) -> NoReturn:
    """Ends the process. If it is still connected, as after an error or a second Ctrl-C, a normal
    exit would wait for hosts that are not coming. They end once it is gone."""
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
    """Gives a program that supervises this one the message as data, in the file that it named."""
    if path := os.environ.get("TPUTRAIN_RESULT_FILE"):
        with contextlib.suppress(OSError):  # The error may be a full disk.
            storage.write_bytes(path, json.dumps({"error": message}).encode())


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """SIGTERM and Ctrl-C set the event instead of ending the process. A second Ctrl-C ends it."""
    requested = threading.Event()

    def handle(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def watchdog(minutes: float, was_preempted: Callable[[], bool]) -> Iterator[Callable[[], None]]:
    """Ends the process unless the yielded function is called every `minutes`; 0 is never."""
    last_sign, done = time.monotonic(), threading.Event()

    def alive() -> None:
        nonlocal last_sign
        last_sign = time.monotonic()

    def watch() -> None:
        while not done.wait(min(10, minutes * 6)):
            if time.monotonic() - last_sign > minutes * 60:
                message = (
                    f"no progress for {minutes:g} minutes (runtime.stall_minutes). Check that the "
                    "data and the TPU can be reached, then run the same command to go on."
                )
                _log.error("Error: %s", message)
                record_error(message)
                # The main thread is stuck inside TensorFlow, where no exception reaches it.
                _exit_at_once(75 if was_preempted() else 1)

    if minutes:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield alive
    finally:
        done.set()
