"""Turns file system and TensorFlow errors into tputrain's errors, with a message and a code."""

import contextlib
import errno
import os
import re
import sys
import traceback
from collections.abc import Iterator

from hparams import errors
from hparams.errors import Failure, OtherClasses, UserError
from tputrain.api.base import Request
from tputrain.commands.common import settings


@contextlib.contextmanager
def explained_errors(request: Request) -> Iterator[None]:
    """Rewords known errors raised in the block. Other errors pass through with a traceback."""
    try:
        yield
    except Exception as error:
        explanation = _explain_error(error, request)
        if explanation is None:
            raise
        raise explanation from error


def _explain_error(error: Exception, request: Request) -> errors.Error | None:
    if isinstance(error, OtherClasses):
        is_from_run = "data.class_names" not in settings.user_overrides(request)
        return error.of_run() if is_from_run else None
    if isinstance(error, OSError):
        return _explain_file_error(error)
    if isinstance(error, UnicodeEncodeError | UnicodeDecodeError):
        return _explain_path_encoding(error)
    return _explain_tensorflow_error(error)


def _explain_file_error(error: OSError) -> errors.Error | None:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return _disk_full_error(str(error))
    is_bad_path = isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError)
    if is_bad_path or error.errno == errno.EROFS:
        return _bad_path_error(str(error))
    return None


def _explain_path_encoding(error: UnicodeEncodeError | UnicodeDecodeError) -> errors.Error | None:
    """Explains a non-UTF-8 path that came from no flag, such as a temporary folder."""
    frames = traceback.extract_tb(error.__traceback__)
    if any(frame.filename.endswith("/lib/io/file_io.py") for frame in frames):
        return errors.not_utf8("The name ", os.fsdecode(error.object))
    return None


def _explain_tensorflow_error(error: Exception) -> errors.Error | None:
    if "tensorflow" not in sys.modules:
        return None
    import tensorflow as tf

    if not isinstance(error, tf.errors.OpError):
        return None
    assertion = errors.from_graph(error.message)
    if assertion:
        return assertion
    full = re.search(r".*(No space left on device|File too large|quota exceeded)", error.message)
    if full:
        return _disk_full_error(full[0])
    if isinstance(error, tf.errors.PermissionDeniedError) or "Not a directory" in error.message:
        return _bad_path_error(error.message)
    return None


def _disk_full_error(detail: str) -> Failure:
    message = f"The disk is full ({detail}). Free some space and run the command again."
    return Failure(message, code="disk_full")


def _bad_path_error(detail: str) -> UserError:
    return UserError(f"{detail}. Check the path and its permissions.", code="permission_denied")
