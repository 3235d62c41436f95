"""Sets up standard error to show our log and to hide TensorFlow's."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator

from tqdm import tqdm

from hparams import errors, urls
from tpu_utils import installation
from tputrain import crashes, streams
from tputrain.api.base import Notice

owns_process = False  # False where another program calls `cli.main`: its streams are left alone.


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)  # Keeps progress bars whole.


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.notices: list[Notice] = []

    def emit(self, record: logging.LogRecord) -> None:
        notice = Notice(code=vars(record)["code"], message=record.getMessage())
        if notice not in self.notices:
            self.notices.append(notice)


def set_up_logging(verbose: bool = False) -> None:
    for name in installation.PACKAGES:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_Printer()], False
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)


def set_up(verbose: bool, native_log: int | None = None) -> None:
    """Prepares the process for a command, before TensorFlow is imported.

    `native_log` is a file descriptor that this process's parent reads after a crash.
    """
    set_up_logging(verbose)
    # TensorFlow leaves oneDNN off on some processors where it is a third faster.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    # TensorFlow remembers a bucket file's size for 5 seconds, and would cut short a manifest that
    # `convert` has replaced meanwhile.
    os.environ.setdefault("GCS_STAT_CACHE_MAX_AGE", "0")
    if not owns_process:
        return
    # Importing TensorFlow and tracing make objects by the million. At the default threshold,
    # searching them for garbage takes a quarter of the import's time.
    gc.set_threshold(100_000)
    if verbose:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Errors, which may explain a crash.
    warnings.simplefilter("ignore")
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(_explains_an_exit)
    if not os.environ.get("TPUTRAIN_NATIVE_LOGS"):  # A job sets it: its log must keep them all.
        streams.divert_native_logs(native_log or crashes.start_reporter())
    faulthandler.enable(sys.stderr)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[Notice]]:
    """Yields a list that collects the warnings logged in the block. They are still printed."""
    collector = _Collector()
    errors.WARNINGS.addHandler(collector)
    try:
        yield collector.notices
    finally:
        errors.WARNINGS.removeHandler(collector)


def print_traceback() -> None:
    """Prints the exception that is being handled. A library's error may quote a signed URL."""
    print(urls.redact_text(traceback.format_exc()), end="", file=sys.stderr)


def _explains_an_exit(record: logging.LogRecord) -> bool:
    """Returns whether this is TPUEstimator's report of a preemption, after which it exits."""
    return record.levelno >= logging.CRITICAL or "TPUPollingThread found" in str(record.msg)
