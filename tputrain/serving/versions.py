"""An export folder, as TensorFlow Serving watches it: one numbered folder to a version."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hparams.errors import UserError
from tpu_utils import claim, storage

# The file whose presence makes a version whole, for each format.
MODEL_FILES = {"saved_model": "saved_model.pb", "tflite": "model.tflite", "keras": "model.keras"}
DESCRIPTION = "assets.extra/tputrain.json"

_LOCK = ".exporting"
_STAGED = re.compile(re.escape(storage.PARTIAL) + r"\w+")  # A partial file's name goes on.


def _numbers(export_dir: str) -> list[int]:
    return sorted(int(name) for name in storage.names_in(export_dir) if name.isdecimal())


def check_format(export_dir: str, file_format: str) -> None:
    """A server takes the highest number, and would fail on a version in another format."""
    for number in _numbers(export_dir)[-1:]:
        for other, name in MODEL_FILES.items():
            if other != file_format and storage.exists(storage.join(export_dir, str(number), name)):
                raise UserError(
                    f"{export_dir} holds exports in the {other} format. Give the {file_format} "
                    "ones an --export_dir of their own."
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


def newest_saved_model(export_dir: str) -> str:
    """`export_dir` may also be one version's own folder."""
    versions = [storage.join(export_dir, str(n)) for n in reversed(_numbers(export_dir))]
    for folder in (export_dir, *versions):
        if storage.exists(storage.join(folder, MODEL_FILES["saved_model"])):
            return folder
    raise UserError(
        f"{export_dir} holds no SavedModel. Give the --export_dir that `tputrain export` wrote to, "
        "in its default format."
    )


def description(version: str) -> dict[str, Any]:
    path = storage.join(version, DESCRIPTION)
    if not storage.exists(path):
        raise UserError(
            f"{version} has no {DESCRIPTION}, so tputrain did not write it, or it was copied in "
            "part. Run `tputrain export` again."
        )
    return storage.read_json(path)
