"""Finds out which kind of data set a config points at."""

from __future__ import annotations

import posixpath

from hparams.config import DataConfig
from hparams.errors import UserError
from input_pipeline import manifest
from input_pipeline.sources import foreign, synthetic, tfds_folders
from input_pipeline.sources.catalog import Catalog
from input_pipeline.sources.converted import ConvertedCatalog
from tpu_utils import access, storage


def find_catalog(
    data: DataConfig, *, download: bool, earlier_manifest: manifest.Manifest | None = None
) -> Catalog:
    """Returns the catalog of the config's data. With `download`, TFDS may prepare a missing set.

    With `earlier_manifest`, a converted folder is read as it was before later extensions.
    """
    folder = data.data_dir
    if folder:
        access.check(folder, write=False)
    if data.ds_name == "null":
        return synthetic.catalog(data)

    record_names = []
    if folder:
        folder_manifest = earlier_manifest or manifest.read(folder)
        if folder_manifest:
            return ConvertedCatalog(folder, folder_manifest, data)
        if _belongs_to_convert(folder):
            raise UserError(
                f"The conversion into {folder} is unfinished: it has no {manifest.FILE_NAME}. "
                "Run the same `tputrain convert` again.",
                code="unfinished_conversion",
            )
        record_names = foreign.record_files(folder, data)

    tfds_folder = tfds_folders.find(data, has_record_files=bool(record_names))
    if tfds_folder:
        return _tfds_catalog(tfds_folder, data)
    if folder and record_names:
        return foreign.ForeignCatalog(folder, record_names, data)
    if data.tfds_name:
        return _tfds_catalog(tfds_folders.prepare(data, download), data)
    if folder:
        return _catalog_of_subfolders(folder, data)
    raise _no_data_error(data)


def check_folder(data: DataConfig) -> None:
    """Raises the error that `find_catalog` would if the data folder is missing. Reads no data."""
    if data.ds_name == "null" or data.tfds_name:
        return  # Synthetic data and TFDS create their folder.
    folder = data.data_dir
    if folder:
        access.check(folder, write=False)
    if not folder or not storage.is_folder(folder):
        raise _no_data_error(data)


def record_files(data: DataConfig) -> list[str] | None:
    """Returns the names of the files that `find_catalog` would read as another program's records.

    Returns None if it would not look for any: the data is synthetic, converted, or from TFDS.
    """
    folder = data.data_dir
    if not folder or data.ds_name == "null" or data.ds_name.startswith("tfds:"):
        return None
    access.check(folder, write=False)
    if not storage.is_folder(folder):
        return None
    signs_of_other_kinds = [manifest.FILE_NAME, manifest.CLAIM_NAME]
    if data.tfds_name:
        signs_of_other_kinds.append("downloads")  # TFDS makes this folder.
    if any(storage.exists(storage.join(folder, name)) for name in signs_of_other_kinds):
        return None
    names = foreign.record_files(folder, data)
    if tfds_folders.find(data, has_record_files=bool(names)):
        return None
    return names


def _belongs_to_convert(folder: str) -> bool:
    return storage.exists(storage.join(folder, manifest.CLAIM_NAME))


def _tfds_catalog(folder: str, data: DataConfig) -> Catalog:
    from input_pipeline.sources.tfds_catalog import TfdsCatalog  # TFDS takes seconds to import.

    return TfdsCatalog(folder, data)


def _catalog_of_subfolders(folder: str, data: DataConfig) -> Catalog:
    """The last resort: records that are one level deeper, as in an unpacked download."""
    names = foreign.record_files_in_subfolders(folder, data)
    if not names:
        raise _no_data_error(data)
    # Our own shards, read without their manifest, would lose their class names.
    for subfolder in sorted({posixpath.dirname(storage.join(folder, name)) for name in names}):
        if _belongs_to_convert(subfolder):
            raise UserError(
                f"{folder} holds a converted folder. Give --data_dir={subfolder}.",
                code="data_in_subfolder",
            )
    return foreign.ForeignCatalog(folder, names, data)


def _no_data_error(data: DataConfig) -> UserError:
    folder = data.data_dir
    advice = "`tputrain convert --input=IMAGES --data_dir=FOLDER` makes TFRecords from images."
    if data.is_unlabelled:
        message = "The run has no labelled images. Give --data_dir, with images in class folders."
    elif not folder:
        message = (
            "--data_dir is required: a folder of images in class folders, or one that `tputrain "
            "convert` wrote. For synthetic images, use --data_dir=null."
        )
    elif not storage.exists(folder):
        message = f"The data folder {folder} does not exist. Check --data_dir. {advice}"
    elif not storage.is_folder(folder):
        message = f"{folder} is a file. Set --data_dir to the folder that holds the TFRecords."
    elif not storage.names_in(folder):
        message = f"The data folder {folder} is empty. {advice}"
    else:
        message = (
            f"{folder} holds no TFRecords, and no images in class folders. {advice} If it holds "
            "records with unusual names, set data.splits.train.files and data.splits.eval.files "
            "to their file patterns in --hparam_str."
        )
    return UserError(message, code="no_data")
