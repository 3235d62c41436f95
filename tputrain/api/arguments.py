"""Converts API arguments into values that can be sent to the child process."""

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from tputrain.api.errors import UserError

# What the parser of KEY=VALUE pairs takes for the next pair, or strips from a value's ends.
_CHANGES_AS_TEXT = re.compile(r""",[\s,]*[\w.-]+\s*=|^[\s'"]|[\s,]$""")
# What it takes for a list's separator, or for its brackets.
_CHANGES_IN_LIST = re.compile(r"\||^[\[(]")


@dataclasses.dataclass(frozen=True)
class UnreadImage:
    """Stands for an image that could not be read in the caller's process."""

    reason: str


def as_tuple(value: Any) -> tuple:
    """Returns one value or many as a tuple, with path objects converted to strings."""
    items = [value] if _is_one(value) else value
    return tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in items)


def dictionaries_as_pairs(overrides: Any) -> tuple:
    """Returns the values of `hparam_str`, with each dictionary written as on the command line.

    Jobs and the commands that error messages offer can then treat it like any other value.
    """
    items = [overrides] if isinstance(overrides, Mapping) else as_tuple(overrides)
    texts = [",".join(_pairs(item)) if isinstance(item, Mapping) else item for item in items]
    return tuple(text for text in texts if text != "")


def _pairs(values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Returns KEY=VALUE for each value. A nested dictionary is a section of the config."""
    pairs = []
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            pairs += _pairs(value, f"{key}.")
        else:
            pairs.append(f"{key}={_override_text(key, value)}")
    return pairs


def _override_text(key: str, value: Any) -> str:
    is_list = isinstance(value, list | tuple)
    items = [str(item) for item in value] if is_list else [str(value)]
    for item in items:
        if _CHANGES_AS_TEXT.search(item) or (is_list and _CHANGES_IN_LIST.search(item)):
            raise UserError(
                f"{item!r} in {key} would be misread as part of a list of overrides. Write this "
                "key in a .yaml file, and give that file's path in hparam_str.",
                "bad_override",
            )
    return "|".join(items)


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
