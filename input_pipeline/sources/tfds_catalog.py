"""The catalog of a prepared TFDS set. TFDS says which records of which files make up a split."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow_datasets as tfds

from hparams.config import DataConfig, SplitConfig
from hparams.errors import UserError
from input_pipeline.source import RecordFormat, Shard, Split
from input_pipeline.sources import layout
from input_pipeline.sources.catalog import Catalog, RecordFile, Selection
from input_pipeline.sources.messages import warn_once


@dataclass(frozen=True)
class TfdsSplit(Split):
    """A split that is divided among hosts by `tfds.even_splits`."""

    folder: str = ""
    spec: str = ""  # In TFDS's syntax, such as train[:70%].

    def host_shards(self, host: int, num_hosts: int) -> tuple[Shard, ...]:
        host_spec = tfds.even_splits(self.spec, num_hosts)[host]
        bytes_per_record = {
            shard.path: shard.num_bytes // len(shard.records) for shard in self.shards
        }
        return tuple(
            Shard(file.path, file.part, bytes_per_record[file.path] * len(file.part))
            for file in _files_of_split(_read_info(self.folder), host_spec)
            if file.part
        )


class TfdsCatalog(Catalog):
    unused_split_keys = ("files", "slice")

    def __init__(self, folder: str, data: DataConfig) -> None:
        self.folder = folder
        self.data = data
        self._info = _read_info(folder)
        self._check_against_config()

        image_key = self._choose_key("image_key", _is_image)
        label_key = self._choose_key("label_key", _is_class_label)
        name_key = "file_name" if "file_name" in self._info.features else None
        self.format = RecordFormat(image_key, label_key, name_key=name_key)
        label_feature = self._info.features[label_key]
        self.class_names = tuple(_unwrap_sequence(label_feature).names)
        # In a multi-label set, only a scan shows how many labels a record can have.
        self.needs_scan = isinstance(label_feature, tfds.features.Sequence)

        self._splits = list(self._info.splits)
        if "test" in self._splits and len(self._splits) > 1:
            test_paths = [file.path for file in self.stored_files("test")]
            if layout.is_unlabelled(test_paths, self.format):
                self._splits.remove("test")
                self.log_unlabelled_test_split()
        paths = [file.path for name in self._splits for file in self.stored_files(name)]
        examples, _ = layout.sample(paths)
        self.image_side = layout.image_side(examples, self.format)

    def stored_splits(self) -> list[str]:
        return self._splits

    def stored_files(self, name: str) -> tuple[RecordFile, ...]:
        return _files_of_split(self._info, name)

    def defines_split(self, split: SplitConfig) -> bool:
        return bool(split.tfds_split)

    def select(self, name: str) -> Selection | None:
        spec = self.split_config(name).tfds_split or self.stored_name(name)
        is_plain_name = spec == name and name.isidentifier()  # Unlike train[:10%].
        if is_plain_name and name not in self._splits:
            return None
        try:
            files = _files_of_split(self._info, spec)
        except (ValueError, KeyError, AssertionError) as error:
            raise UserError(
                f"{spec!r} is not a split of {self.folder}: {error} Correct the split, or its "
                f"data.splits.*.tfds_split. The set has: {', '.join(self.stored_splits())}.",
                code="no_such_split",
            ) from None
        if not files:
            raise UserError(
                f"The split {spec} of {self.folder} has no records. Choose a larger slice.",
                code="empty_split",
            )
        # Even a slice of the test split must be called test, so that it never chooses a model.
        base_name = spec.partition("[")[0]
        if name == "eval" and (base_name == "test" or spec in self._info.splits):
            name = base_name
        return Selection(name, files, tfds_split=spec)

    def with_host_sharding(self, split: Split, selection: Selection) -> Split:
        spec = selection.tfds_split or split.name
        return TfdsSplit(
            split.name, split.shards, split.class_counts, folder=self.folder, spec=spec
        )

    def _check_against_config(self) -> None:
        """Checks that the folder holds the configured set as TFRecords. Warns of unused keys."""
        name = self._info.name
        configured = self.data.tfds_name  # NAME, NAME/CONFIG or either with :VERSION.
        if configured and name != configured.split(":")[0].split("/")[0]:
            raise UserError(
                f"{self.folder} holds the TFDS set {name}, not {configured}. "
                f"Set --hparam_str=data.ds_name=tfds:{name}, or correct --data_dir.",
                code="other_tfds_set",
            )
        if self._info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
            raise UserError(
                f"{self.folder} holds {self._info.file_format.value} files. Prepare it again with "
                f"`tfds build {name} --file_format=tfrecord`.",
                code="unsupported_record_format",
            )
        for key in ("label_offset", "image_shape"):
            if getattr(self.data, key):
                warn_once(
                    f"data.{key} has no effect: {self.folder} is a TFDS set.", code="unused_key"
                )

    def _choose_key(self, setting: str, has_right_type: Callable[[Any], bool]) -> str:
        """Returns the feature to use for a `setting`, which is "image_key" or "label_key".

        That is the configured key, else the set's supervised key, else the only one of its type.
        """
        keys = [key for key, feature in self._info.features.items() if has_right_type(feature)]
        if not keys:
            raise UserError(
                f"{self.folder} is not an image classification set: it needs an Image and a "
                f"ClassLabel among its features ({', '.join(self._info.features)}).",
                code="not_a_classification_set",
            )
        configured_key = getattr(self.data, setting)
        supervised_keys = [key for key in keys if key in (self._info.supervised_keys or ())]
        if configured_key:
            candidates = [configured_key]
        elif supervised_keys:
            candidates = supervised_keys
        else:
            candidates = keys
        if len(candidates) == 1 and candidates[0] in keys:
            return candidates[0]
        raise UserError(
            f"data.{setting} does not identify one feature of {self.folder}. In --hparam_str, set "
            f"data.{setting} to one of: {', '.join(keys)}.",
            code="unknown_record_key",
        )


def _is_image(feature: Any) -> bool:
    return isinstance(feature, tfds.features.Image)


def _is_class_label(feature: Any) -> bool:
    return isinstance(_unwrap_sequence(feature), tfds.features.ClassLabel)


def _unwrap_sequence(feature: Any) -> Any:
    """Returns the feature of a Sequence's items, or the feature itself if it is no Sequence."""
    return feature.feature if isinstance(feature, tfds.features.Sequence) else feature


def _read_info(folder: str) -> Any:
    """Returns the `DatasetInfo` of a prepared folder."""
    try:
        return tfds.builder_from_directory(folder).info
    except Exception as error:  # Each library that parses a part of it raises its own type.
        raise UserError(
            f"TFDS cannot read {folder}: {error}\nPrepare the set again.", code="damaged_tfds_set"
        ) from None


def _files_of_split(info: Any, spec: Any) -> tuple[RecordFile, ...]:
    return tuple(
        RecordFile(
            path=str(instruction.filename),
            count=instruction.examples_in_shard,
            part=range(instruction.skip, instruction.skip + instruction.take),
        )
        for instruction in info.splits[spec].file_instructions
    )
