"""Errors from below, in plain words."""

import contextlib
import errno
import os
import re
import sys
import traceback
from collections.abc import Iterator

from hparams.errors import Failure, OtherClasses, UserError, from_graph, not_utf8
from tputrain.api.base import Request
from tputrain.commands.common import settings


@contextlib.contextmanager
def explained_errors(request: Request) -> Iterator[None]:
    """Turns the errors of a graph's checks and of file systems into one-line messages."""
    try:
        yield
    except OtherClasses as error:
        if "data.class_names" in settings.user_overrides(request):
            raise
        raise error.of_run() from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise _disk_full(str(error)) from error
        if (
            isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError)
            or error.errno == errno.EROFS
        ):
            raise UserError(f"{error}. Check the path and its permissions.") from error
        raise
    except UnicodeError as error:
        # A path that TensorFlow came by itself, such as the temporary folder's.
        frames = traceback.extract_tb(error.__traceback__)
        in_gfile = any(frame.filename.endswith("/lib/io/file_io.py") for frame in frames)
        if in_gfile and isinstance(error, UnicodeEncodeError | UnicodeDecodeError):
            raise not_utf8("The name ", os.fsdecode(error.object)) from error
        raise
    except Exception as error:
        if "tensorflow" not in sys.modules:
            raise
        from tensorflow import errors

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
