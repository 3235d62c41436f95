"""Keeps what a command writes from replacing the user's files.

An output replaces only an earlier output of the same kind, which is recognised by its content.
Names prove nothing: `--embeddings photos/*.jpg` names a photo, and a link may lead anywhere.
"""

from __future__ import annotations

import os
import posixpath
import re
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

from hparams.errors import UserError, abbreviate, printable
from tpu_utils import access, storage

_HEAD_BYTES = 4096
_DEMO_FOLDERS = ("images", "unseen", "data", "model", "export")
_RUN_FILE = re.compile(r"metrics\.json|bests?\.json|checkpoint|graph\.pbtxt|model\.ckpt-\d+\..+")


class Kind(NamedTuple):
    """A kind of file that one of the commands writes."""

    description: str
    start: bytes  # A regular expression for the file's first bytes.
    members: tuple[str, ...] = ()  # If it is a zip file, all the files in it.

    def describes(self, path: str) -> bool:
        with storage.open_file(path) as file:
            if not re.match(self.start, file.read(_HEAD_BYTES), re.DOTALL):
                return False
            if not self.members:
                return True
            try:
                return tuple(zipfile.ZipFile(file).namelist()) == self.members
            except zipfile.BadZipFile:
                return False


def table(description: str, columns: Sequence[str], optional: Sequence[str] = ()) -> Kind:
    """A CSV file with exactly this header. One with a column more holds someone's work."""
    header = ",".join(columns) + "".join(f"(,{column})?" for column in optional)
    return Kind(description, rb"(\xef\xbb\xbf)?" + header.encode() + rb"\r?\n")


def _page(description: str, title: str) -> Kind:
    start = f"<!doctype html>\n.*?\n<title>{title}[^<]* · tputrain</title>"
    return Kind(description, start.encode())


def _png(description: str, software: str) -> Kind:
    """A PNG file whose first chunk after the header is the text `Software`, with this value."""
    return Kind(description, rb"\x89PNG.{33}tEXtSoftware\x00" + re.escape(software.encode()))


ANSWER_COLUMNS = ("file", "label", "answer", "probability", "correct", "seen")
SAMPLE_COLUMNS = ("file", "label", "share")
CORRECTION_COLUMNS = (
    "file",
    "label",
    "exclude",
    "was",
    "suggested",
    "confidence",
    "split",
    "reason",
)
GROUP_COLUMNS = ("file", "group", "split", "label")
GRID_SOFTWARE = "tputrain preview grid"
SAMPLE_SOFTWARE = "tputrain preview sample"

SAMPLE_NAME = re.compile(r"augmented-\d{5,}\.png")
SAMPLE_TABLE_NAME = "augmented.csv"
AUDIT_PAGE_NAME = "audit.html"
CORRECTIONS_NAME = "corrections.csv"
GROUPS_NAME = "groups.csv"

ANSWERS = table("a CSV file that `eval` wrote", ANSWER_COLUMNS)
PREDICTIONS = table(
    "a CSV file that `predict` wrote",
    ("file", "rank", "class", "class_name", "probability", "error"),
    optional=("above_threshold", "unknown"),
)
EMBEDDINGS = Kind(
    "a file of embeddings that `predict` wrote",
    rb"PK\x03\x04.{26}files\.npy",
    members=("files.npy", "embeddings.npy"),
)
REPORT = _page("a page that `report` wrote", title="(?!Audit of )")
AUDIT = _page("a page that `audit` wrote", title="Audit of ")
CORRECTIONS = table("a CSV file that `audit` wrote", CORRECTION_COLUMNS)
GROUPS = table("a CSV file that `audit` wrote", GROUP_COLUMNS)
PREVIEW_GRID = _png("a preview that `inspect` drew", GRID_SOFTWARE)
PREVIEW_SAMPLE = _png("an image that `inspect` saved", SAMPLE_SOFTWARE)
PREVIEW_TABLE = table("a CSV file that `inspect` wrote", SAMPLE_COLUMNS)


