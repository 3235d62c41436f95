"""Manages the shards that a run converts from a folder of images, in MODEL_DIR/shards.

Each conversion has a subfolder, named after the stamp of the images: a hash of their names, sizes
and times. `latest.json` names the newest conversion and its stamp. The run's config may still name
an older one, which stays until the run has taken the new one.
"""

import logging
import re
import textwrap
from typing import Any

from hparams import Config
from input_pipeline import manifest
from tpu_utils import storage
from tputrain.data.convert.photo_folder import PhotoFolder
from tputrain.data.convert.plan import Plan
from training.run.folder import SHARDS, Run

_log = logging.getLogger(__name__)
_NAME_LENGTH = 12
_CONVERSION_NAME = re.compile(rf"[0-9a-f]{{{_NAME_LENGTH}}}")


class RunShards:
    """Only the holder of the run's lock may call the methods that write."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.folder = storage.join(run.folder, SHARDS)
        self._latest_path = storage.join(self.folder, "latest.json")

    def read_latest(self) -> dict[str, Any] | None:
        return storage.read_json(self._latest_path) if storage.exists(self._latest_path) else None

    def write_latest(self, latest: dict[str, Any]) -> None:
        storage.write_json(self._latest_path, latest)

    def update(self, photos: PhotoFolder, earlier: Config | None, may_extend: bool) -> None:
        """Makes the latest conversion one of these images.

        Images keep the splits that they have had in this run, or else in the data of `earlier`.
        With `may_extend`, new images are added to the latest conversion in place, if nothing else
        has changed.
        """
        stamp = photos.stamp[:_NAME_LENGTH]
        latest = self.read_latest() or {"shards": stamp}
        name = latest["shards"]
        shards = storage.join(self.folder, name)
        self.remove_unused()
        if latest.get("stamp", name) == stamp and photos.is_in(shards):
            _log.info("The images in %s are unchanged. Using their shards.", photos.path)
        else:
            of_earlier = earlier.data.data_dir if earlier else None
            is_own = earlier is None or _conversion_name(earlier) == name
            has_manifest = storage.exists(storage.join(shards, manifest.FILE_NAME))
            plan = photos.plan(shards if is_own and has_manifest else of_earlier)
            # If we are killed from here on, the shards may no longer match any stamp.
            self.write_latest({"shards": name, "stamp": None})
            is_latest = plan.earlier is not None and plan.earlier.folder.path == shards
            if not (is_latest and photos.extend(plan, may_extend)):
                name = self._unused_name(photos, earlier, name if has_manifest else None)
                self._convert(photos, plan, storage.join(self.folder, name))
        self.write_latest({"shards": name, "stamp": stamp})

    def unused(self) -> list[str]:
        """Returns the conversions that neither latest.json nor the run's config names."""
        latest = self.read_latest()
        used = [latest["shards"]] if latest else []
        if self._run.exists():
            used.append(_conversion_name(self._run.read().config))
        names = filter(_CONVERSION_NAME.fullmatch, storage.names_in(self.folder))
        return [storage.join(self.folder, name) for name in names if name not in used]

    def remove_unused(self) -> None:
        for folder in self.unused():
            _log.info("Removing %s, the shards of an earlier state of the images.", folder)
            storage.remove(folder)

    def _unused_name(self, photos: PhotoFolder, earlier: Config | None, latest: str | None) -> str:
        """The images may be back in an earlier state, whose subfolder is still being read."""
        taken = (latest, _conversion_name(earlier) if earlier else None)
        names = textwrap.wrap(photos.stamp, _NAME_LENGTH)
        return next(name for name in names if name not in taken)

    def _convert(self, photos: PhotoFolder, plan: Plan, shards: str) -> None:
        _log.info("Converting the images in %s. Their shards are kept in %s.", photos.path, shards)
        storage.remove(shards)
        photos.write(plan, shards)


def _conversion_name(config: Config) -> str:
    return (config.data.data_dir or "").rpartition("/")[2]
