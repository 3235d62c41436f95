"""The export folder. As in TensorFlow Serving, each version is a numbered subfolder."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from hparams.errors import UserError
from tpu_utils import access, checkpoints, claim, hub, storage
from tputrain.serving.upgrade import FORMAT_VERSION, Description, upgrade

# By export format. A version is complete once this file exists.
MODEL_FILES = {
    "saved_model": "saved_model.pb",
    "onnx": "model.onnx",
    "tflite": "model.tflite",
    "keras": "model.keras",
    "safetensors": hub.WEIGHTS,
}
DESCRIPTION = "assets.extra/tputrain.json"

_REQUIRED_KEYS = {
    "class_names",
    "image_size",
    "in_channels",
    "preprocessing",
    "whole_image",
    "crop_pct",
    "crop_mode",
    "interpolation",
    "antialias",
    "pixel_range",
    "bands",
    "quantize",
    "loss_type",
    "multi_label",
}
_LOCK_FILE = ".exporting"
# This does not match a partly written file, whose name continues with "-" and its final name.
_STAGING_FOLDER = re.compile(re.escape(storage.PARTIAL) + r"\w+")


def format_of(version: str) -> str | None:
    """Returns the export format of a version's folder, or None if it has no model file yet."""
    for file_format, name in MODEL_FILES.items():
        if storage.exists(storage.join(version, name)):
            return file_format
    return None


def find_newest(export_dir: str) -> str | None:
    """Returns the folder of the highest complete version. `export_dir` may itself be a version."""
    if format_of(export_dir):
        return export_dir
    names = [name for name in storage.names_in(export_dir) if name.isdecimal()]
    for name in sorted(names, key=int, reverse=True):
        version = storage.join(export_dir, name)
        if format_of(version):
            return version
    return None


def newest(export_dir: str) -> str:
    """Like `find_newest`, but a folder without a version is an error."""
    version = find_newest(export_dir)
    if version is None:
        raise UserError(
            f"{export_dir} holds no export. Give the --export_dir that `tputrain export` wrote to.",
            code="no_export",
        )
    return version


def description(version: str) -> Description:
    """Reads a version's tputrain.json, and upgrades it to the current format."""
    path = storage.join(version, DESCRIPTION)
    if not storage.exists(path):
        raise UserError(
            f"{version} has no {DESCRIPTION}, so tputrain did not write it, or only part of it "
            "was copied. Run `tputrain export` again.",
            code="no_export_description",
        )
    try:
        stored = storage.read_json(path)
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} was written by a newer tputrain. Upgrade tputrain to read it.",
                code="newer_format",
            )
        current = upgrade(stored)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise _damaged(path) from None
    if not current.keys() >= _REQUIRED_KEYS:
        raise _damaged(path)
    return current


def _damaged(path: str) -> UserError:
    return UserError(f"{path} is damaged. Copy it again, or export again.", code="damaged_export")


def check_writable(export_dir: str, file_format: str) -> None:
    """Raises UserError unless a new version in this format can be added to the folder."""
    checkpoints.check_folder_name("export_dir", export_dir)
    access.check(export_dir, write=True)
    numbers = _version_numbers(export_dir)
    if not numbers:
        return
    # A server takes the highest number, and would fail on a version in another format.
    existing_format = format_of(storage.join(export_dir, str(max(numbers))))
    if existing_format not in (None, file_format):
        raise UserError(
            f"{export_dir} holds exports in the {existing_format} format. Give another "
            f"--export_dir for the {file_format} format.",
            code="other_export_format",
        )


def publish(local_folder: str, export_dir: str) -> str:
    """Copies a finished export in as the next version, and returns that version's path.

    Exports that run at the same time get different version numbers.
    """
    paths = []
    for folder, _, names in os.walk(local_folder):
        paths += [os.path.join(folder, name) for name in names]
    # A bucket cannot rename a folder atomically, so the file that completes a version goes last.
    paths.sort(key=lambda path: os.path.basename(path) in MODEL_FILES.values())

    new_version = _new_version_in_bucket if storage.is_remote(export_dir) else _new_version_on_disk
    with new_version(export_dir) as (version, target):
        try:
            for path in paths:
                storage.copy(path, storage.join(target, os.path.relpath(path, local_folder)))
        except BaseException:
            storage.remove(target)
            raise
    return version


@contextlib.contextmanager
def _new_version_on_disk(export_dir: str) -> Iterator[tuple[str, str]]:
    """Yields the new version's path and a staging folder, which is then renamed to that path."""
    with claim.locked(Path(export_dir, _LOCK_FILE), wait=True):
        for name in storage.names_in(export_dir):
            if _STAGING_FOLDER.fullmatch(name):  # A killed export left it.
                storage.remove(storage.join(export_dir, name))
        version = storage.join(export_dir, str(_next_number(export_dir)))
        staging = storage.join(export_dir, storage.PARTIAL + uuid.uuid4().hex[:8])
        yield version, staging
        os.rename(staging, version)


@contextlib.contextmanager
def _new_version_in_bucket(export_dir: str) -> Iterator[tuple[str, str]]:
    """Reserves the first free number. Yields its path twice, since files go straight there."""
    for number in itertools.count(_next_number(export_dir)):
        version = storage.join(export_dir, str(number))
        with claim.reserved(version) as is_ours:
            if is_ours:
                yield version, version
                return


def _next_number(export_dir: str) -> int:
    return max(_version_numbers(export_dir), default=0) + 1


def _version_numbers(export_dir: str) -> list[int]:
    """Lists the numbers that are taken, whether or not their versions are complete."""
    return [int(name) for name in storage.names_in(export_dir) if name.isdecimal()]
