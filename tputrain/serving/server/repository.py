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
_POLL_SECONDS, _REMOTE_POLL_SECONDS, _MAX_RETRY_SECONDS = 1, 30, 60


class Version(NamedTuple):
    number: int
    folder: str
    stamp: tuple[int, int]  # It tells a folder that was deleted and written again.


class State(NamedTuple):
    """In TensorFlow Serving's words."""

    name: str
    error: str = ""


class Servable:
    """A loaded version that has answered once, so that it works and is warm."""

    def __init__(self, version: Version) -> None:
        self.version, self.runtime = version, runtimes.open_version(version.folder)
        blank = io.BytesIO()
        Image.new("RGB", (8, 8)).save(blank, "JPEG")
        self.sample_outputs = {
            name: self.runtime.run([blank.getvalue()], name) for name in self.runtime.signatures
        }


class Repository:
    """A request takes `current` once, and so is answered by one version from start to end."""

    def __init__(self, export_dir: str) -> None:
        self._export_dir = export_dir
        self.current = Servable(self._newest())
        self._others: dict[int, State] = {}
        parent, name = posixpath.split(export_dir)
        is_one_version = self.current.version.folder == export_dir and name.isdecimal()
        self.name = posixpath.basename(parent) if is_one_version else name

    def states(self) -> dict[int, State]:
        return self._others | {self.current.version.number: State("AVAILABLE")}

    def watch(self, stop: threading.Event) -> None:
        """A version that fails is tried again, ever more rarely: it may be a copy in progress."""
        period = _REMOTE_POLL_SECONDS if storage.is_remote(self._export_dir) else _POLL_SECONDS
        failed, delay, retry_at, complaint = None, 0, 0.0, ""
        while not stop.wait(period):
            newest = None
            try:
                newest = self._newest()
                if newest != self.current.version and (newest != failed or time.time() > retry_at):
                    self._change_to(newest, stop)
                    complaint = ""
            except Exception as error:  # Whatever is wrong with the folder, serving goes on.
                delay = min(2 * delay, _MAX_RETRY_SECONDS) if newest == failed and delay else 1
                failed, retry_at = newest, time.time() + delay
                if newest:
                    self._others[newest.number] = State("END", str(error))
                if complaint != (complaint := str(error)):
                    errors.warn(
                        f"Still serving version {self.current.version.number}. {error}",
                        code="reload_failed",
                    )

    def _newest(self) -> Version:
        folder = versions.newest(self._export_dir)
        versions.description(folder)  # Its absence has a message of its own.
        name = posixpath.basename(folder)
        stamp = storage.stat(storage.join(folder, versions.DESCRIPTION))
        return Version(int(name) if name.isdecimal() else 1, folder, stamp)

    def _change_to(self, version: Version, stop: threading.Event) -> None:
        self._others[version.number] = State("LOADING")
        retired, number = weakref.ref(self.current), self.current.version.number
        self.current = Servable(version)
        self._others[number] = State("END")
        _log.info("Serving version %d.", version.number)
        # A model is full of cycles, and Python could leave them until memory holds many models.
        while not stop.wait(_POLL_SECONDS):
            gc.collect()
            if not retired():
                return
