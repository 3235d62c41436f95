"""Keeps the newest version of an export folder loaded."""

from __future__ import annotations

import gc
import io
import logging
import posixpath
import threading
import time
import weakref
from typing import NamedTuple

from PIL import Image

from hparams import errors
from tpu_utils import storage
from tputrain.serving import runtimes, versions

_log = logging.getLogger(__name__)
_POLL_SECONDS = 1
_REMOTE_POLL_SECONDS = 30
_MAX_RETRY_SECONDS = 60


class Version(NamedTuple):
    number: int
    folder: str
    # The size and time of its description. They change if the folder is deleted and written again.
    file_stat: tuple[int, int]


class State(NamedTuple):
    """A version's state, with TensorFlow Serving's names: LOADING, AVAILABLE or END."""

    name: str
    error: str = ""


class Servable:
    """A loaded version. It has run each signature once, so it works and is warmed up."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self.runtime = runtimes.open_version(version.folder)
        blank = io.BytesIO()
        Image.new("RGB", (8, 8)).save(blank, "JPEG")
        self.sample_outputs = {
            name: self.runtime.run([blank.getvalue()], name) for name in self.runtime.signatures
        }


class _Backoff:
    """Doubles the wait before each new attempt to load a version that keeps failing."""

    def __init__(self) -> None:
        self._version: Version | None = None
        self._delay = 0
        self._retry_at = 0.0

    def allows(self, version: Version) -> bool:
        return version != self._version or time.time() > self._retry_at

    def record_failure(self, version: Version | None) -> None:
        if version != self._version:
            self._version = version
            self._delay = 0
        self._delay = min(max(1, 2 * self._delay), _MAX_RETRY_SECONDS)
        self._retry_at = time.time() + self._delay


class Repository:
    """Holds the version that is being served, and replaces it when the export folder changes.

    A request reads `current` once, so one version answers all of it.
    """

    def __init__(self, export_dir: str, name: str | None = None) -> None:
        self._export_dir = export_dir
        self.current = Servable(self._newest())
        self._other_states: dict[int, State] = {}
        self.name = name or self._folder_name()
        # TensorFlow and the model are about a million objects. Unless they are frozen, each full
        # garbage collection scans them all, and pauses every request.
        gc.freeze()

    def states(self) -> dict[int, State]:
        """Returns the state of each version that has been seen, by its number."""
        return self._other_states | {self.current.version.number: State("AVAILABLE")}

    def watch(self, stop: threading.Event) -> None:
        """Polls the export folder until `stop` is set, and switches to its newest version.

        A version that fails to load is tried again, since it may still be being copied.
        """
        period = _REMOTE_POLL_SECONDS if storage.is_remote(self._export_dir) else _POLL_SECONDS
        backoff = _Backoff()
        last_error = ""
        while not stop.wait(period):
            newest = None
            try:
                newest = self._newest()
                if newest != self.current.version and backoff.allows(newest):
                    self._switch_to(newest, stop)
                    last_error = ""
            except Exception as error:  # Whatever is wrong with the folder, serving goes on.
                backoff.record_failure(newest)
                if newest:
                    self._other_states[newest.number] = State("END", str(error))
                if str(error) != last_error:
                    last_error = str(error)
                    errors.warn(
                        f"Still serving version {self.current.version.number}. {error}",
                        code="reload_failed",
                    )

    def _folder_name(self) -> str:
        """Returns the export folder's name, also if it is one of its versions that is served."""
        parent, name = posixpath.split(self._export_dir)
        is_version_folder = self.current.version.folder == self._export_dir and name.isdecimal()
        return posixpath.basename(parent) if is_version_folder else name

    def _newest(self) -> Version:
        folder = versions.newest(self._export_dir)
        versions.description(folder)  # If it is missing, this gives a clearer error than `stat`.
        name = posixpath.basename(folder)
        file_stat = storage.stat(storage.join(folder, versions.DESCRIPTION))
        return Version(int(name) if name.isdecimal() else 1, folder, file_stat)

    def _switch_to(self, version: Version, stop: threading.Event) -> None:
        """Loads a version and serves it. Returns when the previous one has been freed."""
        self._other_states[version.number] = State("LOADING")
        previous_number = self.current.version.number
        previous = weakref.ref(self.current)
        self.current = Servable(version)
        self._other_states[previous_number] = State("END")
        _log.info("Serving version %d.", version.number)

        # A model has reference cycles, so only a collection frees it, and only if it is unfrozen.
        # Requests that are in progress may use it for a while yet.
        gc.unfreeze()
        while not stop.wait(_POLL_SECONDS):
            gc.collect()
            if previous() is None:
                break
        gc.freeze()
