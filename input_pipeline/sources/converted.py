"""A folder that `convert` wrote, read through its manifest."""

from __future__ import annotations

import dataclasses
import logging

from hparams.config import DataConfig
from hparams.errors import UserError
from input_pipeline.manifest import FILE_NAME, Manifest
from input_pipeline.sources.catalog import FileCatalog, RecordFile, Selection, log_once
from tpu_utils import storage


class Converted(FileCatalog):
    def __init__(self, folder: str, manifest: Manifest, data: DataConfig) -> None:
        self.folder, self.data, self._manifest = folder, data, manifest
        self.format, self.image_side = manifest.record_format, manifest.image_side
        self.class_names = tuple(manifest.class_names)
        self.pixel_range = tuple(manifest.pixel_range or ()) or None
        self.members = {
            name: [shard.name for shard in split.shards] for name, split in manifest.splits.items()
        }
        self.files = {
            s.name: RecordFile(
                storage.join(folder, s.name), s.count, size=s.num_bytes, crc32c=s.crc32c
            )
            for split in manifest.splits.values()
            for s in split.shards
        }
        if not self.files:
            raise UserError(f"{FILE_NAME} in {folder} lists no shards. Run `tputrain convert`.")
        stated = {**dataclasses.asdict(self.format), "image_shape": None}
        for key in ("image_key", "label_key", "label_offset", "image_shape"):
            if getattr(data, key) not in (None, stated[key]):
                log_once(f"data.{key} has no effect: {folder} has a manifest.", logging.WARNING)

    def select(self, name: str) -> Selection | None:
        selection = super().select(name)
        if selection is None or set(selection.files) != set(self.stored_files(selection.name)):
            return selection
        counts = self._manifest.splits[selection.name].class_counts
        return dataclasses.replace(selection, class_counts=tuple(counts))
