"""Tells which kind of data set a config points at."""

from __future__ import annotations

import posixpath

from hparams.config import DataConfig
from hparams.errors import UserError
from input_pipeline import manifest
from input_pipeline.sources import foreign, synthetic, tfds_folders
from input_pipeline.sources.catalog import Catalog
from input_pipeline.sources.converted import Converted
from tpu_utils import access, storage


def find_catalog(data: DataConfig, *, download: bool) -> Catalog:
    folder = data.data_dir
    if folder:
        access.probe(folder, write=False)
    if data.ds_name == "null":
        return synthetic.catalog(data)
    if folder and (written := manifest.read(folder)):
        return Converted(folder, written, data)
    if folder and storage.exists(storage.join(folder, manifest.CLAIM_NAME)):
        raise UserError(
            f"The conversion into {folder} is unfinished: it has no {manifest.FILE_NAME}. "
            "Run the same `tputrain convert` again.",
            code="unfinished_conversion",
        )
    names = foreign.record_files(folder, data) if folder else []
    if prepared := tfds_folders.find(data, beside_records=bool(names)):
        return _tfds(prepared, data)
    if folder and names:
        return foreign.Foreign(folder, names, data)
    if data.tfds_name:
        return _tfds(tfds_folders.prepare(data, download), data)
    if folder and (names := foreign.record_files_further_down(folder, data)):
        # Without its manifest, a conversion would lose its class names; and a run's are no data.
        homes = {posixpath.dirname(storage.join(folder, name)) for name in names}
        if ours := sorted(x for x in homes if storage.exists(storage.join(x, manifest.CLAIM_NAME))):
            raise UserError(
                f"{folder} holds a converted folder. Give --data_dir={ours[0]}.",
                code="data_in_subfolder",
            )
        return foreign.Foreign(folder, names, data)
    raise UserError(_nothing_there(folder), code="no_data")


def check_folder(data: DataConfig) -> None:
    """Refuses what `find_catalog` would for want of a folder. Synthetic data and TFDS make one."""
    if data.ds_name == "null" or data.tfds_name:
        return
    if folder := data.data_dir:
        access.probe(folder, write=False)
    if not (folder and storage.is_folder(folder)):
        raise UserError(_nothing_there(folder), code="no_data")


def record_files(data: DataConfig) -> list[str] | None:
    """The files that `find_catalog` would take for others' records, going by their names.

    None where it would not look for any: the data is synthetic, converted or TFDS's."""
    folder = data.data_dir
    if not folder or data.ds_name == "null" or data.ds_name.startswith("tfds:"):
        return None
    access.probe(folder, write=False)
    marks = (manifest.FILE_NAME, manifest.CLAIM_NAME, *["downloads"] * bool(data.tfds_name))
    if not storage.is_folder(folder) or any(storage.exists(storage.join(folder, m)) for m in marks):
        return None
    names = foreign.record_files(folder, data)
    return None if tfds_folders.find(data, beside_records=bool(names)) else names


def _tfds(folder: str, data: DataConfig) -> Catalog:
    from input_pipeline.sources.tfds_sets import TfdsCatalog  # TFDS takes seconds to import.

    return TfdsCatalog(folder, data)


def _nothing_there(folder: str | None) -> str:
    if not folder:
        return (
            "--data_dir is required: a folder of images in class folders, or one that `tputrain "
            "convert` wrote. For synthetic images, say --data_dir=null."
        )
    if storage.exists(folder) and not storage.is_folder(folder):
        return f"{folder} is a file. Give --data_dir the folder that holds the TFRecords."
    convert = "`tputrain convert --input=IMAGES --data_dir=FOLDER` makes TFRecords from images."
    if not storage.exists(folder):
        return f"The data folder {folder} does not exist. Check --data_dir. {convert}"
    if not storage.names_in(folder):
        return f"The data folder {folder} is empty. {convert}"
    return (
        f"{folder} holds no TFRecords, and no images in class folders. {convert} If it holds "
        "records with unusual names, set data.splits.train.files and data.splits.eval.files to "
        "their patterns."
    )
