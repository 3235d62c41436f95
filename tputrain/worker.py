"""The child process of the Python API. It reads requests from one pipe and writes replies to
another. All that it prints goes to the caller's standard error."""

import contextlib
import dataclasses
import functools
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from hparams import errors, urls
from tpu_utils import guards, progress
from tputrain import commands, console, streams
from tputrain.api import errors as api_errors
from tputrain.api.base import Request
from tputrain.api.child import MetricsRow
from tputrain.api.requests import Load, Predict
from training import metric_rows

_API_ERRORS = {
    errors.UserError: api_errors.UserError,
    errors.GateFailed: api_errors.GateFailed,
    errors.Failure: api_errors.Failure,
    errors.Interrupted: api_errors.Interrupted,
}


def serve() -> None:
    """Answers requests until the pipe closes. `tputrain.api.child` supplies the arguments."""
    requests, replies, native_log, is_watched = map(int, sys.argv[1:5])
    for descriptor in (requests, replies, native_log):
        os.set_inheritable(descriptor, False)
    progress.is_watched = bool(is_watched)
    console.owns_process = True
    streams.outlive_readers()
    inbox: queue.SimpleQueue = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(Connection(requests), inbox), daemon=True).start()
    with contextlib.suppress(BrokenPipeError), Connection(replies) as outbox:
        metric_rows.listener = functools.partial(_send_row, outbox)
        _answer(inbox, outbox, native_log)
    guards.exit_process(0)


def _receive(requests: Connection, inbox: queue.SimpleQueue) -> None:
    try:
        for message in iter(requests.recv_bytes, b""):
            inbox.put(message)
    except (EOFError, OSError):
        os.kill(os.getpid(), signal.SIGINT)  # The caller has died. A run saves, and ends.
    inbox.put(None)


def _send_row(replies: Connection, row: dict[str, Any]) -> None:
    with contextlib.suppress(BrokenPipeError):  # The caller has died. The run must still save.
        replies.send(MetricsRow(row))


def _answer(inbox: queue.SimpleQueue, replies: Connection, native_log: int) -> None:
    """Replies to each request until the inbox gives None. An error is sent as the reply.

    The caller sends either one request, or a `Load` and then any number of `Predict`s.
    """
    model, verbose = None, False
    for message in iter(inbox.get, None):
        try:
            with _interruptible():
                folder, request = _unpack_request(message)
                if model is None:
                    verbose = request.verbose
                    console.set_up(verbose, native_log)
                os.chdir(folder)
                reply, model = _reply(request, model)
        except (Exception, KeyboardInterrupt) as error:
            reply = _for_caller(error, verbose)
        sys.stdout.flush()
        sys.stderr.flush()
        replies.send(reply)


def _unpack_request(message: bytes) -> tuple[str, Request]:
    try:
        return pickle.loads(message)
    except (AttributeError, ImportError) as error:
        raise errors.UserError(
            f"An argument is of a class that only your process knows ({error}). Give plain "
            "values: text, paths, numbers, bytes, Pillow images or NumPy arrays.",
            code="unsupported_argument",
        ) from error


def _reply(request: Request, model: Any) -> tuple[Any, Any]:
    """Returns the reply to a request, and the model that stays loaded, if there is one."""
    if isinstance(request, Load):
        model = commands.run(request)
        return (model.folder, model.description), model
    with console.collected_warnings() as warnings:
        result = commands.run(request, model) if model else commands.run(request)
    if isinstance(request, Predict) and all(row.error for row in result.predictions):
        faults = [f"{row.file}: {row.error}" for row in result.predictions]
        message = f"No image could be read. {errors.abbreviate(faults)}."
        raise errors.UserError(message, code="no_readable_image")
    return dataclasses.replace(result, warnings=warnings), model


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """An interrupt that comes too late for its request must not spoil the reply."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _for_caller(error: BaseException, verbose: bool) -> BaseException:
    """Converts an error to an API exception, since the caller cannot import the original type."""
    is_expected = isinstance(error, errors.Error | KeyboardInterrupt)
    if verbose or not is_expected:
        console.print_traceback()
    if isinstance(error, KeyboardInterrupt):
        return api_errors.Interrupted("Interrupted. Call it again to go on.", "interrupted")
    message = urls.redact_text(str(error))
    for core_type, api_type in _API_ERRORS.items():
        if isinstance(error, core_type):
            return api_type(message, error.code)
    return api_errors.Failure(f"{type(error).__name__}: {message}", "internal_error")
