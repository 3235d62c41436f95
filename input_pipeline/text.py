"""From a user's bytes to text."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable

from hparams.errors import UserError, warn
from tpu_utils import storage

_ADVICE = "Name its encoding with --encoding, such as shift_jis or windows-1251"


def read_text(path: str, encoding: str | None = None) -> str:
    full = storage.absolute(path)
    if not storage.exists(full) or storage.is_folder(full):
        raise UserError(f"There is no file {path}. Check the path.", code="no_such_file")
    return decode_text(storage.read_bytes(full), path, encoding)


def decode_text(content: bytes, path: str, encoding: str | None = None) -> str:
    """A text file as editors and spreadsheets save them, with every line ending in `\\n`."""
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
    """Names that come from one place have one encoding, so they are decoded together."""
    distinct = sorted(set(names))
    ended = b"".join(name + b"\0" for name in distinct)
    texts = _decode(ended, origin, encoding, usual).split("\0")[:-1]
    if len(texts) != len(distinct):
        raise UserError(
            f"The names in {origin} are not plain text. Store them as UTF-8.", code="not_plain_text"
        )
    return dict(zip(distinct, texts, strict=True))


def codec(encoding: str) -> str:
    try:
        "a".encode(encoding)  # Unlike `lookup`, it refuses such codecs as base64.
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding={encoding} is not known. Give one of Python's names, such as utf-8, "
            "shift_jis, gbk or windows-1251.",
            code="unknown_encoding",
        ) from None
    return codecs.lookup(encoding).name


def _decode(content: bytes, origin: str, encoding: str | None, usual: str = "windows-1252") -> str:
    if not content:
        return ""
    from bs4.dammit import UnicodeDammit  # A tenth of a second, which most commands are spared.

    # UTF-8 goes first, since a codec of one byte to a letter would garble it without complaint.
    # But plain ASCII may be a codec that is built of it, such as ISO-2022-JP.
    stated = codec(encoding) if encoding else usual
    expected = [stated, "utf-8"] if encoding and content.isascii() else ["utf-8", stated]
    found = UnicodeDammit(content, user_encodings=expected)
    text, used = found.unicode_markup or "", found.original_encoding
    # Past these, the library guesses, and then replaces what it cannot read.
    is_guess = used not in (*expected, found.detector.sniffed_encoding)
    if is_guess or (text and found.contains_replacement_characters):
        raise UserError(
            f"{origin} is not {' or '.join(expected)} text. {_ADVICE}.", code="wrong_encoding"
        )
    if not encoding and used == usual:
        names = dict.fromkeys(
            x.strip() for x in re.split('[\0\r\n\t,;|"]', text) if not x.isascii()
        )
        examples = ", ".join(repr(name[:40]) for name in list(names)[:3])
        warn(
            f"{origin} is not Unicode. Read as {usual}, it has {examples}. Is that garbled? "
            f"{_ADVICE}.",
            code="assumed_encoding",
        )
    return text
