"""Locks a folder, so that only one process writes to it at a time.

A local folder uses a file lock. A folder in Cloud Storage uses a lease that its holder keeps
renewing. In both cases, a process that died does not block the next one.
"""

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
    """A held lock on a folder. A local lock cannot be lost, so only a lease overrides `check`."""

    def check(self) -> None:
        """Raises if another writer has taken the folder over. Call it before publishing a file."""


@contextlib.contextmanager
def claimed(folder: str) -> Iterator[Claim]:
    """Creates the folder and locks it, or raises a UserError that names the lock's holder."""
    if folder.startswith("gs://"):
        with _Lease(folder).held() as lease:
            yield lease
    elif storage.is_remote(folder):
        yield Claim()
    else:
        with _created_folder(Path(folder)), locked(Path(folder, NAME), wait=False):
            yield Claim()


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Holds a local lock file, which names its holder and exists only while it is held.

    The operating system releases the lock when the process ends, even if it is killed.
    """
    descriptors: list[int] = []  # The open lock file. It stays empty if there are no file locks.
    # The library's soft lock is a plain file, which would outlive a killed holder.
    lock = filelock.FileLock(
        path, blocking=wait, fallback_to_soft=False, on_acquired=descriptors.append
    )
    try:
        lock.acquire()
    except filelock.Timeout:
        holder = None
        with contextlib.suppress(OSError):  # The holder may have just released it.
            holder = path.read_bytes()
        raise _in_use(str(path.parent), holder) from None
    except OSError as error:
        if error.filename:  # From opening the file, not from locking it.
            raise
        warn(
            f"{path.parent} does not support file locks ({error}). Make sure that only one "
            "command writes to it at a time.",
            code="no_file_locks",
        )
    try:
        for descriptor in descriptors:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, _holder_record())
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()


@contextlib.contextmanager
def reserved(url: str) -> Iterator[bool]:
    """Tries to reserve a new remote folder. Yields whether it was empty and is now reserved.

    Unlike a claim, a reservation never expires. Of two writers only one gets the folder, however
    long either one stalls.
    """
    if not url.startswith("gs://"):
        yield _is_empty(url)
        return
    with _Lease(url).if_vacant() as is_ours:
        yield is_ours and _is_empty(url)


def _is_empty(folder: str) -> bool:
    return all(name == NAME for name in storage.names_in(folder))


@contextlib.contextmanager
def _created_folder(folder: Path) -> Iterator[None]:
    """Creates a folder. After a UserError, removes the folders that it created, if empty."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise UserError(
            f"{folder} is not a folder, and cannot be created as one. Choose another path.",
            code="not_a_folder",
        ) from None
    try:
        yield
    except UserError:
        with contextlib.suppress(OSError):
            for path in created:
                path.rmdir()
        raise


class _Lease(Claim):
    """A lock in Cloud Storage: an object that its holder rewrites every few seconds.

    Each write succeeds only if the object still has the expected generation, so only one of several
    writers wins. A waiting process measures by its own clock how long the object stays unchanged,
    so the machines' clocks need not agree.
    """

    def __init__(self, url: str) -> None:
        self._folder = buckets.GcsFolder(url)
        self._content = _holder_record()
        self._generation = 0
        self._renewal_lock = threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[_Lease]:
        """Acquires the lease, and renews it in a background thread until the block ends."""
        self._acquire()
        done = threading.Event()
        heartbeat = threading.Thread(target=self._renew_until, args=(done,), daemon=True)
        heartbeat.start()
        try:
            yield self
        finally:
            done.set()
            heartbeat.join()
            self._release()

    @contextlib.contextmanager
    def if_vacant(self) -> Iterator[bool]:
        """Takes the lease only if its object does not exist. Yields whether it did."""
        is_ours = self._renew()
        try:
            yield is_ours
        finally:
            if is_ours:
                self._release()

    def check(self) -> None:
        if not self._renew():
            holder = _describe_holder(self._folder.read(NAME))
            raise Failure(
                f"{self._folder.url} was taken over by {holder} while this process was stalled or "
                "offline. Stopping, so that the two do not overwrite each other's files.",
                code="folder_taken_over",
            )

    def _acquire(self) -> None:
        """Takes the lease if it is free or has expired. Raises if its holder still renews it."""
        content, generation = self._folder.read_version(NAME)
        if content is not None and not _holder_is_dead(content):
            _log.info(
                "%s was locked by %s. Waiting up to %.0f s to see whether it is still running.",
                self._folder.url,
                _describe_holder(content),
                _LEASE_SECONDS,
            )
            deadline = time.monotonic() + _LEASE_SECONDS
            first_generation = generation
            while generation == first_generation and time.monotonic() < deadline:
                time.sleep(_HEARTBEAT_SECONDS / 5)
                content, generation = self._folder.read_version(NAME)
            was_renewed = generation not in (0, first_generation)  # 0 means it was released.
            if was_renewed:
                raise _in_use(self._folder.url, content)
        self._generation = generation
        if not self._renew():
            raise _in_use(self._folder.url, self._folder.read(NAME))

    def _renew(self) -> bool:
        """Rewrites the object. Returns False if another process has written it meanwhile."""
        with self._renewal_lock:
            generation = self._folder.write_version(NAME, self._content, self._generation)
            if generation is None:
                # A retry of our own write, whose reply was lost, also fails the precondition.
                content, generation = self._folder.read_version(NAME)
                if content != self._content:
                    return False
            self._generation = generation
            return True

    def _release(self) -> None:
        with contextlib.suppress(Failure, UserError):  # A lease that stays does no harm.
            self._folder.delete(NAME, self._generation)

    def _renew_until(self, done: threading.Event) -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            try:
                if not self._renew():
                    return
            except (Failure, UserError) as error:
                warn(
                    f"The lock on {self._folder.url} could not be renewed: {error}\nThe command "
                    "continues, and tries again.",
                    code="lease_not_renewed",
                )


def _holder_record() -> bytes:
    """Returns the content of a lock that this process holds."""
    holder = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "since": time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime()),
        "machine": _machine_id(),
        "token": uuid.uuid4().hex,
    }
    return json.dumps(holder).encode()


def _machine_id() -> str:
    """Returns an id that is equal only for processes that share their process ids.

    The host name is not enough: containers share it, and so does a VM that was created again.
    """
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)


def _parse_holder(content: bytes | None) -> dict[str, Any] | None:
    """Returns the fields of a lock's content, or None if it cannot be read."""
    try:
        holder = json.loads(content or b"")
        return {key: holder[key] for key in ("host", "pid", "since", "machine")}
    except (ValueError, KeyError, TypeError):
        return None


def _holder_is_dead(content: bytes) -> bool:
    """Whether the holder ran on this machine and has ended. For other machines we cannot tell."""
    holder = _parse_holder(content)
    if holder and holder["machine"] == _machine_id():
        try:
            os.kill(holder["pid"], 0)  # Signal 0 only asks whether the process exists.
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def _describe_holder(content: bytes | None) -> str:
    holder = _parse_holder(content)
    if holder is None:
        return "another process"
    return f"process {holder['pid']} on {holder['host']} (since {holder['since']})"


def _in_use(folder: str, content: bytes | None) -> UserError:
    return UserError(
        f"{folder} is in use by {_describe_holder(content)}. Wait for it to end, "
        "stop it, or choose another folder.",
        code="folder_in_use",
    )
