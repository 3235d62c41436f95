"""Finds the folder of a prepared TensorFlow Datasets (TFDS) set, or has TFDS prepare it.

TFDS takes seconds to import, so only `prepare` imports it.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator

from hparams.config import DataConfig
from hparams.errors import UserError
from input_pipeline.sources.messages import log_once
from tpu_utils import storage

_METADATA_FILES = ("dataset_info.json", "features.json")
_PUBLIC_BUCKET = "gs://tfds-data/datasets"
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_HIDDEN_OR_FILE_NAME = re.compile(r"^\.|\.[A-Za-z]+$")


def find(data: DataConfig, has_record_files: bool) -> str | None:
    """Returns the folder of the newest prepared version of the set, or None if there is none.

    `data.data_dir` may be that folder, or any above it up to TFDS's root. If it has TFRecord files
    of its own and the config names no set, only its direct subfolders are searched.
    """
    folder = data.data_dir
    if folder and _is_prepared(folder):
        return folder
    if data.tfds_name:
        versions = _versions_of_named_set(data.tfds_name, data)
    elif folder:
        versions = list(_prepared_versions(folder, depth=0 if has_record_files else 2))
    else:
        return None
    data_sets = sorted({posixpath.dirname(path) for path in versions})
    if len(data_sets) > 1:
        raise UserError(
            f"There are several TFDS sets to choose from: {', '.join(data_sets)}. "
            "Point --data_dir at one, or set --hparam_str=data.ds_name=tfds:NAME/CONFIG.",
            code="several_data_sets",
        )
    return max(versions, key=_version_numbers, default=None)


def prepare(data: DataConfig, download: bool) -> str:
    """Has TFDS download and prepare the set, and returns its folder. It needs `download`."""
    name = data.tfds_name
    root = _root_folder(data)
    if not download:
        raise UserError(
            f"The TFDS set {name} is not prepared in {root}. Run `tfds build {name} "
            f"--data_dir={root}`, or `tputrain train`, which downloads it.",
            code="tfds_not_prepared",
        )
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(name, data_dir=root)
    except (tfds.core.DatasetNotFoundError, ValueError, AssertionError) as error:
        # TFDS's message lists every set that it knows, so only one line of it is shown.
        suggestion = re.search(r"Did you mean.*", str(error))
        advice = suggestion[0] if suggestion else str(error).splitlines()[0]
        raise UserError(
            f"TFDS has no data set named {name!r}. {advice}", code="unknown_name"
        ) from None
    log_once(f"Downloading and preparing the TFDS set {name} in {root}.")
    try:
        builder.download_and_prepare()
    except (OSError, AssertionError, tfds.download.DownloadError) as error:
        # TFDS raises AssertionError if a set, such as ImageNet, must be downloaded by hand.
        raise UserError(
            f"TFDS could not prepare {name}: {error}\n"
            "Fix that, or point --data_dir at a prepared copy.",
            code="tfds_preparation_failed",
        ) from None
    return builder.data_dir


def _versions_of_named_set(tfds_name: str, data: DataConfig) -> list[str]:
    """Returns the prepared folders that match NAME or NAME:VERSION, from the first place with any.

    The version may have wildcards, as in `3.*.*`.
    """
    name, _, version = tfds_name.partition(":")
    places = []
    if data.try_gcs:
        places.append(storage.join(_PUBLIC_BUCKET, name))
    places.append(storage.join(_root_folder(data), name))
    if data.data_dir and data.data_dir.endswith(f"/{name}"):
        places.append(data.data_dir)

    pattern = re.escape(version or "*").replace(r"\*", ".*")
    for place in places:
        versions = _prepared_versions(place, depth=1)
        matching = [path for path in versions if re.fullmatch(pattern, posixpath.basename(path))]
        if matching:
            return matching
    return []


def _root_folder(data: DataConfig) -> str:
    """Returns the folder under which TFDS keeps its sets."""
    default = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    return data.data_dir or storage.absolute(default)


def _is_prepared(folder: str) -> bool:
    return all(storage.exists(storage.join(folder, name)) for name in _METADATA_FILES)


def _prepared_versions(folder: str, depth: int) -> Iterator[str]:
    """Yields the prepared folders in `folder`, and up to `depth` levels further down.

    TFDS lays them out as NAME/VERSION or NAME/CONFIG/VERSION.
    """
    for name in storage.names_in(folder):
        path = storage.join(folder, name)
        if _VERSION.fullmatch(name) and _is_prepared(path):
            yield path
        elif depth and name != "downloads" and not _HIDDEN_OR_FILE_NAME.search(name):
            yield from _prepared_versions(path, depth - 1)


def _version_numbers(path: str) -> list[int]:
    return [int(number) for number in posixpath.basename(path).split(".")]
