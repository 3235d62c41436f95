"""Redirects and protects the standard output and error of the command's process."""

from __future__ import annotations

import io
import os
import sys
from typing import Any, TextIO


class _Outlet(io.FileIO):
    """Ignores a closed pipe, so that a reader such as `head` cannot end a run by exiting."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _reopen(stream: TextIO) -> TextIO:
    outlet = io.BufferedWriter(_Outlet(os.dup(stream.fileno()), "w"))
    return io.TextIOWrapper(outlet, stream.encoding, "backslashreplace", line_buffering=True)


def outlive_readers() -> None:
    """Lets the command continue after the reader of its output has closed the pipe."""
    # Python gives None for a stream that was closed at the start. Its descriptor is taken again
    # before anything else can have it.
    streams = [
        stream or os.fdopen(os.open(os.devnull, os.O_RDWR), "r+", closefd=False)
        for stream in (sys.stdin, sys.stdout, sys.stderr)
    ]
    sys.stdout, sys.stderr = map(_reopen, streams[1:])
    os.dup2(2, 1)  # What a native library prints, as Gloo does, must not get into the result.


def divert_native_logs(descriptor: int) -> None:
    """Sends what native libraries write to standard error to `descriptor` instead.

    TensorFlow's C++ code writes to file descriptor 2 whatever the log level is. Python's
    `sys.stderr` moves to a copy of that descriptor first, so our own messages are still seen.
    """
    sys.stderr = _reopen(sys.stderr)
    os.dup2(descriptor, 2)
