"""TFRecords that someone else wrote, read in place."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence

from hparams.config import DataConfig
from hparams.errors import UserError, abbreviate
from input_pipeline.source import RecordFormat
from input_pipeline.sources import layout
from input_pipeline.sources.catalog import (
    CONFIGURABLE,
    FileCatalog,
    RecordFile,
    log_once,
    matching,
    warn_once,
)
from input_pipeline.split_names import SPLITS, splits_mentioned
from tpu_utils import storage

_SERIES = re.compile(r"(.*?)(\d+)(-of-(\d+).*)")
_RECORD_NAME = re.compile(
    r"(.*\.(tfrecords?|tfrec|tfr|records?)([-_.]\d+)?|.*\d-of-\d+|[^.]*[-_]\d+)(\.gz|\.gzip|\.zlib)?",
    re.IGNORECASE,
)
_HIDDEN = (".", "__MACOSX")
_SIDECARS = (".idx", ".index", ".json", ".txt", ".csv", ".md")


class Foreign(FileCatalog):
    needs_scan = True

    def __init__(self, folder: str, names: Sequence[str], data: DataConfig) -> None:
        self.folder, self.data = folder, data
        self.files = {name: RecordFile(storage.join(folder, name)) for name in _with_absent(names)}
        members = {
            split: [name for name in self.files if _split_of(name) == split] for split in SPLITS
        }
        self.members = {split: names for split, names in members.items() if names}
        self.members = self.members or {"train": list(self.files)}

        # Training records come first: a test split may have no labels.
        ordered = [name for names in self.members.values() for name in names]
        strays = sorted(set(self.files).difference(ordered))
        examples, compression = layout.sample([self.files[n].path for n in ordered + strays])
        if not examples:
            raise UserError(
                f"Record 0 of {storage.join(folder, names[0])} is damaged or missing, or that is "
                "no TFRecord file of tf.train.Example, and no other file there is readable. "
                "Restore the files, or check --data_dir.",
                code="no_readable_records",
            )
        self.format = layout.detect(examples, compression, data)
        self.text_key = layout.text_key(examples, self.format.label_key)
        self.image_side = layout.image_side(examples, self.format)
        tests = [file.path for file in self.stored_files("test")]
        if len(self.members) > 1 and layout.is_unlabelled(tests, self.format):
            del self.members["test"]
            self.leave_out_test()
        if strays and not _patterns(data):
            warn_once(
                f"{len(strays)} of the files, such as {strays[0]}, name no split and are not used. "
                "Set data.splits.train.files to include them.",
                code="files_without_split",
            )

    def announce(self, format: RecordFormat, class_names: Sequence[str]) -> None:
        shape = format.raw_shape
        pixels = f"raw {'x'.join(map(str, shape))} pixels" if shape else "encoded images"
        labels = "labels" if format.max_labels == 1 else "several labels each"
        named = f", named by {self.text_key}" if self.text_key else ""
        log_once(
            f"Detected in {self.folder}: {format.compression or 'plain'} records with {pixels} in "
            f"{format.image_key}, and {labels} in {format.label_key} that count from "
            f"{format.label_offset}; {len(class_names)} classes{named}."
        )


def record_files(folder: str, data: DataConfig) -> list[str]:
    """Paths under `folder` that look like TFRecords, or that a split's pattern asks for."""
    patterns = _patterns(data)
    depth = max([1, *(pattern.count("/") for pattern in patterns)])
    names = list(_files(folder, "", depth))
    asked = {name for pattern in patterns for name in matching(names, pattern)}
    return [
        name
        for name in names
        if _RECORD_NAME.fullmatch(posixpath.basename(name))
        or (name in asked and not name.lower().endswith(_SIDECARS))
    ]


def record_files_further_down(folder: str, data: DataConfig) -> list[str]:
    """Those of the one data set that the folders in `folder` hold, as an unpacked download's do."""
    tops = [name for name in storage.names_in(folder) if not name.startswith(_HIDDEN)]
    found = {top: record_files(storage.join(folder, top), data) for top in tops}
    sets = [top for top in tops if found[top]]
    if len(sets) > 1 and not all(map(splits_mentioned, sets)):
        raise UserError(
            f"{folder} holds records in several folders: {abbreviate(sets)}. Give one as "
            f"--data_dir, such as {storage.join(folder, sets[0])}.",
            code="several_data_sets",
        )
    return [storage.join(top, name) for top in sets for name in found[top]]


def _patterns(data: DataConfig) -> list[str]:
    return [pattern for name in CONFIGURABLE if (pattern := getattr(data.splits, name).files)]


def _files(root: str, under: str, depth: int) -> Iterator[str]:
    for name in storage.names_in(storage.join(root, under)):
        path = storage.join(under, name)
        if name.startswith(_HIDDEN):
            continue
        # In a bucket, asking about each of a thousand shards would take a minute.
        if "." in name or "-of-" in name or not storage.is_folder(storage.join(root, path)):
            yield path
        elif depth:
            yield from _files(root, path, depth - 1)


def _with_absent(names: Sequence[str]) -> list[str]:
    """Adds the files that names such as train-00003-of-00008 promise, so that they are missed."""
    series: dict[tuple[str, str, int], list[str]] = {}
    for name in names:
        if match := _SERIES.fullmatch(name):
            series.setdefault((match[1], match[3], int(match[4])), []).append(match[2])
    promised = set(names)
    for (before, after, total), numbers in series.items():
        first = int(max(map(int, numbers)) == total)  # Some count their shards from 1.
        width = min(map(len, numbers))
        promised.update(f"{before}{n:0{width}d}{after}" for n in range(first, first + total))
    return sorted(promised)


def _split_of(name: str) -> str | None:
    """A folder's word for a split outranks the file's, and a later word an earlier one."""
    return next((splits[-1] for splits in map(splits_mentioned, name.split("/")) if splits), None)
