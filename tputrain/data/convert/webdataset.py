"""WebDataset shards: tars in which `KEY.jpg` has its label in `KEY.cls` or in `KEY.json`."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hparams.errors import abbreviate, printable
from input_pipeline.text import decode_text
from tpu_utils import progress
from tputrain.api.base import as_list
from tputrain.data import images
from tputrain.data.convert import advice, archives, embedded, json_text
from tputrain.data.convert.embedded import Sample, Samples
from tputrain.data.convert.listing import Listing, Skipped
from tputrain.data.convert.source import Source
from tputrain.data.files import File

_SHARD = re.compile(r".*\.(tar|tgz|tar\.gz)", re.IGNORECASE | re.DOTALL)
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)  # The key ends at the first dot.
_CLASS = "cls"


def read(source: Source) -> Listing | None:
    if source.request.labels or source.request.class_from:
        return None
    shards = [file for file in source.files if _SHARD.fullmatch(file.name)]
    samples = Samples()
    skipped: list[Skipped] = []
    if _is_shard(source.files, source):
        samples = Samples(_samples(source.files, source, skipped))
    elif shards and not source.images.files:
        samples = _from_shards(shards, source, skipped)
    if not samples:
        return None
    marked = _CLASS if any(_CLASS in sample.fields for sample in samples) else None
    return embedded.listing(source, samples, skipped, marked)


def _from_shards(shards: list[File], source: Source, skipped: list[Skipped]) -> Samples:
    found = Samples()
    # A test split may have no labels, and so would not show the format.
    ordered = sorted(shards, key=lambda shard: embedded.split_of(shard) == "test")
    for shard in progress.bar("Unpacking", None, "shard", iterable=ordered, delay=2):
        with archives.unpacked(shard, source.request.encoding) as (members, left_out):
            if shard is ordered[0]:
                if not _is_shard(members, source, alone=False):
                    _explain_other_labels(shard, members)
                    return found
                embedded.check_splits(shards)
            skipped += left_out
            for sample in _samples(members, source, skipped):
                path = sample.image.name
                copy = found.copy_of(f"{shard.name}/{path}", sample.image.read(), shard)
                found.append(Sample(copy, sample.fields, embedded.split_of(shard), path))
    return found


def _explain_other_labels(shard: File, members: Sequence[File]) -> None:
    """A `.txt` beside each image is more often a caption than a label, so it takes the flag."""
    samples = _grouped(members).values()
    kinds = collections.Counter(kind for files in samples for kind in files if not _is_image(kind))
    for kind, count in kinds.most_common(1):
        if 2 * count > len(samples):
            raise advice.Mendable(
                f"The samples in {printable(shard.name)} have no .cls or .json. If their "
                f".{printable(kind)} files hold the labels:",
                code="ambiguous_label_column",
                label_column=[kind],
            )


def _is_image(kind: str) -> bool:
    return images.has_image_name(f".{kind}")


def _label_kinds(source: Source) -> set[str]:
    """The extensions of the members whose text is a column."""
    return {_CLASS, *as_list(source.request.label_column)} - {"json"}


def _grouped(members: Sequence[File]) -> dict[str, dict[str, File]]:
    """Each sample's files, by their extensions."""
    samples: dict[str, dict[str, File]] = collections.defaultdict(dict)
    for file in members:
        if parts := _MEMBER.fullmatch(file.name):
            samples[parts[1]][parts[2].lower()] = file
    return samples


def _is_shard(members: Sequence[File], source: Source, alone: bool = True) -> bool:
    """In class folders, files beside the images are mere notes, unless a flag points at them."""
    kinds = {"json", *_label_kinds(source)}
    endings = tuple(f".{kind}" for kind in kinds)
    if not any(file.name.lower().endswith(endings) for file in members):
        return False
    samples = {key: x for key, x in _grouped(members).items() if any(map(_is_image, x))}
    with_class = {key: files[_CLASS] for key, files in samples.items() if _CLASS in files}
    described = sum(bool(files.keys() & kinds) for files in samples.values())
    if 2 * described <= len(samples):
        return False
    folders = set(map(posixpath.dirname, samples))
    if not alone or source.request.label_column or len(folders) == 1:
        return True
    pairs = {(posixpath.dirname(key), _text(file, source)) for key, file in with_class.items()}
    return len(pairs) > len(folders)


def _samples(members: Sequence[File], source: Source, skipped: list[Skipped]) -> Iterator[Sample]:
    asked = source.request.file_column
    for key, files in _grouped(members).items():
        kinds = list(filter(_is_image, files))
        if len(kinds) > 1 and asked not in kinds:
            raise advice.Mendable(
                f"The sample {printable(key)} has several images: {abbreviate(kinds)}. Name the "
                "one to take:",
                code="ambiguous_image_column",
                file_column=min(kinds, key=len),
            )
        if not kinds or (asked and asked not in kinds):
            if _CLASS in files or kinds:
                skipped.append(Skipped(key, f"the sample has no {asked or 'image'}"))
            continue
        fields: dict[str, Any] = {}
        if file := files.get("json"):
            match json_text.values(_text(file, source), printable(file.name)):
                case [dict() as described]:
                    fields = described
                case [value]:
                    fields = {"json": value}
        for kind in sorted(files.keys() & _label_kinds(source)):
            label = _text(files[kind], source)
            fields[kind] = None if label == "-1" else label  # As timm's test splits have it.
        yield Sample(files[asked or kinds[0]], fields)


def _text(file: File, source: Source) -> str:
    json_text.check_size(file.size, printable(file.name))
    return decode_text(file.read(), printable(file.name), source.request.encoding).strip()
