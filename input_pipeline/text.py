"""Decodes the user's text files and names, which may be in any encoding."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable

from hparams.errors import UserError, warn
from tpu_utils import storage

_ADVICE = "Name its encoding with --encoding, such as shift_jis or windows-1251"


def read_text(path: str, encoding: str | None = None) -> str:
    """Reads a local or remote text file. See `decode_text`."""
    full_path = storage.absolute(path)
    if not storage.exists(full_path) or storage.is_folder(full_path):
        raise UserError(f"There is no file {path}. Check the path.", code="no_such_file")
    return decode_text(storage.read_bytes(full_path), path, encoding)


def decode_text(content: bytes, path: str, encoding: str | None = None) -> str:
    """Decodes a file that an editor or a spreadsheet saved, and makes every line end in `\\n`."""
    text = _decode(content, path, encoding)
    if "\0" in text:
        raise UserError(
            f"{path} is not plain text. {_ADVICE}, or save it as UTF-8 text or CSV.",
            code="not_plain_text",
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_names(
    names: Iterable[bytes], origin: str, encoding: str | None, usual: str = "windows-1252"
) -> dict[bytes, str]:
    """Maps each name to its text. They are decoded together, since they share one encoding.

    `origin` says where they come from, for messages. `usual` is the encoding to assume if they
    are not Unicode and the user gave no `encoding`.
    """
    distinct_names = sorted(set(names))
    joined = b"".join(name + b"\0" for name in distinct_names)
    texts = _decode(joined, origin, encoding, usual).split("\0")[:-1]
    if len(texts) != len(distinct_names):
        raise UserError(
            f"The names in {origin} are not plain text. Store them as UTF-8.", code="not_plain_text"
        )
    return dict(zip(distinct_names, texts, strict=True))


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


def _decode(
    content: bytes, origin: str, encoding: str | None, default_encoding: str = "windows-1252"
) -> str:
    """Decodes as Unicode if possible, else as `encoding`, else as the default with a warning."""
    if not content:
        return ""
    from bs4.dammit import UnicodeDammit  # It takes 0.1 s to import, and few commands need it.

    fallback = codec(encoding) if encoding else default_encoding
    # UTF-8 goes first, since a single-byte encoding would garble it without any error.
    candidates = ["utf-8", fallback]
    if encoding and content.isascii():
        # Some encodings, such as ISO-2022-JP, use only ASCII bytes, and would pass as UTF-8.
        candidates = [fallback, "utf-8"]
    decoded = UnicodeDammit(content, user_encodings=candidates)
    text = decoded.unicode_markup or ""

    # If no candidate and no byte order mark fits, the library guesses an encoding, and replaces
    # the characters that it cannot read.
    was_guessed = decoded.original_encoding not in [*candidates, decoded.detector.sniffed_encoding]
    if was_guessed or (text and decoded.contains_replacement_characters):
        raise UserError(
            f"{origin} is not {' or '.join(candidates)} text. {_ADVICE}.", code="wrong_encoding"
        )
    if not encoding and decoded.original_encoding == default_encoding:
        warn(
            f"{origin} is not Unicode, so it was read as {default_encoding}, which gives "
            f"{_non_ascii_examples(text)}. Is that garbled? {_ADVICE}.",
            code="assumed_encoding",
        )
    return text


def _non_ascii_examples(text: str) -> str:
    """Quotes up to three cells or lines that would look wrong in the wrong encoding."""
    cells = re.split('[\0\r\n\t,;|"]', text)
    distinct_cells = list(dict.fromkeys(cell.strip() for cell in cells if not cell.isascii()))
    return ", ".join(repr(cell[:40]) for cell in distinct_cells[:3])
