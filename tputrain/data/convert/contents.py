"""The files of all the inputs, as if they lay in one folder."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import itertools
import logging
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hparams import urls
from hparams.errors import UserError, printable, warn
from input_pipeline.split_names import split_named
from tpu_utils import storage
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data import files, images
from tputrain.data.convert import archives, downloads, formats
from tputrain.data.convert.file_index import FileIndex
from tputrain.data.convert.listing import Skipped
from tputrain.data.convert.source import Source
from tputrain.data.convert.split_cells import split_in
from tputrain.data.files import File, Files

_log = logging.getLogger(__name__)
_IMAGE, _OTHER = 1, 2


class Input(NamedTuple):
    path: str
    files: Sequence[File]
    is_folder: bool = True
    split: str | None = None
    top: str = ""
    skipped: Sequence[Skipped] = ()


class Contents:
    def __init__(self, inputs: list[Input]) -> None:
        self.inputs = inputs
        self.path = ", ".join(one.path for one in inputs)
        self._sniffed = [bytearray(len(one.files)) for one in inputs]

    def sources(self, request: Convert) -> list[Source]:
        """One for each input, without what --exclude leaves out."""
        kept = [np.ones(len(one.files), bool) for one in self.inputs]
        for pattern in as_list(request.exclude):
            matches, before = _matcher(pattern), sum(map(np.count_nonzero, kept))
            for one, is_kept in zip(self.inputs, kept, strict=True):
                is_kept &= np.fromiter((not matches(file.name) for file in one.files), bool)
            if count := before - sum(map(np.count_nonzero, kept)):
                _log.info(
                    "Leaving out %s file(s) for --exclude=%s.", f"{count:,}", printable(pattern)
                )
            else:
                warn(
                    f"--exclude={printable(pattern)} leaves nothing out.",
                    code="exclude_matches_nothing",
                )
        return [
            Source(
                one.path,
                one.files if is_kept.all() else Files(itertools.compress(one.files, is_kept)),
                request,
                FileIndex(_images(one.files, is_kept, sniffed)),
                (),
                one.split,
                one.top,
            )
            for one, is_kept, sniffed in zip(self.inputs, kept, self._sniffed, strict=True)
        ]

    @functools.cached_property
    def texts(self) -> Files:
        """The files that may hold labels, by their names."""
        every = (file for one in self.inputs for file in one.files)
        return Files(file for file in every if file.name.lower().endswith(formats.LABEL_SUFFIXES))

    def file(self, path: str) -> File:
        """The file that a flag names. If there is none, the path may be one inside the input."""
        full = storage.absolute(path)
        if storage.exists(full) and not storage.is_folder(full):
            for one in (one for one in self.inputs if one.is_folder):
                name = full.removeprefix(storage.absolute(one.path).rstrip("/") + "/")
                if name != full:
                    return files.at(full, one.top + name)
            return files.at(full)
        name = posixpath.normpath(path)
        for file in itertools.chain(self.texts, *(one.files for one in self.inputs)):
            if file.name == name:
                return file
        raise UserError(f"There is no file {path}. Check the path.", code="no_such_file")

    def path_of(self, file: File) -> str:
        """What a flag would call one of the inputs' files."""
        one = next(one for one in self.inputs if file.name.startswith(one.top))
        if not one.is_folder:
            return file.name
        return posixpath.join(one.path, file.name[len(one.top) :]).removeprefix("./")


def opened(request: Convert, stack: contextlib.ExitStack) -> Contents:
    """The files can be read until `stack` is closed."""
    given = [with_split(value) for value in dict.fromkeys(as_list(request.input))]
    paths = _fetched([path for _, path in given], as_list(request.checksum), stack)
    # Records are named after these. The cache's folder may change with an address's signature.
    stable_paths = [
        f"input{number}/{posixpath.basename(local)}" if urls.has_secret(path) else local
        for number, ((_, path), local) in enumerate(zip(given, paths, strict=True), 1)
    ]
    tops = _tops(stable_paths) if len(paths) > 1 else [""]
    # Only beside others does a name such as test.zip make a split of a whole input.
    named = [
        split or (split_in(top) if top else None)
        for (split, _), top in zip(given, tops, strict=True)
    ]
    inputs = []
    for (stated, path), local, top, split in zip(given, paths, tops, named, strict=True):
        one = _opened(local, request.encoding, stack)._replace(path=urls.redact(path))
        if top and not local.lower().endswith(formats.SINGLE_FILES):
            found = Files(file._replace(name=top + file.name) for file in one.files)
            skipped = [Skipped(top + name, reason) for name, reason in one.skipped]
            one = one._replace(files=found, skipped=skipped, top=top)
        inputs.append(one._replace(split=stated or (split if len(set(named)) > 1 else None)))
    return Contents(inputs)


