"""Finds the evaluation images that give neither of two models an advantage.

An image is left out if either model was trained on it, or on another image of its group: a second
photo of the same part is no new trial. A run's history covers its earlier data, the runs that it
started from, and its teacher. Groups come from the tables of the scored data and of each run's own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_pipeline import image_table, manifest
from input_pipeline.manifest import Manifest
from input_pipeline.source import Source
from input_pipeline.sources import digests
from input_pipeline.sources.digests import DTYPE, Digests
from tputrain.data.convert import group, table
from tputrain.model_comparison import eval_data
from tputrain.model_comparison.contenders import Contender

_COLUMNS = ["split", "group", "class_ids", "file_digest", "pixel_digest"]


class _ImageTable(NamedTuple):
    """The images of a converted folder, in all its splits."""

    rows: pa.Table
    images: Digests
    pixels: np.ndarray
    class_names: Sequence[str]


class HeldOut:
    """Each array has a boolean for each image of `source.eval`."""

    def __init__(self, source: Source, models: Sequence[Contender]) -> None:
        assert source.eval is not None
        self._source = source
        self._count = source.eval.num_examples
        self._models = models
        self._images = digests.of_split(source, source.eval)
        self._scored_table = _read_table(source.folder, source.manifest)
        self._own_tables = {model: _own_table(model) for model in models}

        self.is_trained_on = np.zeros(self._count, bool)
        if self._images is not None:
            self.is_trained_on = self._trained_on(self._images)
        self.is_in_trained_group = self._in_trained_groups() & ~self.is_trained_on
        self.is_held_out = ~self.is_trained_on & ~self.is_in_trained_group

    def knows_training_of(self, model: Contender) -> bool:
        """Whether each image that the model was trained on is sure to have been found."""
        return model.trained_on is not None and model.trained_on.has_seen(self._images) is not None

    def chose(self, model: Contender) -> np.ndarray:
        """Which images took part in choosing the model's checkpoint."""
        if model.was_chosen_on(self._source):
            return np.ones(self._count, bool)
        own = self._own_tables[model]
        if own is None or model.chosen_on_split is None:
            return np.zeros(self._count, bool)
        return self._among(own.pixels[table.equals(own.rows["split"], model.chosen_on_split)])

    def relabelled(self) -> np.ndarray:
        """Which images have other labels in the data of one of the runs."""
        is_relabelled = np.zeros(self._count, bool)
        scored = self._scored_table
        for own in self._own_tables.values():
            if own is None or scored is None:
                continue
            pixels, rows, own_rows = np.intersect1d(scored.pixels, own.pixels, return_indices=True)
            labels = scored.rows["class_ids"].take(rows).to_pylist()
            own_labels = own.rows["class_ids"].take(own_rows).to_pylist()
            to_scored = eval_data.class_ids(own.class_names, self._source.class_names)
            differs = [
                ours is not None and theirs is not None and set(ours) != set(to_scored[theirs])
                for ours, theirs in zip(labels, own_labels, strict=True)
            ]
            is_relabelled |= self._among(pixels[np.array(differs, bool)])
        return is_relabelled

    def _trained_on(self, images: Digests) -> np.ndarray:
        is_match = np.zeros(len(images.values), bool)
        for model in self._models:
            if model.trained_on is not None:
                is_match |= model.trained_on.matches(images)
        return is_match

    def _in_trained_groups(self) -> np.ndarray:
        tables = [each for each in (self._scored_table, *self._own_tables.values()) if each]
        trained_groups = [
            pc.unique(each.rows["group"].filter(self._trained_on(each.images))).drop_null()
            for each in tables
        ]
        # A name that a person gave, such as a patient's id, means the same in other data too.
        stated = [names.filter(group.is_stated(names)) for names in trained_groups]
        is_in_group = np.zeros(self._count, bool)
        for each, names in zip(tables, trained_groups, strict=True):
            is_member = pc.is_in(each.rows["group"], pa.concat_arrays([names, *stated]))
            is_in_group |= self._among(each.pixels[table.to_numpy(is_member)])
        return is_in_group

    def _among(self, pixel_digests: np.ndarray) -> np.ndarray:
        if self._images is None or self._images.pixels is None:
            return np.zeros(self._count, bool)
        return np.isin(self._images.pixels, pixel_digests)


def _own_table(model: Contender) -> _ImageTable | None:
    """Returns the table of the data that a run was last trained on, if that is still there."""
    data_dir = model.run.read().config.data.data_dir if model.run else None
    return _read_table(data_dir, manifest.read(data_dir)) if data_dir else None


def _read_table(folder: str, written: Manifest | None) -> _ImageTable | None:
    if written is None or written.digests is None:
        return None
    rows = image_table.read(folder, written, _COLUMNS)
    if rows is None:
        return None
    files = image_table.from_hex(rows["file_digest"]).astype(DTYPE)
    pixels = image_table.from_hex(rows["pixel_digest"]).astype(DTYPE)
    images = Digests(written.digests.kind, files, pixels)
    return _ImageTable(rows, images, pixels, written.class_names)
