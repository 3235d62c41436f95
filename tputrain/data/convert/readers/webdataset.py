"""WebDataset shards: tars in which `KEY.jpg` has its label in `KEY.cls` or in `KEY.json`."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from hparams.errors import abbreviate, printable
from input_pipeline.text import decode_text
from tpu_utils import progress
from tputrain.api.base import as_list
from tputrain.data import images
from tputrain.data.convert import archives, table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels.sheet import Sheet
from tputrain.data.convert.readers import embedded, json_text
from tputrain.data.convert.readers.embedded import Sample
from tputrain.data.convert.readers.sources import DataSet
from tputrain.data.convert.stores import Stores
from tputrain.data.convert.table import Skipped
from tputrain.data.files import File

_SHARD = re.compile(r".*\.(tar|tgz|tar\.gz)", re.IGNORECASE | re.DOTALL)
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)  # The key ends at the first dot.
_CLASS = "cls"

Members = dict[str, dict[str, File]]  # By key, and then by extension.


def read(source: DataSet) -> Sheet | None:
    if source.request.labels or source.request.class_from:
        return None
    skipped: list[Skipped] = []
    store = Stores.SCRATCH
    if source.has_images:
        samples = _from_one_shard(source, skipped)
        store = source.input.images["store"][0].as_py()
    else:
        samples = _from_shards(source, skipped)
    if not samples:
        return None
    has_class = any(_CLASS in sample.fields for sample in samples)
    return embedded.sheet_of(source, samples, skipped, _CLASS if has_class else None, {}, store)


def _from_one_shard(source: DataSet, skipped: list[Skipped]) -> list[Sample]:
    """The input is the shard itself, or a folder into which one was unpacked."""
    endings = tuple(f".{kind}" for kind in {"json", *_label_kinds(source)})
    num_described = sum(file.name.lower().endswith(endings) for file in source.files)
    if 8 * num_described < len(source.input.images):  # Spares other inputs the grouping below.
        return []
    image_files = map(source.stores.file, table.rows(source.input.images))
    members = _grouped([*image_files, *source.files])
    if not _is_shard(members, source) or _are_class_folders(members, source):
        return []
    return list(_samples(members, source, skipped))


def _from_shards(source: DataSet, skipped: list[Skipped]) -> list[Sample]:
    shards = [file for file in source.files if _SHARD.fullmatch(file.name)]
    # A test split may have no labels, and so would not show the format.
    shards.sort(key=lambda shard: embedded.split_of(shard) == "test")
    samples = []
    for shard in progress.bar("Unpacking", None, "shard", iterable=shards, delay=2):
        files, unusable = archives.unpack(shard, source.request.encoding, source.stores)
        members = _grouped(files)
        if shard is shards[0]:
            if not _is_shard(members, source):
                _check_other_labels(shard, members)
                return []
            embedded.check_shards(shards)
            embedded.check_complete(shards, source)
        skipped += unusable
        for image, fields, _, _ in _samples(members, source, skipped):
            in_shard = image._replace(name=f"{shard.name}/{image.name}")
            samples.append(Sample(in_shard, fields, embedded.split_of(shard), image.name))
    return samples


def _check_other_labels(shard: File, members: Members) -> None:
    """A `.txt` beside each image is more often a caption than a label, so it takes the flag."""
    kinds = collections.Counter(x for files in members.values() for x in files if not _is_image(x))
    for kind, count in kinds.most_common(1):
        if 2 * count > len(members):
            raise AmbiguousInput(
                f"The samples in {printable(shard.name)} have no .cls or .json.",
                Reading(f"If their .{printable(kind)} files hold the labels", label_column=kind),
                code="ambiguous_label_column",
            )


def _is_image(kind: str) -> bool:
    return images.has_image_name(f".{kind}")


def _label_kinds(source: DataSet) -> set[str]:
    """Returns the extensions of the members whose text is a column."""
    return {_CLASS, *as_list(source.request.label_column)} - {"json"}


def _grouped(files: list[File]) -> Members:
    members: Members = collections.defaultdict(dict)
    for file in sorted(files, key=lambda file: file.name):
        parts = _MEMBER.fullmatch(file.name)
        if parts:
            members[parts[1]][parts[2].lower()] = file
    return members


def _is_shard(members: Members, source: DataSet) -> bool:
    kinds = {"json", *_label_kinds(source)}
    samples = [files for files in members.values() if any(map(_is_image, files))]
    return 2 * sum(bool(files.keys() & kinds) for files in samples) > len(samples)


def _are_class_folders(members: Members, source: DataSet) -> bool:
    """In class folders, files beside the images are mere notes, unless a flag points at them."""
    folders = {
        posixpath.dirname(key) for key, files in members.items() if any(map(_is_image, files))
    }
    if source.request.label_column or len(folders) == 1:
        return False
    labelled = {key: files[_CLASS] for key, files in members.items() if _CLASS in files}
    pairs = {(posixpath.dirname(key), _text(file, source)) for key, file in labelled.items()}
    return len(pairs) <= len(folders)


def _samples(members: Members, source: DataSet, skipped: list[Skipped]) -> Iterator[Sample]:
    asked = source.request.file_column
    for key, files in members.items():
        kinds = sorted(filter(_is_image, files), key=len)
        if len(kinds) > 1 and asked not in kinds:
            raise AmbiguousInput(
                f"The sample {printable(key)} has several images: {abbreviate(kinds)}.",
                *(Reading(f"To take each {kind}", file_column=kind) for kind in kinds),
                code="ambiguous_image_column",
            )
        if not kinds or (asked and asked not in kinds):
            if _CLASS in files or kinds:
                skipped.append(Skipped(key, f"the sample has no {asked or 'image'}"))
            continue
        fields: dict[str, Any] = {}
        if "json" in files:
            match json_text.values(_text(files["json"], source), printable(files["json"].name)):
                case [dict() as described]:
                    fields = described
                case [value]:
                    fields = {"json": value}
        for kind in sorted(files.keys() & _label_kinds(source)):
            label = _text(files[kind], source)
            fields[kind] = None if label == "-1" else label  # As timm's test splits have it.
        yield Sample(files[asked or kinds[0]], fields)


def _text(file: File, source: DataSet) -> str:
    json_text.check_size(file.size, printable(file.name))
    return decode_text(file.read(), source.request.encoding).strip()
