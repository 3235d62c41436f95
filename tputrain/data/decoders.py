"""The image formats whose decoders an installation may lack."""

from __future__ import annotations

import contextlib
import re
from typing import NamedTuple

from PIL import features

HEADER_BYTES = 64
# Pillow's wheels have all its decoders. One that was built from source has those that it found.
_INSTALL_PILLOW = "pip install --force-reinstall --only-binary=:all: 'Pillow>=11.3'"


class Decoder(NamedTuple):
    format: str
    header: bytes  # A regular expression for a file's first bytes.
    extensions: tuple[str, ...]
    install: str  # The command that adds it.
    feature: str  # Its name in `PIL.features`, or the module of the extra `heic`.

    @property
    def advice(self) -> str:
        return f"{self.format} needs a decoder: {self.install}"


# AVIF comes before HEIC, since files of both may have the brand mif1.
OPTIONAL = (
    Decoder("AVIF", rb"....ftyp(....)*?avi[fs]", (".avif",), _INSTALL_PILLOW, "avif"),
    Decoder(
        "HEIC",
        rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
        (".heic", ".heif", ".hif"),
        "pip install pillow-heif",
        "pillow_heif",
    ),
    Decoder("WebP", rb"RIFF....WEBP", (".webp",), _INSTALL_PILLOW, "webp"),
    Decoder(
        "JPEG 2000", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", (".jp2",), _INSTALL_PILLOW, "jpg_2000"
    ),
    Decoder("TIFF", rb"II[*+]\0|MM\0[*+]", (".tif", ".tiff"), _INSTALL_PILLOW, "libtiff"),
)


def _installed() -> set[str]:
    """Also registers the extra's decoder with Pillow."""
    in_pillow = {*features.modules, *features.codecs}  # An older Pillow does not know AVIF.
    found = {x.feature for x in OPTIONAL if x.feature in in_pillow and features.check(x.feature)}
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
        found.add("pillow_heif")
    return found


_INSTALLED = _installed()
MISSING = tuple(decoder for decoder in OPTIONAL if decoder.feature not in _INSTALLED)


def missing_for(content: bytes) -> Decoder | None:
    """The decoder of the file that starts with these bytes, if it is not installed."""
    header = content[:HEADER_BYTES]
    for decoder in OPTIONAL:
        if re.match(decoder.header, header, re.DOTALL):
            return decoder if decoder in MISSING else None
    return None


def may_be_missing_for(name: str) -> bool:
    """A guess from a file's name, where opening every file would be slow."""
    return any(name.lower().endswith(decoder.extensions) for decoder in MISSING)
