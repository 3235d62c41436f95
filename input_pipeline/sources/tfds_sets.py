"""A prepared TFDS set. The library says which records of which files make up a split."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow_datasets as tfds

from hparams.config import DataConfig, SplitConfig
from hparams.errors import UserError
from input_pipeline.source import RecordFormat, Shard, Split
from input_pipeline.sources import layout
from input_pipeline.sources.catalog import Catalog, RecordFile, Selection, warn_once


@dataclass(frozen=True)
class TfdsSplit(Split):
    folder: str = ""
    spec: str = ""  # As TFDS spells it, such as train[:70%].

    def host_shards(self, host: int, num_hosts: int) -> tuple[Shard, ...]:
        share = tfds.even_splits(self.spec, num_hosts)[host]
        record_bytes = {s.path: s.num_bytes // len(s.records) for s in self.shards}
        return tuple(
            Shard(file.path, file.part, record_bytes[file.path] * len(file.part))
            for file in _files(_info(self.folder), share)
            if file.part
        )


class TfdsCatalog(Catalog):
    idle_split_keys = ("files", "slice")

    def __init__(self, folder: str, data: DataConfig) -> None:
        self.folder, self.data, self._info = folder, data, _info(folder)
        if data.tfds_name and self._info.name != data.tfds_name.split(":")[0].split("/")[0]:
            raise UserError(
                f"{folder} holds the TFDS set {self._info.name}, not {data.tfds_name}. "
                f"Set data.ds_name=tfds:{self._info.name}, or correct --data_dir.",
                code="other_tfds_set",
            )
        if self._info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
            raise UserError(
                f"{folder} holds {self._info.file_format.value} files. Prepare it again with "
                f"`tfds build {self._info.name} --file_format=tfrecord`.",
                code="unsupported_record_format",
            )
        for key in ("label_offset", "image_shape"):
            if getattr(data, key):
                warn_once(f"data.{key} has no effect: {folder} is a TFDS set.", code="unused_key")
        image_key = self._key("image_key", lambda f: isinstance(f, tfds.features.Image))
        label_key = self._key("label_key", lambda f: isinstance(_item(f), tfds.features.ClassLabel))
        label = self._info.features[label_key]
        self.needs_scan = isinstance(label, tfds.features.Sequence)  # For the most labels.
        self.class_names = tuple(_item(label).names)
        name_key = "file_name" if "file_name" in self._info.features else None
        self.format = RecordFormat(image_key, label_key, name_key=name_key)
        self._splits = list(self._info.splits)
        tests = self.stored_files("test") if {"test"} < set(self._splits) else []
        if tests and layout.is_unlabelled([file.path for file in tests], self.format):
            self._splits.remove("test")
            self.leave_out_test()
        paths = [file.path for name in self.stored_splits() for file in self.stored_files(name)]
        self.image_side = layout.image_side(layout.sample(paths)[0], self.format)

    def stored_splits(self) -> list[str]:
        return self._splits

    def stored_files(self, name: str) -> tuple[RecordFile, ...]:
        return _files(self._info, name)

    def defines(self, split: SplitConfig) -> bool:
        return bool(split.tfds_split)

    def select(self, name: str) -> Selection | None:
        spec = self.split_config(name).tfds_split or self.stored_name(name)
        if spec == name and name.isidentifier() and name not in self._splits:
            return None
        try:
            files = _files(self._info, spec)
        except (ValueError, KeyError, AssertionError) as error:
            raise UserError(
                f"{spec!r} is no split of {self.folder}: {error} Correct the split, or its "
                f"data.splits.*.tfds_split. The set has: {', '.join(self.stored_splits())}.",
                code="no_such_split",
            ) from None
        if not files:
            raise UserError(
                f"The split {spec} of {self.folder} has no records. Widen it.", code="empty_split"
            )
        # A slice of the test split is named so: it chooses no model.
        stored = spec.partition("[")[0]
        is_named = stored == "test" or spec in self._info.splits
        shown = stored if name == "eval" and is_named else name
        return Selection(shown, files, tfds_split=spec)

    def make_split(self, split: Split, selection: Selection) -> Split:
        spec = selection.tfds_split or split.name
        return TfdsSplit(split.name, split.shards, split.class_counts, True, self.folder, spec)

    def _key(self, setting: str, fits: Callable[[Any], bool]) -> str:
        keys = [key for key, feature in self._info.features.items() if fits(feature)]
        asked = getattr(self.data, setting)
        supervised = [key for key in keys if key in (self._info.supervised_keys or ())]
        choices = [asked] if asked else supervised or keys
        if len(choices) == 1 and choices[0] in keys:
            return choices[0]
        if not keys:
            raise UserError(
                f"{self.folder} is no image classification set: it needs an Image and a "
                f"ClassLabel among its features ({', '.join(self._info.features)}).",
                code="not_a_classification_set",
            )
        raise UserError(
            f"Set data.{setting} for {self.folder} to one of: {', '.join(keys)}.",
            code="unknown_record_key",
        )


def _item(feature: Any) -> Any:
    return feature.feature if isinstance(feature, tfds.features.Sequence) else feature


def _info(folder: str) -> Any:
    try:
        return tfds.builder_from_directory(folder).info
    except Exception as error:  # Each library that parses a part of it raises its own kind.
        raise UserError(
            f"TFDS cannot read {folder}: {error}\nPrepare the set again.", code="damaged_tfds_set"
        ) from None


def _files(info: Any, split: Any) -> tuple[RecordFile, ...]:
    return tuple(
        RecordFile(
            str(part.filename), part.examples_in_shard, range(part.skip, part.skip + part.take)
        )
        for part in info.splits[split].file_instructions
    )
