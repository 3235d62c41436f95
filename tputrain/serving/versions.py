"""An export folder, as TensorFlow Serving watches it: one numbered folder to a version."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hparams.errors import UserError
from tpu_utils import access, checkpoints, claim, storage

# The file whose presence makes a version whole, for each format.
MODEL_FILES = {
    "saved_model": "saved_model.pb",
    "onnx": "model.onnx",
    "tflite": "model.tflite",
    "keras": "model.keras",
}
DESCRIPTION = "assets.extra/tputrain.json"
FORMAT_VERSION = 4

_ALWAYS_DESCRIBED = {"class_names", "image_size", "preprocessing"}
_LOCK = ".exporting"
_STAGED = re.compile(re.escape(storage.PARTIAL) + r"\w+")  # A partial file's name goes on.


def _numbers(export_dir: str) -> list[int]:
    return sorted(int(name) for name in storage.names_in(export_dir) if name.isdecimal())


def format_of(version: str) -> str | None:
    """None for a folder that is no version, or not yet a whole one."""
    found = (
        key for key, name in MODEL_FILES.items() if storage.exists(storage.join(version, name))
    )
    return next(found, None)


def check_writable(export_dir: str, file_format: str) -> None:
    checkpoints.check_folder_name("export_dir", export_dir)
    access.probe(export_dir, write=True)
    # A server takes the highest number, and would fail on a version in another format.
    for number in _numbers(export_dir)[-1:]:
        if (other := format_of(storage.join(export_dir, str(number)))) not in (None, file_format):
            raise UserError(
                f"{export_dir} holds exports in the {other} format. Give the {file_format} "
                "ones an --export_dir of their own.",
                code="other_export_format",
            )


def publish(local: str, export_dir: str) -> str:
    """Copies a finished local folder in as the next version, and returns that version's path.
    Exports that run at once each get a version of their own."""
    files = [os.path.join(folder, name) for folder, _, names in os.walk(local) for name in names]
    new_version = _in_bucket if storage.is_remote(export_dir) else _on_disk
    with new_version(export_dir) as (version, target):
        try:
            # A bucket cannot rename a folder at once, so the model's file goes last.
            for path in sorted(files, key=lambda p: os.path.basename(p) in MODEL_FILES.values()):
                storage.copy(path, storage.join(target, os.path.relpath(path, local)))
        except BaseException:
            storage.remove(target)
            raise
    return version


# Each of these yields a new version's path, and the folder to copy its files to.


@contextlib.contextmanager
def _on_disk(export_dir: str) -> Iterator[tuple[str, str]]:
    with claim.locked(Path(export_dir, _LOCK), wait=True):
        for name in storage.names_in(export_dir):
            if _STAGED.fullmatch(name):  # A killed export left it.
                storage.remove(storage.join(export_dir, name))
        version = storage.join(export_dir, str(_next_number(export_dir)))
        staged = storage.join(export_dir, storage.PARTIAL + uuid.uuid4().hex[:8])
        yield version, staged
        os.rename(staged, version)


@contextlib.contextmanager
def _in_bucket(export_dir: str) -> Iterator[tuple[str, str]]:
    for number in itertools.count(_next_number(export_dir)):
        version = storage.join(export_dir, str(number))
        with claim.reserved(version) as is_ours:
            if is_ours:
                yield version, version
                return


def _next_number(export_dir: str) -> int:
    return max(_numbers(export_dir), default=0) + 1


def _whole(export_dir: str) -> dict[int, str]:
    """The folders of the finished versions, by rising number."""
    names = filter(str.isdecimal, storage.names_in(export_dir))
    folders = {int(name): storage.join(export_dir, name) for name in sorted(names, key=int)}
    return {number: folder for number, folder in folders.items() if format_of(folder)}


def newest(export_dir: str) -> str:
    """`export_dir` may also be one version's own folder."""
    if format_of(export_dir):
        return export_dir
    if found := _whole(export_dir):
        return found[max(found)]
    raise UserError(
        f"{export_dir} holds no export. Give the --export_dir that `tputrain export` wrote to.",
        code="no_export",
    )


def description(version: str) -> dict[str, Any]:
    path = storage.join(version, DESCRIPTION)
    if not storage.exists(path):
        raise UserError(
            f"{version} has no {DESCRIPTION}, so tputrain did not write it, or it was copied in "
            "part. Run `tputrain export` again.",
            code="no_export_description",
        )
    try:
        found = storage.read_json(path)
        if found["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} was written by a newer tputrain. Upgrade to read it.", code="newer_format"
            )
        if found.keys() >= _ALWAYS_DESCRIBED:
            return found
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        pass
    raise UserError(f"{path} is damaged. Copy it again, or export again.", code="damaged_export")
