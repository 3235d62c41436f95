"""What reaches standard error: our log, none of TensorFlow's noise, and errors in plain words."""

from __future__ import annotations

import contextlib
import errno
import importlib
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator

from tqdm import tqdm

from commands import streams
from hparams.errors import Failure, UserError, from_graph, not_utf8
from tpu_utils import installation

owns_process = False  # False where `main` is called from a program, whose streams we leave alone.


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)  # Keeps progress bars whole.


def set_up(verbose: bool) -> None:
    for name in installation.PACKAGES:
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
    streams.divert_native_logs()


def _is_last_word(record: logging.LogRecord) -> bool:
    """TPUEstimator's polling thread logs a preemption, and then ends the process itself."""
    return record.levelno >= logging.CRITICAL or "TPUPollingThread found" in str(record.msg)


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
    except UnicodeError as error:
        # A path that no flag spelt out: the current folder's, or that of a file in a folder.
        frames = traceback.extract_tb(error.__traceback__)
        in_gfile = any(frame.filename.endswith("/lib/io/file_io.py") for frame in frames)
        if in_gfile and isinstance(error, UnicodeEncodeError | UnicodeDecodeError):
            raise not_utf8("The name ", os.fsdecode(error.object)) from error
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
