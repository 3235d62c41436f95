"""Finds the folder of a prepared TFDS set, or has TFDS prepare it."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator

from hparams.config import DataConfig
from hparams.errors import UserError
from input_pipeline.sources.catalog import log_once
from tpu_utils import storage

_INFO = "dataset_info.json"
_FEATURES = "features.json"
_PUBLIC_BUCKET = "gs://tfds-data/datasets"
_VERSION = re.compile(r"\d+\.\d+\.\d+")


def find(data: DataConfig, beside_records: bool) -> str | None:
    """`data_dir` may be the set's own folder, or any above it up to TFDS's root."""
    folder = data.data_dir
    candidates: list[str] = []
    if folder and _is_prepared(folder):
        return folder
    if data.tfds_name:
        name, _, version = data.tfds_name.partition(":")
        roots = [_PUBLIC_BUCKET, _root(data)] if data.try_gcs else [_root(data)]
        places = [storage.join(root, name) for root in roots]
        places += [folder] if folder and folder.endswith(f"/{name}") else []
        pattern = re.escape(version or "*").replace(r"\*", ".*")
        for place in places:
            found = [p for p in _versions(place, 1) if re.fullmatch(pattern, posixpath.basename(p))]
            candidates = candidates or found
    elif folder:
        candidates = list(_versions(folder, 0 if beside_records else 2))
    sets = sorted({posixpath.dirname(path) for path in candidates})
    if len(sets) > 1:
        raise UserError(
            f"There are several TFDS sets to choose from: {', '.join(sets)}. "
            "Point --data_dir at one, or set data.ds_name=tfds:NAME/CONFIG.",
            code="several_data_sets",
        )
    return max(candidates, key=_version_numbers, default=None)


def prepare(data: DataConfig, download: bool) -> str:
    name, root = data.tfds_name, _root(data)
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
        nearest = re.search(r"Did you mean.*", str(error))
        advice = nearest[0] if nearest else str(error).splitlines()[0]
        raise UserError(f"TFDS has no set {name!r}. {advice}", code="unknown_name") from None
    log_once(f"Downloading and preparing the TFDS set {name} in {root}.")
    try:
        builder.download_and_prepare()
    except (OSError, AssertionError, tfds.download.DownloadError) as error:
        # TFDS asks for a manual download, such as ImageNet's, with an assertion.
        raise UserError(
            f"TFDS could not prepare {name}: {error}\n"
            "Mend that, or point --data_dir at a prepared copy.",
            code="tfds_preparation_failed",
        ) from None
    return builder.data_dir


def _root(data: DataConfig) -> str:
    default = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    return data.data_dir or storage.absolute(default)


def _is_prepared(folder: str) -> bool:
    return all(storage.exists(storage.join(folder, name)) for name in (_INFO, _FEATURES))


def _versions(folder: str, depth: int) -> Iterator[str]:
    """Prepared folders, which TFDS lays out as NAME/VERSION or NAME/CONFIG/VERSION."""
    for name in storage.names_in(folder):
        path = storage.join(folder, name)
        if _VERSION.fullmatch(name) and _is_prepared(path):
            yield path
        elif depth and name != "downloads" and not re.search(r"^\.|\.[A-Za-z]+$", name):
            yield from _versions(path, depth - 1)


def _version_numbers(path: str) -> list[int]:
    return [int(number) for number in posixpath.basename(path).split(".")]
