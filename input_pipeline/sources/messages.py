"""Messages that appear only once in a process, although a run opens its data several times."""

import functools
import logging

from hparams.errors import warn

_log = logging.getLogger(__name__)


@functools.cache
def log_once(message: str) -> None:
    _log.info(message)


@functools.cache
def warn_once(message: str, *, code: str) -> None:
    warn(message, code=code)
