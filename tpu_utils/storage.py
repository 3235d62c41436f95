"""Files, local or in a bucket. Everything goes through `tf.io.gfile`, imported on first use."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import uuid
from collections.abc import Iterator
from typing import Any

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


def exists(path: str) -> bool:
    return gfile().exists(path)


def is_folder(path: str) -> bool:
    if not path.startswith("gs://"):
        return gfile().isdir(path)
    # `isdir` answers no to a refusal or an outage too, and a run would then look new.
    return exists(path) and gfile().stat(path).is_directory


def size(path: str) -> int:
    return gfile().stat(path).length


def names_in(folder: str) -> list[str]:
    """Sorted names of a folder's entries; none if it is missing. Unlike a glob, this takes
    brackets in the folder's name literally."""
    if not is_folder(folder):
        return []
    return sorted(name.rstrip("/") for name in gfile().listdir(folder))


def read_bytes(path: str) -> bytes:
    with gfile().GFile(path, "rb") as file:
        return file.read()


def read_json(path: str) -> Any:
    return json.loads(read_bytes(path))


@contextlib.contextmanager
def atomic(path: str) -> Iterator[str]:
    """Yields a path to write to. Its content becomes `path` whole, or not at all."""
    folder, name = posixpath.split(path)
    # A bucket needs no folders. It does need the rename: TensorFlow uploads what a failed writer
    # had written so far.
    if not path.startswith("gs://"):
        gfile().makedirs(folder or ".")
    partial = join(folder, f"{PARTIAL}{uuid.uuid4().hex[:8]}-{name}")
    try:
        yield partial
        gfile().rename(partial, path, overwrite=True)
    finally:
        remove(partial)


def write_bytes(path: str, content: bytes) -> None:
    # With the content at hand, an upload is atomic by itself.
    staged = contextlib.nullcontext(path) if path.startswith("gs://") else atomic(path)
    with staged as target, gfile().GFile(target, "wb") as file:
        file.write(content)


def write_json(path: str, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")


def copy(source: str, target: str) -> None:
    with atomic(target) as partial:
        gfile().copy(source, partial, overwrite=True)


def remove(path: str) -> None:
    """Removes a file or a folder, if it is there."""
    if is_folder(path):
        gfile().rmtree(path)
    elif exists(path):
        gfile().remove(path)


def remove_partial_files(folder: str) -> None:
    """Clears away what a killed writer left. Only the folder's one writer may call this."""
    for name in names_in(folder):
        if name.startswith(PARTIAL):
            remove(join(folder, name))


def cache_folder(*names: str) -> str:
    """A local folder for results that can be computed again. It may not exist yet."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "tputrain", *names)
