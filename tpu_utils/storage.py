"""File operations that work on local paths and on URLs such as gs://.

Local paths use the standard library, so they need no TensorFlow. URLs use `tf.io.gfile`, as
checkpoints and TFRecords do.
"""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator
from typing import IO, Any

from hparams.errors import not_utf8

PARTIAL = ".partial-"  # Prefix of files that are still being written.


def gfile() -> Any:
    """Returns `tf.io.gfile`. TensorFlow is slow to import, so that waits until it is needed."""
    import tensorflow as tf

    return tf.io.gfile


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: str | os.PathLike) -> str:
    path = os.fspath(path)
    return path.rstrip("/") if is_remote(path) else os.path.abspath(os.path.expanduser(path))


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names)


def check_utf8(path: str, what: str = "The name ") -> str:
    """Returns the path, or refuses it if it is not UTF-8. `what` begins the error message.

    TensorFlow would refuse such a path too, but only after work has been done.
    """
    if re.search("[\udc80-\udcff]", path):  # Python's surrogate escapes for undecodable bytes.
        raise not_utf8(what, path)
    return path


def exists(path: str) -> bool:
    check_utf8(path)
    if is_remote(path):
        return gfile().exists(path)
    return os.path.exists(path)


def is_folder(path: str) -> bool:
    check_utf8(path)
    if path.startswith("gs://"):
        # `isdir` also returns False for a refusal or an outage, and a run would then look new.
        return exists(path) and gfile().stat(path).is_directory
    if is_remote(path):
        return gfile().isdir(path)
    return os.path.isdir(path)


def stat(path: str) -> tuple[int, int]:
    """Returns a file's size in bytes and its modification time in nanoseconds."""
    if is_remote(path):
        remote = gfile().stat(path)
        return remote.length, remote.mtime_nsec
    local = os.stat(path)
    return local.st_size, local.st_mtime_ns


def size(path: str) -> int:
    return stat(path)[0]


def names_in(folder: str) -> list[str]:
    """Returns the sorted names in a folder, or an empty list if it does not exist.

    Unlike a glob, this treats brackets in the folder's name as ordinary characters.
    """
    if not is_folder(folder):
        return []
    names = gfile().listdir(folder) if is_remote(folder) else os.listdir(folder)
    return sorted(check_utf8(name.rstrip("/")) for name in names)


def open_file(path: str, mode: str = "rb") -> IO[bytes]:
    if is_remote(path):
        return gfile().GFile(path, mode)
    return open(path, mode)


def read_bytes(path: str) -> bytes:
    with open_file(path) as file:
        return file.read()


def read_json(path: str) -> Any:
    return json.loads(read_bytes(path))


@contextlib.contextmanager
def atomic(path: str) -> Iterator[str]:
    """Yields a temporary path to write to, which is renamed to `path` if the block succeeds."""
    folder, name = posixpath.split(check_utf8(path))
    # A bucket needs no folders. It does need the rename: TensorFlow uploads what a failed writer
    # had written so far.
    if not path.startswith("gs://") and not exists(folder or "."):
        with contextlib.suppress(FileExistsError):  # Another writer was quicker.
            if is_remote(path):
                gfile().makedirs(folder)
            else:
                os.makedirs(folder)
    partial = join(folder, f"{PARTIAL}{uuid.uuid4().hex[:8]}-{name}")
    try:
        yield partial
        if is_remote(path):
            gfile().rename(partial, path, overwrite=True)
        else:
            os.replace(partial, path)
    finally:
        remove(partial)


def write_bytes(path: str, content: bytes) -> None:
    """Writes a file atomically."""
    if path.startswith("gs://"):  # A single upload is already atomic.
        with open_file(path, "wb") as file:
            file.write(content)
    else:
        with atomic(path) as partial, open_file(partial, "wb") as file:
            file.write(content)


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n"


def write_json(path: str, value: Any) -> None:
    write_bytes(path, json_bytes(value))


def copy(source: str, target: str) -> None:
    with atomic(target) as partial:
        if is_remote(source) or is_remote(target):
            gfile().copy(source, partial, overwrite=True)
        else:
            shutil.copyfile(source, partial)


def remove(path: str) -> None:
    """Removes a file or a folder, if it exists. For a symbolic link, removes only the link."""
    if is_folder(path) and not os.path.islink(path):
        if is_remote(path):
            gfile().rmtree(path)
        else:
            shutil.rmtree(path)
    elif exists(path):
        if is_remote(path):
            gfile().remove(path)
        else:
            os.remove(path)


def remove_partial_files(folder: str) -> None:
    """Removes a killed process's partial files. No other process may be writing to the folder."""
    for name in names_in(folder):
        if name.startswith(PARTIAL):
            remove(join(folder, name))


def cache_folder(*names: str) -> str:
    """Returns a local folder for results that can be computed again. It may not exist yet."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "tputrain", *names)
