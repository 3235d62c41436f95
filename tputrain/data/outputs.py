"""Stops commands from overwriting the user's files.

An output may only replace an earlier output of the same kind, which is recognised by its content.
A file's name is not enough: a shell expands `--embeddings photos/*.jpg` to the name of a photo, and
a symbolic link can point anywhere.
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

_BYTES_TO_MATCH = 1 << 16  # A header may name a hundred classes.
# A name that has a comma, a quote or a line break is quoted.
_PROBABILITY_COLUMNS = r'(,probability_[^,"\r\n]*|,"probability_([^"]|"")*")*'
_DEMO_FOLDERS = ("images", "unseen", "data", "model", "export")
# Files that a run writes beside those of an archive. Other training programs use these names too.
_RUN_FILES = ("metrics.json", "graph.pbtxt", "out_of_fold.npz")


class Kind(NamedTuple):
    """A kind of file that one of the commands writes, and how to recognise it."""

    description: str
    start_pattern: bytes  # A regular expression for the file's first bytes.
    zip_members: tuple[str, ...] = ()  # For a zip file: the names of all the files in it.

    def matches(self, path: str) -> bool:
        """Returns whether the file at `path` is of this kind."""
        with storage.open_file(path) as file:
            if not re.match(self.start_pattern, file.read(_BYTES_TO_MATCH), re.DOTALL):
                return False
            if not self.zip_members:
                return True
            try:
                return tuple(zipfile.ZipFile(file).namelist()) == self.zip_members
            except zipfile.BadZipFile:
                return False


def _csv_kind(description: str, columns: Sequence[str], optional: Sequence[str] = ()) -> Kind:
    """Recognises a CSV file by its exact header. An extra column may hold the user's notes."""
    byte_order_mark = rb"(\xef\xbb\xbf)?"
    header = ",".join(columns) + "".join(f"(,{column})?" for column in optional)
    header += _PROBABILITY_COLUMNS
    return Kind(description, byte_order_mark + header.encode() + rb"\r?\n")


def _html_kind(description: str, title_pattern: str) -> Kind:
    """Recognises one of our HTML pages by the start of its <title>."""
    pattern = f"<!doctype html>\n.*?\n<title>{title_pattern}[^<]* · tputrain</title>"
    return Kind(description, pattern.encode())


def _png_kind(description: str, software: str) -> Kind:
    """Recognises a PNG file by its `Software` text chunk, which must follow the header."""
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
    "reason",
    "duplicate_set",
    "found_in",
    "pixel_digest",
)
GROUP_COLUMNS = ("file", "group", "split", "label")
GRID_SOFTWARE = "tputrain preview grid"
SAMPLE_SOFTWARE = "tputrain preview sample"

SAMPLE_NAME = re.compile(r"augmented-\d{5,}\.png")
SAMPLE_TABLE_NAME = "augmented.csv"
AUDIT_PAGE_NAME = "audit.html"
CORRECTIONS_NAME = "corrections.csv"
GROUPS_NAME = "groups.csv"

ANSWERS = _csv_kind("a CSV file that `eval` wrote", ANSWER_COLUMNS)
PREDICTIONS = _csv_kind(
    "a CSV file that `predict` wrote",
    ("file", "rank", "class", "class_name", "probability", "error"),
    optional=("above_threshold", "unknown", "flagged"),
)
EMBEDDINGS = Kind(
    "a file of embeddings that `predict` wrote",
    rb"PK\x03\x04.{26}files\.npy",
    zip_members=("files.npy", "embeddings.npy"),
)
REPORT = _html_kind("a page that `report` wrote", title_pattern="(?!Audit of )")
AUDIT = _html_kind("a page that `audit` wrote", title_pattern="Audit of ")
CORRECTIONS = _csv_kind("a CSV file that `audit` wrote", CORRECTION_COLUMNS)
GROUPS = _csv_kind("a CSV file that `audit` wrote", GROUP_COLUMNS)
PREVIEW_GRID = _png_kind("a preview that `inspect` wrote", GRID_SOFTWARE)
PREVIEW_SAMPLE = _png_kind("an image that `inspect` saved", SAMPLE_SOFTWARE)
PREVIEW_TABLE = _csv_kind("a CSV file that `inspect` wrote", SAMPLE_COLUMNS)


