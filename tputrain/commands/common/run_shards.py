"""Manages the shards that a run converts from a folder of images, in MODEL_DIR/shards.

Each conversion has a subfolder, named after the stamp of the images: a hash of their names, sizes
and times. `latest.json` names the newest conversion and its stamp. The run's config may still name
an older one, which stays until the run has taken the new one.
"""

import logging
import posixpath
import re
import textwrap
from typing import Any, NamedTuple

from input_pipeline import manifest
from tpu_utils import storage
from tputrain.data.convert.photo_folder import PhotoFolder
from tputrain.data.convert.plan import Plan
from training.run.folder import SHARDS, Run, RunRecord

_log = logging.getLogger(__name__)
_NAME_LENGTH = 12
_CONVERSION_NAME = re.compile(rf"[0-9a-f]{{{_NAME_LENGTH}}}")


class ShardsState(NamedTuple):
    """What a run had before an update."""

    record: RunRecord
    latest: dict[str, Any] | None
    file_names: list[str]  # Those of the latest conversion.


class RunShards:
    """Only the holder of the run's lock may call the methods that write."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.folder = storage.join(run.folder, SHARDS)
        self._latest_path = storage.join(self.folder, "latest.json")

    def holds(self, path: str | None) -> bool:
        return path is not None and path.startswith(f"{self.folder}/")

    def read_latest(self) -> dict[str, Any] | None:
        return storage.read_json(self._latest_path) if storage.exists(self._latest_path) else None

    def update(self, photos: PhotoFolder, earlier: str | None, may_extend: bool) -> None:
        """Makes the latest conversion one of these images.

        Images keep the splits and decisions that they have in the data folder `earlier`, or without
        one in the latest conversion. With `may_extend`, new images are added to that in place, if
        nothing else has changed.
        """
        stamp = photos.stamp[:_NAME_LENGTH]
        latest = self.read_latest() or {"shards": stamp}
        name = latest["shards"]
        shards = storage.join(self.folder, name)
        self.remove_unused()
        has_manifest = manifest.FILE_NAME in storage.names_in(shards)
        if earlier is None and has_manifest:
            earlier = shards

        # A conversion that a failed command has left may not have the splits of other data.
        has_own_splits = self.holds(earlier)
        if has_own_splits and latest.get("stamp", name) == stamp and photos.is_in(shards):
            _log.info("The images in %s are unchanged. Using their shards.", photos.path)
        else:
            plan = photos.plan(earlier)
            # If we are killed from here on, the shards may no longer match any stamp.
            self._write_latest({"shards": name, "stamp": None})
            if earlier == shards and photos.can_extend(plan, may_extend):
                photos.extend(plan)
            else:
                name = self._unused_name(photos, name if has_manifest else None)
                self._convert(photos, plan, storage.join(self.folder, name))
        self._write_latest({"shards": name, "stamp": stamp})

    def state(self) -> ShardsState:
        latest = self.read_latest()
        file_names = []
        if latest:
            file_names = storage.names_in(storage.join(self.folder, latest["shards"]))
        return ShardsState(self._run.read(), latest, file_names)

    def restore(self, before: ShardsState) -> None:
        """Undoes the update since `before`, unless the run has begun to train on its result."""
        if self._run.read() != before.record or self.read_latest() == before.latest:
            return
        if before.latest is None:
            storage.remove(self.folder)
            return
        name = before.latest["shards"]
        self._write_latest({"shards": name, "stamp": None})
        _undo_extension(storage.join(self.folder, name), before.file_names)
        self._write_latest(before.latest)

    def unused(self) -> list[str]:
        """Returns the conversions that neither latest.json nor the run's config names."""
        latest = self.read_latest()
        used = [self._name_in_config(), latest["shards"] if latest else None]
        names = filter(_CONVERSION_NAME.fullmatch, storage.names_in(self.folder))
        return [storage.join(self.folder, name) for name in names if name not in used]

    def remove_unused(self) -> None:
        for folder in self.unused():
            _log.info("Removing %s, the shards of an earlier state of the images.", folder)
            storage.remove(folder)

    def _write_latest(self, latest: dict[str, Any]) -> None:
        storage.write_json(self._latest_path, latest)

    def _name_in_config(self) -> str | None:
        data_dir = self._run.read().config.data.data_dir if self._run.exists() else None
        return posixpath.basename(data_dir) if data_dir else None

    def _unused_name(self, photos: PhotoFolder, latest: str | None) -> str:
        """The images may be back in an earlier state, whose subfolder is still being read."""
        taken = (latest, self._name_in_config())
        names = textwrap.wrap(photos.stamp, _NAME_LENGTH)
        return next(name for name in names if name not in taken)

    def _convert(self, photos: PhotoFolder, plan: Plan, shards: str) -> None:
        _log.info("Converting the images in %s. Their shards are kept in %s.", photos.path, shards)
        storage.remove(shards)
        photos.write(plan, shards)


def _undo_extension(folder: str, earlier_names: list[str]) -> None:
    """Takes back the extension that has added files to a conversion, if there was one."""
    new_names = set(storage.names_in(folder)) - set(earlier_names)
    part = max(map(manifest.part_of, new_names), default=1)
    if manifest.name_before(part) not in new_names:
        return
    backups = {
        manifest.name_before(part): manifest.FILE_NAME,
        manifest.table_name_before(part): manifest.TABLE_NAME,
    }
    for backup, name in backups.items():
        if backup in new_names:  # An earlier release's conversion has no table to back up.
            storage.copy(storage.join(folder, backup), storage.join(folder, name))
    for name in new_names:
        storage.remove(storage.join(folder, name))