def file_to_write(given: str | os.PathLike, kind: Kind, flag: str) -> str:
    """The path at which to write the file that `flag` names. A link stays, and leads to it."""
    path = storage.absolute(given)
    if storage.is_folder(path):
        raise UserError(
            f"--{flag}={given} is a folder. Name a file to write.", code="output_is_folder"
        )
    if os.path.islink(path) and os.path.isfile(path):
        path = os.path.realpath(path)
    access.probe(posixpath.dirname(path), write=True)
    check_replaceable(path, kind, flag)
    return path


def check_replaceable(path: str, kind: Kind, flag: str) -> None:
    """Refuses unless the path is free, or holds an empty file or a file of this kind."""
    if storage.is_remote(path):
        is_taken = storage.exists(path)
        is_file = is_taken and not storage.is_folder(path)
    else:
        is_taken = os.path.lexists(path)
        is_file = os.path.isfile(path)  # Not a device, a pipe or a broken link.
    if not is_taken:
        return
    if is_file and (storage.size(path) == 0 or kind.describes(path)):
        return
    raise UserError(
        f"--{flag} would replace {printable(path)}, which is not {kind.description}. "
        f"Choose another --{flag}.",
        code="would_overwrite",
    )


def check_preview_folder(folder: str) -> None:
    access.probe(folder, write=True)
    for name in storage.names_in(folder):
        if name == SAMPLE_TABLE_NAME:
            check_replaceable(storage.join(folder, name), PREVIEW_TABLE, "preview_dir")
        elif SAMPLE_NAME.fullmatch(name):
            check_replaceable(storage.join(folder, name), PREVIEW_SAMPLE, "preview_dir")


def check_audit_folder(folder: str) -> None:
    """Beside an audit's page, the CSV files are its own in whatever form a review saved them."""
    access.probe(folder, write=True)
    page = storage.join(folder, AUDIT_PAGE_NAME)
    check_replaceable(page, AUDIT, "output")
    if not storage.exists(page):
        check_replaceable(storage.join(folder, CORRECTIONS_NAME), CORRECTIONS, "output")
        check_replaceable(storage.join(folder, GROUPS_NAME), GROUPS, "output")


def check_run_folder(model_dir: str | os.PathLike) -> None:
    """A run writes config.yaml before its other files. Without it, they are not a run's."""
    folder = storage.absolute(model_dir)
    names = _names_in(folder)
    if "config.yaml" in names:
        return
    names += [f"archive/{name}" for name in _names_in(storage.join(folder, "archive"))]
    taken = [name for name in names if _RUN_FILE.fullmatch(posixpath.basename(name))]
    if taken:
        raise UserError(
            f"{folder} holds files of another program, which a run would replace: "
            f"{abbreviate(taken)}. Choose a new --model_dir; --init_from starts from another "
            "trainer's weights.",
            code="would_overwrite",
        )


def check_demo_folder(work_dir: str | os.PathLike) -> None:
    """The demo would add to a user's images, go on with their run, and supersede their export."""
    from tputrain.data import shapes  # It loads NumPy, which most checks do without.

    folder = storage.absolute(work_dir)
    taken = [name for name in _DEMO_FOLDERS if _names_in(storage.join(folder, name))]
    if taken and not shapes.has_drawn(storage.join(folder, "images")):
        raise UserError(
            f"{folder} holds folders that the demo would write into, and did not make: "
            f"{abbreviate(taken)}. Choose another --work_dir.",
            code="would_overwrite",
        )


def _names_in(folder: str) -> list[str]:
    access.probe(folder, write=False)
    return storage.names_in(folder)


def is_inside(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it, by its name or by where its links lead."""
    if f"{path}/".startswith(f"{folder}/"):
        return True
    if storage.is_remote(path) or storage.is_remote(folder):
        return False
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(folder)}/")
