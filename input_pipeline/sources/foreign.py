"""The catalog of TFRecords that another program wrote. They are read in place.

There is no manifest, so the splits come from the files' names, and the format from their records.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence

from hparams.config import DataConfig
from hparams.errors import UserError, abbreviate
from input_pipeline.source import RecordFormat
from input_pipeline.sources import layout
from input_pipeline.sources.catalog import CONFIGURABLE, FileCatalog, RecordFile, match_glob
from input_pipeline.sources.messages import log_once, warn_once
from input_pipeline.split_names import SPLITS, splits_mentioned
from tpu_utils import storage

_NUMBERED_SHARD = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)(?P<suffix>-of-(?P<total>\d+).*)")
_RECORD_FILE_NAME = re.compile(
    r"""
    (
        .*\.(tfrecords?|tfrec|tfr|records?)([-_.]\d+)?  # train.tfrecord, train.tfrecord-3
        | .*\d-of-\d+                                   # train-00003-of-00008
        | [^.]*[-_]\d+                                  # train-3
    )
    (\.gz|\.gzip|\.zlib)?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_HIDDEN_PREFIXES = (".", "__MACOSX")
_SIDECAR_SUFFIXES = (".idx", ".index", ".json", ".txt", ".csv", ".md")


class ForeignCatalog(FileCatalog):
    needs_scan = True

    def __init__(self, folder: str, names: Sequence[str], data: DataConfig) -> None:
        self.folder = folder
        self.data = data
        self.files = {
            name: RecordFile(storage.join(folder, name)) for name in _add_missing_shards(names)
        }
        self.names_by_split = _group_by_split(list(self.files))
        assigned = [name for split_names in self.names_by_split.values() for name in split_names]
        unassigned = sorted(set(self.files).difference(assigned))

        # The training files come first, since a test split may have no labels.
        paths = [self.files[name].path for name in assigned + unassigned]
        examples, compression = layout.sample(paths)
        if not examples:
            raise UserError(
                f"Record 0 of {storage.join(folder, names[0])} is damaged or missing, or the file "
                "is not a TFRecord file of tf.train.Example, and no other file in the folder is "
                "readable. Restore the files, or check --data_dir.",
                code="no_readable_records",
            )
        self.format = layout.detect_format(examples, compression, data)
        self.class_name_key = layout.class_name_key(examples, self.format.label_key)
        self.image_side = layout.image_side(examples, self.format)

        test_paths = [file.path for file in self.stored_files("test")]
        if len(self.names_by_split) > 1 and layout.is_unlabelled(test_paths, self.format):
            del self.names_by_split["test"]
            self.log_unlabelled_test_split()
        if unassigned and not _configured_patterns(data):
            warn_once(
                f"{len(unassigned)} of the files, such as {unassigned[0]}, have no split in their "
                "name, and are not used. Set data.splits.train.files in --hparam_str to include "
                "them.",
                code="files_without_split",
            )

    def announce(self, format: RecordFormat, class_names: Sequence[str]) -> None:
        images = "encoded images"
        if format.raw_shape:
            images = f"raw {'x'.join(map(str, format.raw_shape))} pixels"
        labels = "labels" if format.max_labels == 1 else "several labels each"
        classes = f"{len(class_names)} classes"
        if self.class_name_key:
            classes += f", named by {self.class_name_key}"
        log_once(
            f"Detected in {self.folder}: {format.compression or 'plain'} records with {images} in "
            f"{format.image_key}, and {labels} in {format.label_key} that count from "
            f"{format.label_offset}; {classes}."
        )


def record_files(folder: str, data: DataConfig) -> list[str]:
    """Returns the relative paths that look like TFRecord files, or match a split's pattern."""
    patterns = _configured_patterns(data)
    depth = 1
    for pattern in patterns:
        depth = max(depth, pattern.count("/"))
    names = list(_list_files(folder, "", depth))

    requested = set()
    for pattern in patterns:
        requested.update(match_glob(names, pattern))

    def is_record_file(name: str) -> bool:
        if _RECORD_FILE_NAME.fullmatch(posixpath.basename(name)):
            return True
        return name in requested and not name.lower().endswith(_SIDECAR_SUFFIXES)

    return [name for name in names if is_record_file(name)]


def record_files_in_subfolders(folder: str, data: DataConfig) -> list[str]:
    """Like `record_files`, one level deeper. The subfolders must all belong to one data set."""
    names_by_subfolder = {}
    for subfolder in storage.names_in(folder):
        if not subfolder.startswith(_HIDDEN_PREFIXES):
            names = record_files(storage.join(folder, subfolder), data)
            if names:
                names_by_subfolder[subfolder] = names

    subfolders = list(names_by_subfolder)
    are_splits = all(splits_mentioned(subfolder) for subfolder in subfolders)
    if len(subfolders) > 1 and not are_splits:
        raise UserError(
            f"{folder} holds records in several folders: {abbreviate(subfolders)}. Give one as "
            f"--data_dir, such as {storage.join(folder, subfolders[0])}.",
            code="several_data_sets",
        )
    paths = []
    for subfolder, names in names_by_subfolder.items():
        paths += [storage.join(subfolder, name) for name in names]
    return paths


def _configured_patterns(data: DataConfig) -> list[str]:
    """Returns each `data.splits.*.files` that is set."""
    splits = [getattr(data.splits, name) for name in CONFIGURABLE]
    return [split.files for split in splits if split.files]


def _list_files(root: str, subfolder: str, depth: int) -> Iterator[str]:
    """Yields the files in `root/subfolder` and up to `depth` levels below, relative to `root`."""
    for name in storage.names_in(storage.join(root, subfolder)):
        if name.startswith(_HIDDEN_PREFIXES):
            continue
        path = storage.join(subfolder, name)
        # Go by the name where possible: asking a bucket about 1,000 shards would take a minute.
        looks_like_file = "." in name or "-of-" in name
        if looks_like_file or not storage.is_folder(storage.join(root, path)):
            yield path
        elif depth:
            yield from _list_files(root, path, depth - 1)


def _add_missing_shards(names: Sequence[str]) -> list[str]:
    """Adds the files that a name like train-00003-of-00008 implies, so that a gap is reported."""
    numbers_by_series: dict[tuple[str, str, int], list[str]] = {}
    for name in names:
        if match := _NUMBERED_SHARD.fullmatch(name):
            series = (match["prefix"], match["suffix"], int(match["total"]))
            numbers_by_series.setdefault(series, []).append(match["number"])

    expected = set(names)
    for (prefix, suffix, total), numbers in numbers_by_series.items():
        counts_from_one = max(int(number) for number in numbers) == total
        first = 1 if counts_from_one else 0
        digits = min(len(number) for number in numbers)
        for index in range(first, first + total):
            expected.add(f"{prefix}{index:0{digits}d}{suffix}")
    return sorted(expected)


def _group_by_split(names: list[str]) -> dict[str, list[str]]:
    """Groups files by the split in their path. If no path has one, all are for training."""
    names_by_split = {}
    for split in SPLITS:
        split_names = [name for name in names if _split_of_path(name) == split]
        if split_names:
            names_by_split[split] = split_names
    return names_by_split or {"train": names}


def _split_of_path(path: str) -> str | None:
    """Returns the split that a path mentions.

    A folder's name takes priority over the file's. Within one name, the last mention does.
    """
    for name in path.split("/"):
        splits = splits_mentioned(name)
        if splits:
            return splits[-1]
    return None
