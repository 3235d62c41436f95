"""The inside of the API's child process: requests come on standard input, replies go to a pipe,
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
from typing import Any, BinaryIO

from hparams import errors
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
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    progress.is_watched = bool(int(sys.argv[2]))
    console.owns_process = True
    streams.outlive_readers()
    inbox: queue.SimpleQueue = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(inbox,), daemon=True).start()
    with contextlib.suppress(BrokenPipeError), os.fdopen(descriptor, "wb") as replies:
        _answer(inbox, replies)
    guards.leave(0)


def _receive(inbox: queue.SimpleQueue) -> None:
    with os.fdopen(os.dup(0), "rb") as requests:
        try:
            while message := pickle.load(requests):
                inbox.put(message)
        except (EOFError, pickle.UnpicklingError):
            os.kill(os.getpid(), signal.SIGINT)  # The caller has died. A run saves, and ends.
    inbox.put(None)


def _answer(inbox: queue.SimpleQueue, replies: BinaryIO) -> None:
    """The first request is the only one, unless it loads a model for the others to ask."""
    model, verbose = None, False
    for message in iter(inbox.get, None):
        try:
            with _interruptible():
                folder, request = _unpacked(message)
                if model is None:
                    console.set_up(verbose := request.verbose)
                os.chdir(folder)
                reply, model = _reply(request, model)
        except (Exception, KeyboardInterrupt) as error:
            reply = _for_caller(error, verbose)
        sys.stdout.flush()
        sys.stderr.flush()
        pickle.dump(reply, replies)
        replies.flush()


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
        return (model.folder, model.class_names, model.image_size), model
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
    if not twin:
        return api_errors.Failure(f"{type(error).__name__}: {error}")
    return twin(str(error) or "Interrupted. Call it again to go on.")
