"""Decodes the user's text files and names, which may be in any encoding."""

from __future__ import annotations

import codecs

from hparams.errors import UserError
from tpu_utils import storage


def read_text(path: str, encoding: str | None = None) -> str:
    """Reads a local or remote text file."""
    full_path = storage.absolute(path)
    if not storage.exists(full_path) or storage.is_folder(full_path):
        raise UserError(f"There is no file {path}. Check the path.", code="no_such_file")
    return decode_text(storage.read_bytes(full_path), encoding)


def decode_text(content: bytes, encoding: str | None = None) -> str:
    """Decodes Unicode, or else `encoding`, and makes every line end in `\\n`."""
    if not content:
        return ""
    from bs4.dammit import UnicodeDammit  # It takes 0.1 s to import, and few commands need it.

    encodings = ["utf-8", codec(encoding or "windows-1252")]
    text = UnicodeDammit(content, user_encodings=encodings).unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def codec(encoding: str) -> str:
    """Checks the value of --encoding, and returns Python's standard name for it."""
    try:
        "a".encode(encoding)  # Unlike `codecs.lookup`, this rejects non-text codecs such as base64.
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding={encoding} is not known. Give one of Python's names, such as utf-8, "
            "shift_jis, gbk or windows-1251.",
            code="unknown_encoding",
        ) from None
    return codecs.lookup(encoding).name
