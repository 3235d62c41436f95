"""Parses JSON and JSON Lines, within limits."""

from __future__ import annotations

import json
import re
from typing import Any

from hparams.errors import UserError

MAX_BYTES = 2**30
MAX_DEPTH = 32
_SHAPES = ("segmentation", "keypoints")  # They are no labels, and most of a COCO file's memory.
_VALUE = re.compile(r"[^ \t\r\n]")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def check_size(num_bytes: int, path: str) -> None:
    if num_bytes > MAX_BYTES:
        raise UserError(
            f"{path} has {num_bytes:,} bytes, over the limit of {MAX_BYTES:,} for JSON and XML. "
            "Divide it into several files, or write the labels as CSV.",
            code="json_too_large",
        )


def values(text: str, path: str) -> list[Any]:
    """The one value of a JSON text, or that of each line. Python's NaN is taken for null."""
    check_size(len(text), path)
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant)
    found = []
    try:
        start = _VALUE.search(text)
        while start:
            value, end = decoder.raw_decode(text, start.start())
            found.append(value)
            start = _VALUE.search(text, end)
        _check_depth(found)
        if _SURROGATE.search(text):  # Half of a pair could not be stored.
            json.dumps(found, ensure_ascii=False).encode()
    except RecursionError:
        raise UserError(
            f"{path} is nested over {MAX_DEPTH} levels deep, which is the limit. Keep only the "
            "files and their labels.",
            code="nested_too_deep",
        ) from None
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not JSON ({error.msg}). "
            "Correct it, or export it again.",
            code="bad_json",
        ) from None
    except ValueError as error:
        raise UserError(f"{path} cannot be read: {error}. Correct it.", code="bad_json") from None
    return found


def _constant(word: str) -> float | None:
    return None if word == "NaN" else float(word)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    kept = dict(pairs)
    if len(kept) < len(pairs):
        for key, value in pairs:
            if value != kept[key]:
                raise ValueError(f"the key {key!r} is twice in one object, with different values")
    if "image_id" in kept:
        kept.update((key, None) for key in _SHAPES if key in kept)
    return kept


def _check_depth(level: list[Any]) -> None:
    for _ in range(MAX_DEPTH):
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
            if isinstance(child, dict | list)
        ]
    if level:
        raise RecursionError
