"""A folder that `convert` wrote, read through its manifest."""

from __future__ import annotations

import dataclasses
import itertools

from hparams.config import DataConfig
from hparams.errors import UserError, abbreviate
from input_pipeline.manifest import FILE_NAME, Manifest, part_of
from input_pipeline.source import Shard, Split
from input_pipeline.sources.catalog import FileCatalog, RecordFile, Selection, warn_once
from tpu_utils import storage


class _ExtendedSplit(Split):
    def host_shards(self, host: int, num_hosts: int) -> tuple[Shard, ...]:
        """Each part is shared out by itself. A host that had only an extension's small shards
        would repeat their images far more often than the others do theirs."""
        parts = itertools.groupby(self.shards, lambda shard: part_of(shard.path))
        shards: list[Shard] = []
        for _, part in parts:
            split = Split(self.name, tuple(part), even_shares=self.even_shares)
            shards += split.host_shards(host, num_hosts)
        return tuple(shards)


class Converted(FileCatalog):
    def __init__(self, folder: str, manifest: Manifest, data: DataConfig) -> None:
        manifest, self.outgrown = _for_task(manifest, folder, data)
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
            raise UserError(
                f"{FILE_NAME} in {folder} lists no shards. Run `tputrain convert`.", code="no_data"
            )
        stated = {**dataclasses.asdict(self.format), "image_shape": self.format.raw_shape}
        for key in ("image_key", "label_key", "label_offset", "image_shape"):
            if getattr(data, key) not in (None, stated[key]):
                warn_once(f"data.{key} has no effect: {folder} has a manifest.", code="unused_key")

    def select(self, name: str) -> Selection | None:
        selection = super().select(name)
        if selection is None or set(selection.files) != set(self.stored_files(selection.name)):
            return selection
        counts = self._manifest.splits[selection.name].class_counts
        return dataclasses.replace(selection, class_counts=tuple(counts))

    def make_split(self, split: Split, selection: Selection) -> Split:
        return _ExtendedSplit(**vars(split)) if self._manifest.parts > 1 else split


def _for_task(manifest: Manifest, folder: str, data: DataConfig) -> tuple[Manifest, str | None]:
    """A run from before an extension changed the task gets the folder as it was, and the cause."""

    def fits(num_classes: int, max_labels: int) -> bool:
        has_classes = len(data.class_names or ()) in (0, num_classes)
        return has_classes and not (data.multiclass is False and max_labels > 1)

    then = next((x for x in manifest.outgrown[::-1] if fits(x.num_classes, x.max_labels)), None)
    if not then or fits(len(manifest.class_names), manifest.max_labels):
        return manifest, None
    gained = abbreviate(manifest.class_names[then.num_classes :])
    change = f"classes that the run lacks ({gained})" if gained else "multi-label images"
    return manifest.as_it_was(then), f"{folder} has been extended with {change}."
