"""The process that does the API's work, as its caller sees it. `tputrain.worker` is its inside.

A TPU belongs to one process at a time, TensorFlow fixes its devices on import, and callers have
`models` or `training` packages of their own. So none of the core is loaded here.
"""

import codecs
import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import sysconfig
import threading
import weakref
from pathlib import Path
from typing import Any

from tputrain.api.errors import Failure, Interrupted
from tputrain.api.requests import Request

_START = "import sys; sys.path[:] = sys.argv[3:]; import tputrain.worker; tputrain.worker.serve()"
_SECONDS_TO_END = 30


class Child:
    """Answers requests one at a time, until it is closed or forgotten."""

    def __init__(self) -> None:
        replies, theirs = os.pipe()
        is_watched = sys.stderr and sys.stderr.isatty() or "ipykernel" in sys.modules
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs), str(int(is_watched)), *_import_path()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs],
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            start_new_session=True,  # Ctrl-C and Jupyter signal a whole group. It must hear once.
        )
        os.close(theirs)
        self._replies = os.fdopen(replies, "rb")
        self._decode = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode
        self._turn = threading.Lock()
        self.close = weakref.finalize(self, _end, self._process, self._replies, os.getpid())

    def call(self, request: Request) -> Any:
        # Twice, so that the child can take in a message whose content it cannot load.
        message = pickle.dumps(pickle.dumps((os.getcwd(), request)))
        with self._turn:
            if not self.close.alive:
                raise Failure("The model has been closed. Load it again.")
            try:
                reply, was_interrupted = self._exchange(message)
            except BaseException:  # A reply that is still due would be taken for the next one.
                _kill(self._process)
                self.close()
                raise
        if was_interrupted and not isinstance(reply, Interrupted):
            raise Interrupted("Interrupted. Call it again to go on.")
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def _exchange(self, message: bytes) -> tuple[Any, bool]:
        """The reply, and whether the caller was interrupted meanwhile."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # It has ended, and its log says why.
            self._process.stdin.write(message)
            self._process.stdin.flush()
        was_interrupted = False
        try:
            self._show_log()
        except KeyboardInterrupt:  # A second one does not wait for the checkpoint.
            was_interrupted = True
            self._process.send_signal(signal.SIGINT)
            self._show_log()
        try:
            return pickle.load(self._replies), was_interrupted
        except EOFError:
            code = self._process.wait()
        self.close()
        cause = ", likely for want of memory" if code == -signal.SIGKILL else ". See its log above"
        kind = Interrupted if code == 75 else Failure
        return kind(f"tputrain's process ended with code {code}{cause}."), was_interrupted

    def _show_log(self) -> None:
        """Copies the child's output as it comes, until a reply is ready and the log is empty."""
        assert self._process.stdout
        log, poll = self._process.stdout.fileno(), select.poll()
        for source in (log, self._replies):
            poll.register(source, select.POLLIN)
        while log in dict(poll.poll()) and (content := os.read(log, 1 << 16)):
            print(self._decode(content), end="", file=sys.stderr, flush=True)


def _import_path() -> list[str]:
    """The caller's, less the current folder, with our packages ahead of all but Python's own."""
    library = os.path.dirname(sysconfig.get_path("stdlib"))
    paths = [path for path in map(os.path.abspath, sys.path) if path != os.getcwd()]
    own = [p for p in paths if p.startswith(library + os.sep) and "-packages" not in p]
    return list(dict.fromkeys([*own, str(Path(__file__).absolute().parents[2]), *paths]))


def _end(process: subprocess.Popen, replies: Any, owner: int) -> None:
    if os.getpid() != owner:  # A fork's copy.
        return
    with replies, contextlib.suppress(BrokenPipeError), process:
        try:
            process.communicate(pickle.dumps(None), _SECONDS_TO_END)
        finally:
            _kill(process)


def _kill(process: subprocess.Popen) -> None:
    """With what it has started, such as the TPU compiler."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
