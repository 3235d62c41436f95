"""Opens every --input, and sorts its files into images and others."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import logging
import posixpath
import re
from collections.abc import Iterable, Iterator

import pyarrow as pa

from hparams import urls
from hparams.errors import UserError, abbreviate, printable, warn
from input_pipeline.split_names import split_named
from tpu_utils import storage
from tpu_utils.hub import is_hub
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data import files, images
from tputrain.data.convert import archives, downloads, hub, table, walking
from tputrain.data.convert.labels.split_cells import split_in
from tputrain.data.convert.stores import Folder, Stores
from tputrain.data.convert.table import Skipped
from tputrain.data.files import File

_log = logging.getLogger(__name__)
_SINGLE_FILES = (".npz", ".parquet")  # Any other file is taken for an archive.
_TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".json", ".jsonl")


@dataclasses.dataclass(frozen=True)
class Input:
    path: str  # As the user gave it, without secrets.
    images: pa.Table  # With the columns of `table.ADDRESS`.
    others: list[File]
    excluded: list[File]  # Those of the others that --exclude leaves out. A flag may name them.
    missing: list[Skipped]
    folder: str | None  # Its absolute path, if it is a folder.
    prefix: str  # Starts the names of its files, where there are several inputs.
    split: str | None  # That of all its images, if the command says so.


class Inputs:
    """All the inputs, as if they lay in one folder."""

    def __init__(self, opened: list[Input], stores: Stores) -> None:
        self.all = opened
        self.stores = stores
        self.path = ", ".join(one.path for one in opened)
        self.others = [file for one in opened for file in one.others]

    @functools.cached_property
    def images(self) -> pa.Table:
        return table.concat([one.images for one in self.all] or [table.ADDRESS.empty_table()])

    def file(self, path: str) -> File:
        """Returns the file that a flag names: one on disk or on the Hub, or in an archive."""
        if is_hub(path):
            return self._hub_file(path)
        full_path = storage.absolute(path)
        if storage.exists(full_path) and not storage.is_folder(full_path):
            for one in self.all:
                if one.folder and full_path.startswith(one.folder.rstrip("/") + "/"):
                    name = full_path[len(one.folder) :].lstrip("/")
                    return files.at(full_path, one.prefix + name)
            return files.at(full_path)
        for one in self.all:
            for file in [*one.others, *one.excluded]:
                if file.name == posixpath.normpath(path):
                    return file
        raise _no_such_file(path)

    def _hub_file(self, path: str) -> File:
        for one in self.all:
            for file in [*one.others, *one.excluded]:
                if self.path_of(file) == path:
                    return file
        snapshot = hub.snapshot(path)
        if not snapshot.is_file:
            raise _no_such_file(path)
        return files.at(snapshot.download_file())

    def path_of(self, file: File) -> str:
        """The inverse of `file`."""
        one = next(one for one in self.all if file.name.startswith(one.prefix))
        if not one.folder:
            return file.name
        top = one.folder if downloads.is_url(one.path) else one.path
        return posixpath.join(top, file.name.removeprefix(one.prefix)).removeprefix("./")

    def require_images(self, may_hold_labels: bool) -> None:
        """With `may_hold_labels`, some of the inputs may have only label files."""
        for one in self.all:
            extensions = [posixpath.splitext(file.name)[1] for file in one.others]
            counted = collections.Counter(x or "without extension" for x in extensions)
            kinds = printable(abbreviate([f"{n:,} {kind}" for kind, n in counted.most_common()]))
            if not len(one.images) and not (may_hold_labels and len(self.images)):
                if kinds and one.folder and is_hub(one.path):
                    names = [file.name.removeprefix(one.prefix) for file in one.others]
                    raise hub.no_images(one.path, names)
                only = f", only other files ({kinds})" if kinds else ""
                raise UserError(
                    f"{one.path} holds no images{only}. --input takes a folder or an archive with "
                    "a folder of images for each class.",
                    code="no_images",
                )
            if kinds:
                _log.info("Leaving out the files that are not images: %s.", kinds)


def open_all(request: Convert) -> Inputs:
    given = [with_split(value) for value in dict.fromkeys(as_list(request.input))]
    paths = [path for _, path in given]
    local_paths = _downloaded(paths, as_list(request.checksum))
    prefixes = _prefixes(paths, local_paths)
    # Only beside others does a name such as test.zip make a split of a whole input.
    splits = [
        stated or split_in(prefix) for (stated, _), prefix in zip(given, prefixes, strict=True)
    ]
    if len(set(splits)) == 1:
        splits = [stated for stated, _ in given]

    exclusions = _Exclusions(as_list(request.exclude))
    stores = Stores()
    found = []
    for path, local, prefix, split in zip(paths, local_paths, prefixes, splits, strict=True):
        one = _open(local, prefix, request.encoding, exclusions, stores)
        found.append(dataclasses.replace(one, path=urls.redact(path), split=split))
    exclusions.report()
    table.release_memory()
    return Inputs(found, stores)


def of_folder(path: str, found: Iterable[File]) -> Inputs:
    """For a folder of which only some files count."""
    stores = Stores()
    images_found, others, _ = _sorted_out(found, stores.add(Folder(path)), _Exclusions([]))
    return Inputs([Input(path, images_found, others, [], [], path, "", None)], stores)


def with_split(value: str) -> tuple[str | None, str]:
    """Parses `validation=list.txt`, which states the split of a file whose name does not."""
    match = re.fullmatch(r"([a-z]+)=(.+)", value, re.DOTALL)
    if not (match and split_named(match[1])):
        return None, value
    if storage.is_remote(value) or not storage.exists(storage.absolute(value)):
        return split_named(match[1]), match[2]
    return None, value


def exclude_pattern(path: str) -> str:
    """Returns the --exclude for just this file or folder."""
    return "/" + escaped(path)


def escaped(name: str) -> str:
    """Returns a name as a part of an --exclude, in which no character is a wildcard."""
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    return GitIgnoreSpecPattern.escape(name)


def _no_such_file(path: str) -> UserError:
    return UserError(f"There is no file {path}. Check the path.", code="no_such_file")


class _Exclusions:
    """The patterns of --exclude, which are read as the lines of a .gitignore file."""

    def __init__(self, patterns: list[str]) -> None:
        self._patterns = patterns
        self._counts = [0] * len(patterns)
        if not patterns:
            return
        import pathspec  # It is slow to import, and most commands exclude nothing.

        # To git, `./old` fits nothing. People mean `/old` by it.
        lines = [re.sub(r"^\./", "/", pattern) for pattern in patterns]
        try:
            self._spec = pathspec.GitIgnoreSpec.from_lines(lines)
        except ValueError as error:
            raise UserError(f"--exclude: {error}", code="bad_flag_value") from None

    def fits(self, name: str) -> bool:
        """Like `excludes`, but the file is not counted."""
        return bool(self._patterns) and self._spec.match_file(printable(name))

    def excludes(self, name: str) -> bool:
        if not self._patterns:
            return False
        match = self._spec.check_file(printable(name))
        if match.include and match.index is not None:
            self._counts[match.index] += 1
        return bool(match.include)

    def report(self) -> None:
        for pattern, count in zip(self._patterns, self._counts, strict=True):
            flag = printable(f"--exclude={pattern}")
            if count:
                _log.info("Leaving out %s file(s) for %s.", f"{count:,}", flag)
            elif not pattern.startswith("!"):
                warn(f"{flag} leaves nothing out.", code="exclude_matches_nothing")


def _downloaded(paths: list[str], checksums: list[str]) -> list[str]:
    """Returns the paths, with a local copy in place of each address."""
    addresses = list(filter(downloads.is_url, paths))
    if checksums and len(checksums) != len(addresses):
        raise UserError(
            f"There are {len(checksums)} --checksum for {len(addresses)} https:// --input. Give "
            "one to each, or none.",
            code="bad_flag_value",
        )
    checksum_of = dict(zip(addresses, checksums, strict=False))
    return [downloads.fetch(x, checksum_of.get(x)) if x in addresses else x for x in paths]


def _prefixes(paths: list[str], local_paths: list[str]) -> list[str]:
    """Returns the shortest endings that tell the inputs apart. Records are named after them."""
    if len(paths) < 2:
        return [""] * len(paths)
    parts = []
    for number, (path, local) in enumerate(zip(paths, local_paths, strict=True), 1):
        if urls.has_secret(path):  # The cache's folder may change with an address's signature.
            local = f"input{number}/{posixpath.basename(local)}"
        if is_hub(path):
            parts.append(hub.parse(path).parts)
        else:
            parts.append(storage.absolute(local).strip("/").split("/"))
    for count in range(1, max(map(len, parts)) + 1):
        prefixes = ["/".join(each_path[-count:]) + "/" for each_path in parts]
        if len(set(prefixes)) == len(prefixes):
            return prefixes
    raise UserError("Two --input lead to the same place. Give it once.", code="duplicate_input")


def _open(
    given: str, prefix: str, encoding: str | None, exclusions: _Exclusions, stores: Stores
) -> Input:
    if is_hub(given):
        return _open_on_hub(given, prefix, encoding, exclusions, stores)
    path = storage.absolute(given)
    if path.startswith("s3://"):
        raise UserError(
            f"--input must be local or on gs://. Download {given} first.", code="unsupported_url"
        )
    if not storage.exists(path):
        raise UserError(f"There is no file or folder {given}. Check --input.", code="no_such_file")

    if storage.is_folder(path):
        return _open_folder(given, path, prefix, exclusions, stores)

    found: Iterable[File]
    missing: list[Skipped] = []
    if path.lower().endswith(_SINGLE_FILES):
        found = [files.at(path)]
        prefix = ""
    elif path.lower().endswith(_TABLES):
        raise UserError(
            f"{given} is a table, and --input takes images. If it names image files, give their "
            "folder as --input, and the table as --labels. If it is a table of pixels, reshape "
            "them to (images, height, width), and save them with their labels: "
            "numpy.savez('set.npz', x=pixels, y=labels).",
            code="table_as_input",
        )
    else:
        found, missing = archives.unpack(files.at(path), encoding, stores)
    found = (file._replace(name=prefix + file.name) for file in found)
    missing = [Skipped(prefix + name, reason) for name, reason in missing]
    images_found, others, excluded = _sorted_out(found, Stores.SCRATCH, exclusions)
    return Input(given, images_found, others, excluded, missing, None, prefix, None)


def _open_folder(
    given: str, path: str, prefix: str, exclusions: _Exclusions, stores: Stores
) -> Input:
    store = stores.add(Folder(path, prefix))
    with contextlib.closing(walking.walk(path, prefix)) as found:
        images_found, others, excluded = _sorted_out(found, store, exclusions)
    return Input(given, images_found, others, excluded, [], path, prefix, None)


def _open_on_hub(
    given: str, prefix: str, encoding: str | None, exclusions: _Exclusions, stores: Stores
) -> Input:
    snapshot = hub.snapshot(given)
    if snapshot.is_file:
        return _open(snapshot.download_file(), prefix, encoding, exclusions, stores)
    folder = snapshot.download_folder(lambda name: exclusions.fits(prefix + name))
    # The Hub's list counts, and not the cache's folder, which lacks what is excluded.
    found = (file._replace(name=prefix + file.name) for file in snapshot.files())
    store = stores.add(Folder(folder, prefix))
    images_found, others, excluded = _sorted_out(found, store, exclusions)
    return Input(given, images_found, others, excluded, [], folder, prefix, None)


def _sorted_out(
    found: Iterable[File], store: int, exclusions: _Exclusions
) -> tuple[pa.Table, list[File], list[File]]:
    """Returns the table of the images, the other files, and the other files that are excluded."""
    others = []
    excluded = []

    def image_files() -> Iterator[File]:
        for file in found:
            if exclusions.excludes(file.name):
                if not images.has_image_name(file.name):
                    excluded.append(file)
            elif images.is_image(file):
                yield file
            else:
                others.append(file)

    return table.of_files(image_files(), store), others, excluded