def file_to_write(flag_value: str | os.PathLike, kind: Kind, flag: str) -> str:
    """Checks that the output file that a flag names may be written, and returns its absolute path.

    For a symbolic link, returns the link's target, so that writing does not replace the link.
    """
    path = storage.absolute(flag_value)
    if storage.is_folder(path):
        raise UserError(
            f"--{flag}={flag_value} is a folder. Name a file to write.", code="output_is_folder"
        )
    if os.path.islink(path) and os.path.isfile(path):
        path = os.path.realpath(path)
    access.check(posixpath.dirname(path), write=True)
    check_replaceable(path, kind, flag)
    return path


def check_replaceable(path: str, kind: Kind, flag: str) -> None:
    """Raises a `UserError` if something is at `path`, unless it is an empty file or of `kind`."""
    if storage.is_remote(path):
        exists = storage.exists(path)
        is_file = exists and not storage.is_folder(path)
    else:
        exists = os.path.lexists(path)
        is_file = os.path.isfile(path)  # Not a device, a pipe or a broken link.
    if not exists:
        return
    if is_file and (storage.size(path) == 0 or kind.matches(path)):
        return
    raise UserError(
        f"--{flag} would replace {printable(path)}, which is not {kind.description}. "
        f"Choose another --{flag}.",
        code="would_overwrite",
    )


def check_preview_folder(folder: str) -> None:
    """Checks that `inspect --preview_dir` would replace only files that it wrote itself."""
    access.check(folder, write=True)
    for name in storage.names_in(folder):
        if name == SAMPLE_TABLE_NAME:
            check_replaceable(storage.join(folder, name), PREVIEW_TABLE, "preview_dir")
        elif SAMPLE_NAME.fullmatch(name):
            check_replaceable(storage.join(folder, name), PREVIEW_SAMPLE, "preview_dir")


def check_audit_folder(folder: str) -> None:
    """Checks that `audit --output` would replace only files that it wrote itself.

    CSV files beside an earlier audit's page count as that audit's, whatever their header: the user
    is meant to edit them, and a spreadsheet may save them in another form.
    """
    access.check(folder, write=True)
    page = storage.join(folder, AUDIT_PAGE_NAME)
    check_replaceable(page, AUDIT, "output")
    if not storage.exists(page):
        check_replaceable(storage.join(folder, CORRECTIONS_NAME), CORRECTIONS, "output")
        check_replaceable(storage.join(folder, GROUPS_NAME), GROUPS, "output")


def check_run_folder(model_dir: str | os.PathLike) -> None:
    """Refuses a --model_dir that holds another program's checkpoints or metrics.

    Our runs write config.yaml first, so a folder without that file is not one of ours.
    """
    from training.run import archive  # Imported late: the other checks need no NumPy.

    folder = storage.absolute(model_dir)
    names = _list_folder(folder)
    if "config.yaml" in names:
        return
    names += [f"archive/{name}" for name in _list_folder(storage.join(folder, "archive"))]
    conflicts = [
        name
        for name in names
        if name in _RUN_FILES or archive.is_own_file(posixpath.basename(name))
    ]
    if conflicts:
        raise UserError(
            f"{folder} holds files of another program, which a run would replace: "
            f"{abbreviate(conflicts)}. Choose a new --model_dir; --init_from starts from another "
            "trainer's weights.",
            code="would_overwrite",
        )


def check_demo_folder(work_dir: str | os.PathLike) -> None:
    """Refuses a --work_dir in which the demo's subfolders hold files that the demo did not make.

    Otherwise the demo would add to the user's images, resume their run, and add a newer version to
    their export.
    """
    from tputrain.data import shapes  # Imported late: the other checks need no NumPy.

    folder = storage.absolute(work_dir)
    conflicts = [name for name in _DEMO_FOLDERS if _list_folder(storage.join(folder, name))]
    if conflicts and not shapes.has_drawn(storage.join(folder, "images")):
        raise UserError(
            f"{folder} holds folders that the demo would write into, and did not make: "
            f"{abbreviate(conflicts)}. Choose another --work_dir.",
            code="would_overwrite",
        )


def _list_folder(folder: str) -> list[str]:
    """Returns the names in a folder, after checking that it may be read."""
    access.check(folder, write=False)
    return storage.names_in(folder)


def is_inside(path: str, folder: str) -> bool:
    """Returns whether `path` is `folder` or is below it, as written or with links resolved."""
    if f"{path}/".startswith(f"{folder}/"):
        return True
    if storage.is_remote(path) or storage.is_remote(folder):
        return False
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(folder)}/")
