"""Starts and talks to the child process that runs API calls (see `tputrain.worker`).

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
import tempfile
import threading
import weakref
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, NamedTuple

from tputrain.api import native_log
from tputrain.api.base import OnMetrics, Request
from tputrain.api.errors import Failure, Interrupted, UserError

_START = "import sys; sys.path[:] = sys.argv[5:]; import tputrain.worker; tputrain.worker.serve()"
_SECONDS_TO_END = 30

# A fork must keep no pipe of its parent's children, since an open pipe hides the death of the
# process at its other end. The lock holds a fork back while pipes are being opened or closed.
_pipes: weakref.WeakSet[Connection | IO[bytes]] = weakref.WeakSet()
_pipes_lock = threading.RLock()


def _close_inherited_pipes() -> None:
    _pipes_lock.release()
    for pipe in _pipes:
        pipe.close()


os.register_at_fork(
    before=_pipes_lock.acquire,
    after_in_parent=_pipes_lock.release,
    after_in_child=_close_inherited_pipes,
)


class MetricsRow(NamedTuple):
    """What the child sends before its reply, for each new row of a run's metrics."""

    values: dict[str, Any]


class Child:
    """Answers the process that started it, one call at a time, until it is closed or forgotten."""

    def __init__(self) -> None:
        is_watched = sys.stderr and sys.stderr.isatty() or "ipykernel" in sys.modules
        with _pipes_lock:
            # None of these has a buffer, which a fork would write out a second time.
            their_requests, self._requests = Pipe(duplex=False)
            self._replies, their_replies = Pipe(duplex=False)
            self._native_log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            theirs = [their_requests.fileno(), their_replies.fileno(), self._native_log.fileno()]
            arguments = [*map(str, theirs), str(int(is_watched)), *_import_path()]
            with their_requests, their_replies:
                self._process = subprocess.Popen(
                    [sys.executable, "-X", "faulthandler", "-c", _START, *arguments],
                    bufsize=0,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=theirs,
                    env=os.environ | {"PYTHONIOENCODING": "utf-8"},
                    # Ctrl-C and Jupyter signal a whole group. It must hear once.
                    start_new_session=True,
                )
            assert self._process.stdout
            self._log = self._process.stdout
            pipes: list[Any] = [self._requests, self._replies, self._log, self._native_log]
            _pipes.update(pipes)
        self._decode = codecs.getincrementaldecoder("utf-8")("backslashreplace").decode
        self._owner = os.getpid()
        self.close = weakref.finalize(self, _end, self._process, self._requests, pipes, self._owner)

    @property
    def can_answer(self) -> bool:
        """Returns False once the child is closed or has crashed, and in a forked caller."""
        return self.close.alive and os.getpid() == self._owner

    def call(self, request: Request, on_metrics: OnMetrics | None = None) -> Any:
        message = _pack_request(request)
        try:
            reply, reason_to_stop = self._exchange(message, on_metrics)
        except BaseException:  # The next call would read this call's late reply as its own.
            _kill(self._process)
            self.close()
            raise
        if reason_to_stop and not isinstance(reason_to_stop, KeyboardInterrupt):
            raise reason_to_stop
        if reason_to_stop and not isinstance(reply, Interrupted):
            raise Interrupted("Interrupted. Call it again to go on.", "interrupted")
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def interrupt(self) -> None:
        """Asks the call in progress to save its work and end. Any thread may call this."""
        self._process.send_signal(signal.SIGINT)

    def kill(self) -> None:
        """Ends the child at once. Any thread may call this."""
        _kill(self._process)

    def _exchange(
        self, message: bytes, on_metrics: OnMetrics | None
    ) -> tuple[Any, BaseException | None]:
        """Sends a request. Returns the reply, and what made the caller interrupt it, if anything.

        That is a KeyboardInterrupt, or an error from `on_metrics`.
        """
        with contextlib.suppress(BrokenPipeError):  # It has ended, and its log says why.
            self._requests.send_bytes(message)
        reason_to_stop: BaseException | None = None
        while True:
            try:
                self._show_log()
            except KeyboardInterrupt as interrupt:
                if reason_to_stop:  # A second one does not wait for the checkpoint.
                    raise
                reason_to_stop = interrupt
                self.interrupt()
                continue
            try:
                reply = self._replies.recv()
            except (EOFError, OSError):  # The second, for a reply that was cut short.
                return self._why_it_ended(), reason_to_stop
            if not isinstance(reply, MetricsRow):
                break
            if on_metrics and not reason_to_stop:
                reason_to_stop = _error_from(on_metrics, reply.values)
                if reason_to_stop:
                    self.interrupt()
        # What a call has survived does not explain a later crash.
        self._native_log.seek(0)
        self._native_log.truncate()
        return reply, reason_to_stop

    def _show_log(self) -> None:
        """Copies the child's output as it comes, until a reply is ready and the log is empty."""
        log, poll = self._log.fileno(), select.poll()
        for source in (log, self._replies):
            poll.register(source, select.POLLIN)
        while log in dict(poll.poll()):
            content = os.read(log, 1 << 16)
            if not content:
                return
            print(self._decode(content), end="", file=sys.stderr, flush=True)

    def _why_it_ended(self) -> Failure | Interrupted:
        code = self._process.wait()
        self._native_log.seek(0)
        crash_details = native_log.crash_details(self._native_log.read())
        self.close()
        if code == -signal.SIGKILL:
            end = "was killed, likely for lack of memory."
        elif code < 0:
            end = f"was ended by a signal ({signal.strsignal(-code)})."
        else:
            end = f"ended with code {code}."
        message = f"tputrain's process {end}{crash_details or ' See its log above.'}"
        if code == 75:
            return Interrupted(message, "interrupted")
        return Failure(message, "process_crashed")


def _error_from(on_metrics: OnMetrics, row: dict[str, Any]) -> BaseException | None:
    """Calls the user's function. Returns what it raised, so that the run can save first."""
    try:
        on_metrics(row)
    except BaseException as error:
        return error
    return None


def _pack_request(request: Request) -> bytes:
    folder = os.getcwd()
    try:
        return pickle.dumps((folder, request))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"An argument cannot be sent to tputrain's process ({error}). Give plain values: "
            "text, paths, numbers, bytes, Pillow images or NumPy arrays.",
            "unsupported_argument",
        ) from error


def _import_path() -> list[str]:
    """Returns the child's sys.path: the caller's without the current folder, and with our packages
    right after the standard library.
    """
    library = os.path.dirname(sysconfig.get_path("stdlib"))
    paths = [path for path in map(os.path.abspath, sys.path) if path != os.getcwd()]
    own = [p for p in paths if p.startswith(library + os.sep) and "-packages" not in p]
    return list(dict.fromkeys([*own, str(Path(__file__).absolute().parents[2]), *paths]))


def _end(process: subprocess.Popen, requests: Connection, pipes: list[Any], owner: int) -> None:
    if os.getpid() != owner:  # A fork's copy.
        return
    try:
        with contextlib.suppress(BrokenPipeError):
            requests.send_bytes(b"")  # There are no more.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_SECONDS_TO_END)
    finally:
        _kill(process)
        process.wait()
        with _pipes_lock:
            for pipe in pipes:
                pipe.close()


def _kill(process: subprocess.Popen) -> None:
    """Kills the child and the processes that it started, such as the TPU compiler."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
