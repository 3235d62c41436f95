"""The inside of the API's child process: requests and replies each have a pipe,
and all that is printed goes to the caller's standard error."""

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from hparams import errors, urls
from tpu_utils import guards, progress
from tputrain import actions, console, streams
from tputrain.api import errors as api_errors
from tputrain.api.requests import Load, Predict, Request

_TWINS = {
    errors.UserError: api_errors.UserError,
    errors.GateFailed: api_errors.GateFailed,
    errors.Failure: api_errors.Failure,
    errors.Interrupted: api_errors.Interrupted,
    KeyboardInterrupt: api_errors.Interrupted,
}


def serve() -> None:
    """`tputrain.api.child` gives the arguments."""
    requests, replies, native_log, is_watched = map(int, sys.argv[1:5])
    for descriptor in (requests, replies, native_log):
        os.set_inheritable(descriptor, False)
    progress.is_watched = bool(is_watched)
    console.owns_process = True
    streams.outlive_readers()
    inbox: queue.SimpleQueue = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(Connection(requests), inbox), daemon=True).start()
    with contextlib.suppress(BrokenPipeError), Connection(replies) as outbox:
        _answer(inbox, outbox, native_log)
    guards.leave(0)


def _receive(requests: Connection, inbox: queue.SimpleQueue) -> None:
    try:
        for message in iter(requests.recv_bytes, b""):
            inbox.put(message)
    except (EOFError, OSError):
        os.kill(os.getpid(), signal.SIGINT)  # The caller has died. A run saves, and ends.
    inbox.put(None)


def _answer(inbox: queue.SimpleQueue, replies: Connection, native_log: int) -> None:
    """The first request is the only one, unless it loads a model for the others to ask."""
    model, verbose = None, False
    for message in iter(inbox.get, None):
        try:
            with _interruptible():
                folder, request = _unpacked(message)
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


def _unpacked(message: bytes) -> tuple[str, Request]:
    try:
        return pickle.loads(message)
    except (AttributeError, ImportError) as error:
        raise errors.UserError(
            f"An argument is of a class that only your process knows ({error}). Give plain "
            "values: text, paths, numbers, bytes, Pillow images or NumPy arrays."
        ) from error


def _reply(request: Request, model: Any) -> tuple[Any, Any]:
    if isinstance(request, Load):
        model = actions.run(request)
        return (model.folder, model.description), model
    result = actions.run(request, model) if model else actions.run(request)
    if isinstance(request, Predict) and all(row.error for row in result.predictions):
        faults = [f"{row.file}: {row.error}" for row in result.predictions]
        raise errors.UserError(f"No image could be read. {errors.abbreviate(faults)}.")
    return result, model


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """An interrupt that comes too late for its request must not spoil the reply."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _for_caller(error: BaseException, verbose: bool) -> BaseException:
    """The API's twin of an error. The caller's process cannot load the core's, or TensorFlow's."""
    twin = next((twin for kind, twin in _TWINS.items() if isinstance(error, kind)), None)
    if verbose or not twin:
        traceback.print_exc()
    message = urls.redact_text(str(error))
    if not twin:
        return api_errors.Failure(f"{type(error).__name__}: {message}")
    return twin(message or "Interrupted. Call it again to go on.")
