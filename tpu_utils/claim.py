"""Keeps a folder to one live writer. A dead writer's claim never stands in the way."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from hparams.errors import Failure, UserError, warn
from tpu_utils import buckets, storage

_log = logging.getLogger(__name__)

NAME = ".claim"
_HEARTBEAT_SECONDS = 5.0
_LEASE_SECONDS = 30.0


class Claim:
    def check(self) -> None:
        """Raises if another writer has taken the folder over. Call it before publishing a file."""


@contextlib.contextmanager
def claimed(folder: str) -> Iterator[Claim]:
    """Creates the folder and holds it, or raises a UserError that says who does."""
    if folder.startswith("gs://"):
        with _Lease(folder).held() as lease:
            yield lease
    elif storage.is_remote(folder):
        yield Claim()
    else:
        with _local_folder(Path(folder)), locked(Path(folder, NAME), wait=False):
            yield Claim()


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Holds a local file, which names its holder and is there only while it is held. The kernel
    drops the lock with the process, however that ends."""
    held: list[int] = []
    # The library's fallback is a marker file, which can outlive its holder.
    lock = filelock.FileLock(path, blocking=wait, fallback_to_soft=False, on_acquired=held.append)
    try:
        lock.acquire()
    except filelock.Timeout:
        holder = None
        with contextlib.suppress(OSError):  # It may have just left.
            holder = path.read_bytes()
        raise _in_use(str(path.parent), holder) from None
    except OSError as error:
        if error.filename:  # From opening the file, not from locking it.
            raise
        warn(
            f"{path.parent} has no file locks ({error}). Run one writer at a time.",
            code="no_file_locks",
        )
    try:
        for descriptor in held:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, _introduction())
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()


@contextlib.contextmanager
def reserved(url: str) -> Iterator[bool]:
    """Whether a remote folder is new, and this writer's alone. Unlike a claim, this never lapses:
    of two writers one gets the folder, however long either stalls."""
    with (
        _Lease(url).if_vacant() if url.startswith("gs://") else contextlib.nullcontext(True) as won
    ):
        yield won and set(storage.names_in(url)) <= {NAME}


@contextlib.contextmanager
def _local_folder(folder: Path) -> Iterator[None]:
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise UserError(
            f"{folder} is not a folder, and cannot be one. Choose another.", code="not_a_folder"
        ) from None
    try:
        yield
    except UserError:  # A mistake leaves nothing behind. rmdir spares a folder with content.
        with contextlib.suppress(OSError):
            for path in created:
                path.rmdir()
        raise


class _Lease(Claim):
    """An object that its holder keeps rewriting. Each write names the generation that it replaces,
    so one contender wins; and a contender times the silence itself, so clocks need not agree."""

    def __init__(self, url: str) -> None:
        self._folder = buckets.GcsFolder(url)
        self._content = _introduction()
        self._generation = 0
        self._renewing = threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[_Lease]:
        self._acquire()
        done = threading.Event()
        heartbeat = threading.Thread(target=self._beat, args=(done,), daemon=True)
        heartbeat.start()
        try:
            yield self
        finally:
            done.set()
            heartbeat.join()
            self._release()

    @contextlib.contextmanager
    def if_vacant(self) -> Iterator[bool]:
        won = self._renew()
        try:
            yield won
        finally:
            if won:
                self._release()

    def check(self) -> None:
        if not self._renew():
            holder = _describe(self._folder.read(NAME))
            raise Failure(
                f"{self._folder.url} was taken over by {holder} while this process was stalled or "
                "cut off. Stopping, so that the two do not mix their files.",
                code="folder_taken_over",
            )

    def _acquire(self) -> None:
        content, generation = self._folder.read_version(NAME)
        if content is not None and not _died_here(content):
            _log.info(
                "%s was claimed by %s. Watching for up to %.0f s whether that still runs.",
                self._folder.url,
                _describe(content),
                _LEASE_SECONDS,
            )
            deadline, seen = time.monotonic() + _LEASE_SECONDS, generation
            while generation == seen and time.monotonic() < deadline:
                time.sleep(_HEARTBEAT_SECONDS / 5)
                content, generation = self._folder.read_version(NAME)
            if generation not in (0, seen):
                raise _in_use(self._folder.url, content)
        self._generation = generation
        if not self._renew():
            raise _in_use(self._folder.url, self._folder.read(NAME))

    def _renew(self) -> bool:
        with self._renewing:
            generation = self._folder.write_version(NAME, self._content, self._generation)
            if generation is None:
                # A write of ours whose reply was lost also fails its precondition when retried.
                content, generation = self._folder.read_version(NAME)
                if content != self._content:
                    return False
            self._generation = generation
            return True

    def _release(self) -> None:
        with contextlib.suppress(Failure, UserError):  # Left behind, it does no harm.
            self._folder.delete(NAME, self._generation)

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            try:
                if not self._renew():
                    return
            except (Failure, UserError) as error:
                warn(
                    f"The claim on {self._folder.url} was not renewed: {error}",
                    code="lease_not_renewed",
                )


def _introduction() -> bytes:
    holder = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "since": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
        "machine": _machine(),
        "token": uuid.uuid4().hex,
    }
    return json.dumps(holder).encode()


def _machine() -> str:
    """Equal only where process ids mean the same: a host's name is shared by its containers, and
    by a VM that was created again."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)


def _holder(content: bytes | None) -> dict[str, Any] | None:
    try:
        holder = json.loads(content or b"")
        return {key: holder[key] for key in ("host", "pid", "since", "machine")}
    except (ValueError, KeyError, TypeError):
        return None


def _died_here(content: bytes) -> bool:
    holder = _holder(content)
    if holder and holder["machine"] == _machine():
        try:
            os.kill(holder["pid"], 0)  # Signal 0 only asks whether the process exists.
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def _describe(content: bytes | None) -> str:
    holder = _holder(content)
    return (
        "process {pid} on {host} (since {since})".format(**holder) if holder else "another process"
    )


def _in_use(folder: str, content: bytes | None) -> UserError:
    return UserError(
        f"{folder} is in use by {_describe(content)}. Wait for that to end or stop it, "
        "or choose another folder.",
        code="folder_in_use",
    )
