"""Standard output and error of the command's own process."""

from __future__ import annotations

import io
import os
import sys
from typing import Any, TextIO


class _Outlet(io.FileIO):
    """A reader that leaves, as `head` does, must not end a run or change its exit code."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _reopened(stream: TextIO) -> TextIO:
    outlet = io.BufferedWriter(_Outlet(os.dup(stream.fileno()), "w"))
    return io.TextIOWrapper(outlet, stream.encoding, "backslashreplace", line_buffering=True)


def outlive_readers() -> None:
    # Python gives None for a stream that was closed at the start. Its descriptor is taken again
    # before anything else can have it.
    streams = [
        stream or os.fdopen(os.open(os.devnull, os.O_RDWR), "r+", closefd=False)
        for stream in (sys.stdin, sys.stdout, sys.stderr)
    ]
    sys.stdout, sys.stderr = map(_reopened, streams[1:])
    os.dup2(2, 1)  # What a native library prints, as Gloo does, must not get into the result.


def divert_native_logs(descriptor: int) -> None:
    """TensorFlow's C++ side logs to descriptor 2 whatever level is set, so that goes to
    `descriptor`, and Python keeps the real one."""
    sys.stderr = _reopened(sys.stderr)
    os.dup2(descriptor, 2)
