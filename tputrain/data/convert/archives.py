"""Tar and zip files.

The members' bytes go, end to end, into one nameless scratch file. So they can be read in any
order, no member's name ever reaches the file system, and a killed run leaves nothing behind.
"""

from __future__ import annotations

import array
import contextlib
import functools
import io
import itertools
import lzma
import os
import posixpath
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from hparams.errors import UserError
from input_pipeline.text import decode_names
from tputrain.data.convert.listing import Skipped
from tputrain.data.files import File, Files, is_junk

MAX_EXPANSION = 200  # Times the file's size. Images seldom reach 10.
ALWAYS_ALLOWED_BYTES = 2**30
# What the standard library raises for compressed data that is cut, damaged or encrypted.
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)
_UTF8_NAMES = 0x800


def check_expansion(archive: File, expanded_bytes: int) -> None:
    if expanded_bytes > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * archive.size):
        raise UserError(
            f"{archive.name} expands to over {MAX_EXPANSION} times its size, which is the limit. "
            "If you trust it, store its content uncompressed and convert that.",
            code="archive_too_large",
        )


@contextlib.contextmanager
def unpacked(archive: File, encoding: str | None) -> Iterator[tuple[Files, list[Skipped]]]:
    with tempfile.TemporaryFile() as scratch:
        members = _Members(archive, scratch)
        try:
            with archive.open() as stream:
                is_zip = stream.read(2) == b"PK"
                stream.seek(0)
                if is_zip:
                    _read_zip(stream, members, encoding)
                else:
                    _read_tar(stream, members)
        except (*DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # The disk's fault, not the archive's.
                raise
            raise UserError(
                f"{archive.name} is not a whole, unencrypted tar or zip file "
                f"({str(error).splitlines()[0].rstrip(':')}). Fetch it again, or give a folder as "
                "--input.",
                code="damaged_input",
            ) from None
        scratch.flush()
        yield members.finish()


class _Members:
    def __init__(self, archive: File, scratch: IO[bytes]) -> None:
        self.archive, self._scratch = archive, scratch
        self._opener = functools.partial(_slice, scratch)
        self._names: list[str] = []
        self._spans = array.array("q")  # Each name's offset and size.
        self._links: dict[str, str] = {}

    def add(self, name: str, content: IO[bytes]) -> None:
        offset = self._scratch.tell()
        shutil.copyfileobj(content, self._scratch)
        self._names.append(_normal(name))
        self._spans.extend((offset, self._scratch.tell() - offset))

    def link(self, name: str, target: str) -> None:
        self._links[_normal(name)] = posixpath.normpath(target)

    def finish(self) -> tuple[Files, list[Skipped]]:
        """Of members with one name, the last counts."""
        names, spans, skipped = self._names, self._spans, []
        linked = set(self._links.values())
        places = {name: at for at, name in enumerate(names) if name in linked}
        for name, target in self._links.items():
            if (at := places.get(target)) is not None:
                places[name] = len(names)
                names.append(name)
                spans.extend(spans[2 * at : 2 * at + 2])
            elif not is_junk(name):
                skipped.append(Skipped(name, "a link that leads to no file in the archive"))
        outside = dict.fromkeys(name for name in names if name.startswith("../"))
        skipped += [Skipped(name, "its path leads out of the archive") for name in outside]
        found, order = Files(), np.argsort(np.array(names, object), kind="stable")
        for name, (*_, at) in itertools.groupby(order.data, names.__getitem__):
            if not is_junk(name):
                offset, size = spans[2 * at : 2 * at + 2]
                found.append(File(name, size, self.archive.modified, self._opener, (offset, size)))
        names.clear()
        return found, skipped


def _normal(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")


def _slice(scratch: IO[bytes], offset: int, size: int) -> IO[bytes]:
    return io.BytesIO(os.pread(scratch.fileno(), size, offset))


def _read_zip(stream: IO[bytes], members: _Members, encoding: str | None) -> None:
    with zipfile.ZipFile(stream) as archive:
        check_expansion(members.archive, sum(entry.file_size for entry in archive.infolist()))
        # macOS writes UTF-8 without saying so, and Windows its own code page.
        unmarked = {
            entry: entry.filename.encode("cp437")
            for entry in archive.infolist()
            if not entry.flag_bits & _UTF8_NAMES and entry.filename == entry.orig_filename
        }
        names = decode_names(unmarked.values(), members.archive.name, encoding, usual="cp437")
        for entry in archive.infolist():
            name = names[unmarked[entry]] if entry in unmarked else entry.filename
            if not name.endswith(("/", "\\")):
                with archive.open(entry) as content:
                    members.add(name, content)


def _read_tar(stream: IO[bytes], members: _Members) -> None:
    with tarfile.open(fileobj=stream) as archive:
        expanded = 0
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
            expanded += tarfile.BLOCKSIZE + entry.size
            check_expansion(members.archive, expanded)
            if entry.issym() or entry.islnk():
                folder = posixpath.dirname(entry.name) if entry.issym() else ""
                members.link(entry.name, posixpath.join(folder, entry.linkname))
            elif entry.isfile() and (content := archive.extractfile(entry)):
                members.add(entry.name, content)
        # tarfile takes a cut or a damaged header for the end. A true end is followed by zeros.
        if set(archive.fileobj.read(1 << 20)) != {0}:
            raise EOFError("it ends too early")
