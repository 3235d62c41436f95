"""Shows what native libraries wrote, if one of them ends the command's process.

After abort() or _exit() no Python code runs in that process. So a second, small one reads their
output, and is stopped when the command ends on purpose.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import signal

from tpu_utils import guards
from tputrain.api import native_log

_KEPT_BYTES = 1 << 16
# A FATAL line of absl's or TensorFlow's C++ logging, or an exception that C++ did not catch.
_FATAL = re.compile(rb"^(F\d{4} |[-\d]+ [\d:.]+: F |terminate called ).*\n", re.MULTILINE)


def start_reporter() -> int:
    """Returns the descriptor for native libraries to write to. Call it before threads start."""
    reader, writer = os.pipe()
    reporter = os.fork()
    if reporter == 0:
        try:
            # These reach a whole process group, and the command may go on after them.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            os.close(writer)
            _report(reader)
        finally:
            os._exit(0)
    os.close(reader)
    command, stderr = os.getpid(), os.dup(2)

    def stop() -> None:
        if os.getpid() != command:  # A fork's copy.
            return
        os.dup2(stderr, 2)  # A library may yet crash as it is unloaded.
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(reporter, signal.SIGKILL)
            os.waitpid(reporter, 0)

    atexit.register(stop)
    guards.stop_crash_reporter = stop
    return writer


def _report(reader: int) -> None:
    """A fatal line is shown at once: whoever waits for the command, such as a container, may not
    wait for this process too."""
    chunks = iter(lambda: os.read(reader, _KEPT_BYTES), b"")
    message = "Error: tputrain crashed in native code, or was killed."
    output = b""
    for chunk in chunks:
        output = output[-_KEPT_BYTES:] + chunk
        if _FATAL.search(output):
            message = "Error: tputrain crashed in native code."
            break
    os.write(2, f"{message}{native_log.crash_details(output)}\n".encode())
    for chunk in chunks:
        os.write(2, chunk)
