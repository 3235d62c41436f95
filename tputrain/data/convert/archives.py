"""Unpacks tar and zip files into the scratch file."""

from __future__ import annotations

import lzma
import posixpath
import tarfile
import zipfile
import zlib
from typing import IO

from hparams.errors import UserError
from input_pipeline.text import decode_text
from tputrain.data.convert.stores import Stores
from tputrain.data.convert.table import Skipped
from tputrain.data.files import File, is_junk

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


def unpack(archive: File, encoding: str | None, stores: Stores) -> tuple[list[File], list[Skipped]]:
    """Returns the members in name order, and those that cannot be used."""
    members = _Members(archive, stores)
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
            f"{archive.name} is damaged, incomplete, encrypted, or not a tar or zip file "
            f"({str(error).splitlines()[0].rstrip(':')}). Download it again, or unpack it and give "
            "the folder as --input.",
            code="damaged_input",
        ) from None
    return members.finish()


class _Members:
    def __init__(self, archive: File, stores: Stores) -> None:
        self.archive = archive
        self._stores = stores
        self._files: dict[str, File] = {}  # Of members with one name, the last counts.
        self._links: dict[str, str] = {}

    def add(self, name: str, content: IO[bytes]) -> None:
        name = _normal(name)
        self._files[name] = self._stores.copy(name, content, self.archive.modified)

    def link(self, name: str, target: str) -> None:
        self._links[_normal(name)] = posixpath.normpath(target)

    def finish(self) -> tuple[list[File], list[Skipped]]:
        skipped = []
        for name, target in self._links.items():
            if target in self._files:
                self._files[name] = self._files[target]._replace(name=name)
            elif not is_junk(name):
                skipped.append(Skipped(name, "a link that leads to no file in the archive"))
        for name in self._files:
            if name.startswith("../"):
                skipped.append(Skipped(name, "its path leads out of the archive"))
        return [self._files[name] for name in sorted(self._files) if not is_junk(name)], skipped


def _normal(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")


def _read_zip(stream: IO[bytes], members: _Members, encoding: str | None) -> None:
    with zipfile.ZipFile(stream) as archive:
        check_expansion(members.archive, sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.infolist():
            name = entry.filename
            # zipfile replaces the original name if the entry has a Unicode name in an extra field.
            has_unicode_name = entry.flag_bits & _UTF8_NAMES or name != entry.orig_filename
            if not has_unicode_name:
                # zipfile assumed CP437, but macOS writes UTF-8, and Windows its own code page.
                name = decode_text(name.encode("cp437"), encoding or "cp437")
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
