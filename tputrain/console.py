"""What reaches standard error: our log, and none of TensorFlow's noise."""

from __future__ import annotations

import faulthandler
import logging
import os
import sys
import warnings

from tqdm import tqdm

from tpu_utils import installation
from tputrain import crashes, streams

owns_process = False  # False where `main` is called from a program, whose streams we leave alone.


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)  # Keeps progress bars whole.


def set_up(verbose: bool, native_log: int | None = None) -> None:
    """`native_log` is a descriptor that this process's parent reads after a crash."""
    for name in installation.PACKAGES:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    # TensorFlow leaves oneDNN off on some processors where it is a third faster.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("KERAS_BACKEND", "tensorflow")
    if verbose or not owns_process:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Errors, which may explain a crash.
    warnings.simplefilter("ignore")
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(_is_last_word)
    # A job's log is all that a crash leaves behind.
    if not os.environ.get("TPUTRAIN_NATIVE_LOGS"):
        streams.divert_native_logs(native_log or crashes.start_reporter())
    faulthandler.enable(sys.stderr)


def _is_last_word(record: logging.LogRecord) -> bool:
    """TPUEstimator's polling thread logs a preemption, and then ends the process itself."""
    return record.levelno >= logging.CRITICAL or "TPUPollingThread found" in str(record.msg)
