"""Converts API arguments into values that can be sent to the child process."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterable
from typing import Any


@dataclasses.dataclass(frozen=True)
class UnreadImage:
    """Stands for an image that could not be read in the caller's process."""

    reason: str


def as_tuple(value: Any) -> tuple:
    """Returns one value or many as a tuple, with path objects converted to strings."""
    items = [value] if _is_one(value) else value
    return tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in items)


def read_images(value: Any) -> tuple:
    """Returns the images as a tuple, with open files and lazy Pillow images read. An unreadable
    image becomes an `UnreadImage`, so that the others still get a prediction.
    """
    # One at a time, since a generator may close each file before it opens the next.
    items = [value] if _is_one(value) else value
    return tuple(_read(item) for item in items)


def _is_one(value: Any) -> bool:
    """Returns whether this is a single item. Text, bytes, files and arrays are, though iterable."""
    if isinstance(value, str | bytes | bytearray | memoryview) or hasattr(value, "read"):
        return True
    return getattr(value, "ndim", 0) in (2, 3) or not isinstance(value, Iterable)


def _read(image: Any) -> Any:
    if isinstance(image, os.PathLike):
        return os.fspath(image)
    if isinstance(image, memoryview) and image.ndim == 1:
        return bytes(image)
    pillow = sys.modules.get("PIL.Image")  # A caller who has such an image has imported it.
    try:
        if pillow and isinstance(image, pillow.Image):
            return image.copy()  # It is decoded, and tied to no file and no plugin.
        if hasattr(image, "read"):
            return _content(image)
    except MemoryError:
        raise
    except Exception as error:  # Decoders and streams raise errors of every kind.
        return UnreadImage(f"it cannot be read ({error!r})")
    return image


def _content(file: Any) -> bytes | UnreadImage:
    """Reads an open file from its start, since a file that was just written is at its end."""
    with contextlib.suppress(AttributeError, OSError):  # A stream cannot seek.
        file.seek(0)
    try:
        return bytes(memoryview(file.read()))
    except (UnicodeDecodeError, TypeError):
        return UnreadImage("its read() gives no bytes; open the file with mode 'rb'")
