"""Files, local or in a bucket. Local ones go through the standard library, so they need no
TensorFlow. The others go through `tf.io.gfile`, as checkpoints and records do."""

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
    """TensorFlow would refuse such a path only later, once work has been done."""
    if re.search("[\udc80-\udcff]", path):  # Python's stand-ins for bytes that it cannot decode.
        raise not_utf8(what, path)
    return path


def exists(path: str) -> bool:
    return (gfile().exists if is_remote(path) else os.path.exists)(check_utf8(path))


def is_folder(path: str) -> bool:
    if not path.startswith("gs://"):
        return (gfile().isdir if is_remote(path) else os.path.isdir)(check_utf8(path))
    # `isdir` answers no to a refusal or an outage too, and a run would then look new.
    return exists(path) and gfile().stat(path).is_directory


def stat(path: str) -> tuple[int, int]:
    """A file's size, and the time of its last change in nanoseconds."""
    if not is_remote(path):
        return (local := os.stat(path)).st_size, local.st_mtime_ns
    return (remote := gfile().stat(path)).length, remote.mtime_nsec


def size(path: str) -> int:
    return stat(path)[0]


def names_in(folder: str) -> list[str]:
    """Sorted names of a folder's entries; none if it is missing. Unlike a glob, this takes
    brackets in the folder's name literally."""
    if not is_folder(folder):
        return []
    names = (gfile() if is_remote(folder) else os).listdir(folder)
    return sorted(check_utf8(name.rstrip("/")) for name in names)


def open_file(path: str, mode: str = "rb") -> IO[bytes]:
    return (gfile().GFile if is_remote(path) else open)(path, mode)


def read_bytes(path: str) -> bytes:
    with open_file(path) as file:
        return file.read()


def read_json(path: str) -> Any:
    return json.loads(read_bytes(path))


@contextlib.contextmanager
def atomic(path: str) -> Iterator[str]:
    """Yields a path to write to. Its content becomes `path` whole, or not at all."""
    folder, name = posixpath.split(check_utf8(path))
    # A bucket needs no folders. It does need the rename: TensorFlow uploads what a failed writer
    # had written so far.
    if not path.startswith("gs://") and not exists(folder or "."):
        with contextlib.suppress(FileExistsError):  # Another writer was quicker.
            (gfile() if is_remote(path) else os).makedirs(folder)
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
    # With the content at hand, an upload is atomic by itself.
    staged = contextlib.nullcontext(path) if path.startswith("gs://") else atomic(path)
    with staged as target, open_file(target, "wb") as file:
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
    """Removes a file or a folder, if it is there."""
    if is_folder(path) and not os.path.islink(path):
        (gfile() if is_remote(path) else shutil).rmtree(path)
    elif exists(path):
        (gfile() if is_remote(path) else os).remove(path)


def remove_partial_files(folder: str) -> None:
    """Clears away what a killed writer left. Only the folder's one writer may call this."""
    for name in names_in(folder):
        if name.startswith(PARTIAL):
            remove(join(folder, name))


def cache_folder(*names: str) -> str:
    """A local folder for results that can be computed again. It may not exist yet."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "tputrain", *names)
