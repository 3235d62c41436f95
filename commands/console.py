"""What reaches standard error: our log, none of TensorFlow's noise, and errors in plain words."""

from __future__ import annotations

import contextlib
import errno
import faulthandler
import importlib
import logging
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator

from tqdm import tqdm

from hparams.errors import Failure, UserError, from_graph

_PACKAGES = ("commands", "hparams", "input_pipeline", "models", "serving", "tpu_utils", "training")
owns_process = False  # False where `main` is called from a program, whose streams we leave alone.


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)  # Keeps progress bars whole.


def set_up(verbose: bool) -> None:
    for name in _PACKAGES:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    # TensorFlow leaves oneDNN off on some processors where it is a third faster.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    if verbose or not owns_process:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.simplefilter("ignore")
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(_is_last_word)
    _divert_native_logs()


def _is_last_word(record: logging.LogRecord) -> bool:
    """TPUEstimator's polling thread logs a preemption, and then ends the process itself."""
    return record.levelno >= logging.CRITICAL or "TPUPollingThread found" in str(record.msg)


def _divert_native_logs() -> None:
    """TensorFlow's C++ side logs to descriptor 2 whatever level is set, so that descriptor goes
    to a scratch file, and Python keeps the real one."""
    real = os.dup(2)
    with tempfile.TemporaryFile() as scratch:
        os.dup2(scratch.fileno(), 2)
    sys.stderr = os.fdopen(real, "w", buffering=1, errors="backslashreplace")
    faulthandler.enable(sys.stderr)  # A native crash must still leave a trace.


@contextlib.contextmanager
def explained_errors() -> Iterator[None]:
    """Turns the errors of a graph's checks and of file systems into one-line messages."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise _disk_full(str(error)) from error
        if isinstance(error, PermissionError | NotADirectoryError) or error.errno == errno.EROFS:
            raise UserError(f"{error}. Check the path and its permissions.") from error
        raise
    except Exception as error:
        if "tensorflow" not in sys.modules:
            raise
        errors = importlib.import_module("tensorflow").errors
        if not isinstance(error, errors.OpError):
            raise
        if mistake := from_graph(error.message):
            raise mistake from error
        if full := re.search(
            r".*(No space left on device|File too large|quota exceeded)", error.message
        ):
            raise _disk_full(full[0]) from error
        if isinstance(error, errors.PermissionDeniedError) or "Not a directory" in error.message:
            raise UserError(f"{error.message}. Check the path and its permissions.") from error
        raise


def _disk_full(detail: str) -> Failure:
    return Failure(f"The disk is full ({detail}). Free some space and run the command again.")