def with_split(value: str) -> tuple[str | None, str]:
    """`validation=list.txt` states the split of a file whose name does not."""
    match = re.fullmatch(r"([a-z]+)=(.+)", value, re.DOTALL)
    if not (match and split_named(match[1])):
        return None, value
    if storage.is_remote(value) or not storage.exists(storage.absolute(value)):
        return split_named(match[1]), match[2]
    return None, value


def pattern_for(folder: str, found: Sequence[File]) -> str:
    """An --exclude for the topmost folder with this name, and for no other."""
    paths = {file.name.partition(f"/{folder}/")[0] for file in found if f"/{folder}/" in file.name}
    if any(file.name.startswith(f"{folder}/") for file in found):
        return "/" * bool(paths) + glob.escape(folder)
    return glob.escape(f"/{min(paths, key=len)}/{folder}" if len(paths) > 1 else folder)


def _images(found: Sequence[File], is_kept: np.ndarray, sniffed: bytearray) -> Iterator[File]:
    """`sniffed` remembers which files are images, since that may take opening them."""
    for at, file in itertools.compress(enumerate(found), is_kept):
        sniffed[at] = sniffed[at] or (_IMAGE if images.is_image(file) else _OTHER)
        if sniffed[at] == _IMAGE:
            yield file


def _fetched(paths: list[str], checksums: list[str], stack: contextlib.ExitStack) -> list[str]:
    """With a local copy in place of each address."""
    addresses = list(filter(downloads.is_url, paths))
    if checksums and len(checksums) != len(addresses):
        raise UserError(
            f"There are {len(checksums)} --checksum for {len(addresses)} https:// --input. Give "
            "one to each, or none.",
            code="bad_flag_value",
        )
    sums = dict(zip(addresses, checksums, strict=False))
    return [
        stack.enter_context(downloads.fetched(x, sums.get(x))) if x in addresses else x
        for x in paths
    ]


def _opened(given: str, encoding: str | None, stack: contextlib.ExitStack) -> Input:
    path = storage.absolute(given)
    if path.startswith("s3://"):
        raise UserError(
            f"--input must be local or on gs://. Download {given} first.", code="unsupported_url"
        )
    if not storage.exists(path):
        raise UserError(f"There is no file or folder {given}. Check --input.", code="no_such_file")
    if storage.is_folder(path):
        return Input(given, files.walk(path))
    if path.lower().endswith(formats.SINGLE_FILES):
        return Input(given, [files.at(path)], is_folder=False)
    found, skipped = stack.enter_context(archives.unpacked(files.at(path), encoding))
    return Input(given, found, is_folder=False, skipped=skipped)


def _tops(paths: list[str]) -> list[str]:
    """The shortest endings that tell the paths apart."""
    parts = [storage.absolute(path).strip("/").split("/") for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        tops = ["/".join(each_path[-count:]) + "/" for each_path in parts]
        if len(set(tops)) == len(tops):
            return tops
    raise UserError("Two --input lead to the same place. Give it once.", code="duplicate_input")


def _matcher(pattern: str) -> Callable[[str], object]:
    """As in .gitignore, a pattern fits a file or a folder at any depth, unless it starts with /."""
    pattern = re.sub(r"^\./", "/", pattern)
    start = "" if pattern.startswith("/") else "(?s:.*/)?"
    forms = (fnmatch.translate(pattern.strip("/") + ending) for ending in ("", "/*"))
    return re.compile(f"{start}(?:{'|'.join(forms)})").match
