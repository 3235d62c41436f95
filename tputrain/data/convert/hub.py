"""Reads `hf://datasets/OWNER/NAME[@REVISION][/PATH]` from the Hugging Face Hub, into its cache."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import IO, NamedTuple
from urllib.parse import quote, unquote

from hparams.errors import UserError, abbreviate
from tpu_utils import hub, progress, storage
from tputrain.data import files
from tputrain.data.files import File

_log = logging.getLogger(__name__)
_DATASETS = f"{hub.PREFIX}datasets/"
_PARQUET_BRANCH = "refs/convert/parquet"  # Where the Hub keeps its own conversion of a data set.
_ADDRESS = re.compile(rf"{_DATASETS}({hub.REPO_PATTERN})(?:@({hub.REVISION_PATTERN}))?(?:/(.*))?")
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
# No reader takes images from a folder of these. Tars may be WebDataset's shards.
_NOT_READ = (".zip", ".7z", ".rar", ".py", ".md", ".txt", ".csv", ".tsv", ".json", ".jsonl")
_PARALLEL_FILES = 8


class Address(NamedTuple):
    repo: str
    revision: str
    path: str  # Of a folder or a file in the repository. Empty for its top.

    @property
    def parts(self) -> list[str]:
        """What tells it from another address, with the most telling last."""
        return [self.revision, *posixpath.join(self.repo, self.path).strip("/").split("/")]


def parse(location: str) -> Address:
    match = _ADDRESS.fullmatch(location)
    if not match:
        raise UserError(
            f"{location} does not name a data set. Write {_DATASETS}OWNER/NAME, as in "
            f"{_DATASETS}AI-Lab-Makerere/beans. Without datasets/, an address is a model's.",
            code="bad_hub_name",
        )
    repo, revision, path = match.groups("")
    return Address(repo, unquote(revision) or "main", path.strip("/"))


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """What an address names, at one commit."""

    location: str
    commit: str
    entries: dict[str, tuple[int, str]]  # The size and the git hash of each file, by its path.

    @functools.cached_property
    def address(self) -> Address:
        return parse(self.location)

    @property
    def is_file(self) -> bool:
        return self.address.path in self.entries

    def files(self) -> Iterator[File]:
        """The folder's files, in name order. Opening one downloads it, if need be."""
        start = posixpath.join(self.address.path, "")
        for path, (size, git_hash) in sorted(self.entries.items()):
            name = path.removeprefix(start)
            if not files.is_junk(name):
                yield File(name, size, int(git_hash[:15], 16), functools.partial(self._open, path))

    def download_file(self) -> str:
        return self._download(self.address.path)

    def download_folder(self, is_excluded: Callable[[str], bool]) -> str:
        """Returns the local folder, or "" if no file is wanted."""
        names = [file.name for file in self.files() if not is_excluded(file.name)]
        is_unread = all(name.lower().endswith(_NOT_READ) or "." not in name for name in names)
        if is_unread and any(name.lower().endswith((".zip", ".py")) for name in names):
            raise no_images(self.location, names)
        if not names:
            return ""

        paths = [posixpath.join(self.address.path, name) for name in names]
        pool = futures.ThreadPoolExecutor(_PARALLEL_FILES)
        try:
            downloaded = pool.map(self._download, paths)
            first, *_ = progress.bar(
                "Downloading", len(paths), "file", iterable=downloaded, delay=2
            )
        finally:
            pool.shutdown(cancel_futures=True)
        return first.removesuffix(f"/{names[0]}")

    def _open(self, path: str) -> IO[bytes]:
        return storage.open_file(self._download(path))

    def _download(self, path: str) -> str:
        """Returns the file's path in the cache. Given a commit, a cached file needs no request."""
        import huggingface_hub

        with hub.explained_errors(f"{path} of {_DATASETS}{self.address.repo}", "data set"):
            return huggingface_hub.hf_hub_download(
                self.address.repo, path, repo_type="dataset", revision=self.commit
            )


def snapshot(location: str) -> Snapshot:
    """Asks the Hub what is there now, so that --extend finds new images.

    If the Hub cannot be reached, its last answer is used.
    """
    from huggingface_hub.utils import disable_progress_bars

    address = parse(location)
    # The client would draw a bar for each image.
    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        disable_progress_bars()
    saved = storage.cache_folder("hub", address.repo, quote(address.revision, safe="") + ".json")
    with hub.explained_errors(location, "data set"):
        try:
            listing = _listing(address)
        except Exception as error:
            if _status(error) in range(400, 500) or not os.path.exists(saved):
                raise
            listing = storage.read_json(saved)
            _log.info("The Hub cannot be reached. Taking %s as it was last seen.", location)
        else:
            with contextlib.suppress(OSError):  # Only working offline needs it.
                storage.write_json(saved, listing)

    start = posixpath.join(address.path, "")
    entries = {
        path: (size, git_hash)
        for path, size, git_hash in listing["files"]
        if path == address.path or path.startswith(start)
    }
    if address.path and not entries:
        top = sorted({path.partition("/")[0] for path, _, _ in listing["files"]})
        raise UserError(
            f"{_DATASETS}{address.repo} has no file or folder {address.path}. At its top are "
            f"{abbreviate([name for name in top if not files.is_junk(name)])}.",
            code="no_such_file",
        )
    return Snapshot(location, listing["commit"], entries)


def no_images(location: str, names: list[str]) -> UserError:
    """The error for a folder in which no reader finds images. `names` are those of its files."""
    archives = [name for name in names if name.lower().endswith(_ARCHIVES)]
    if archives:
        content = f"archives ({abbreviate(archives)}). To read one, add its name to --input"
    elif any(name.endswith(".py") for name in names):
        content = "a loading script, which is not run"
    else:
        content = f"other files ({abbreviate(names)})"
    address = parse(location)
    if address.revision != _PARQUET_BRANCH:
        content += (
            f". The Hub converts most public sets to Parquet, though only the first 5 GB of a "
            f"large one: try --input={_DATASETS}{address.repo}@{_PARQUET_BRANCH}"
        )
    return UserError(f"{location} holds no image files, only {content}.", code="no_images")


def _listing(address: Address) -> dict:
    from huggingface_hub.hf_api import HfApi, RepoFile

    api = HfApi()
    commit = api.dataset_info(address.repo, revision=address.revision, expand=["sha"]).sha
    tree = api.list_repo_tree(address.repo, repo_type="dataset", revision=commit, recursive=True)
    found = [x for x in tree if isinstance(x, RepoFile)]
    return {"commit": commit, "files": [[x.path, x.size, x.blob_id] for x in found]}


def _status(error: Exception) -> int | None:
    """The HTTP status, if the Hub answered."""
    return getattr(getattr(error, "response", None), "status_code", None)
