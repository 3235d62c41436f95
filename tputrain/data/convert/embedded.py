"""What Parquet and WebDataset share: shards that hold both the images and their labels."""

from __future__ import annotations

import dataclasses
import functools
import glob
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any, NamedTuple

from hparams import urls
from hparams.errors import abbreviate
from input_pipeline.split_names import split_named
from tputrain.data.convert import advice, rows, table
from tputrain.data.convert.listing import Listing, Skipped
from tputrain.data.convert.lookup import count_distinct
from tputrain.data.convert.source import Source
from tputrain.data.files import File, SpoolWithFiles
from tputrain.data.spool import Scratch


class Sample(NamedTuple):
    image: File  # Named for its place in its shard.
    fields: dict[str, Any]
    split: str | None = None
    path: str | None = None  # Its own name, which is used if all the samples' differ.


class Samples(SpoolWithFiles[Sample]):
    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._images = Scratch()
        self._opener = functools.partial(_open, self._images)
        super().__init__(samples)

    def copy_of(self, name: str, content: bytes, shard: File) -> File:
        """An image that can be read in any order, for as long as anything refers to it."""
        address = self._images.add(content), len(content)
        return File(name, len(content), shard.modified, self._opener, address)

    def pack(self, value: Sample) -> tuple:
        return self.pack_file(value.image), *value[1:]

    def unpack(self, packed: Any) -> Sample:
        return Sample(self.unpack_file(packed[0]), *packed[1:])


def _open(scratch: Scratch, offset: int, size: int) -> IO[bytes]:
    return io.BytesIO(scratch.read(offset, size))


def split_of(shard: File) -> str | None:
    """Of `data/train-00000-of-00002.parquet`, or of `default/train/0000.parquet`."""
    return next(filter(None, map(split_named, shard.name.split("/")[:-3:-1])), None)


def check_splits(shards: list[File]) -> None:
    if any(map(split_of, shards)) and (others := [x.name for x in shards if not split_of(x)]):
        series = {re.sub(r"\d+(-of-.*|\.[a-z.]+)$", "[0-9]*", glob.escape(x)) for x in others}
        raise advice.Mendable(
            f"{abbreviate(others)}: not of a train, validation or test split, as the other files "
            "are. Rename them, or leave them out:",
            code="unknown_split",
            exclude=[f"/{pattern}" for pattern in sorted(series)],
        )


def listing(
    source: Source,
    samples: Samples,
    skipped: list[Skipped],
    label_column: str | None,
    class_names: Mapping[str, Sequence[str]] | None = None,
) -> Listing:
    """`label_column` is the one that the format marks, and gives way to the flag."""
    # A set that was made from URLs keeps them as its images' paths.
    paths = (urls.redact(sample.path) for sample in samples if sample.path)
    has_paths = count_distinct(paths) == len(samples)

    def named(sample: Sample) -> File:
        if has_paths and sample.path:
            return sample.image._replace(name=source.top + urls.redact(sample.path))
        return sample.image

    images = ((named(sample), sample.split) for sample in samples)
    request = source.request
    request = dataclasses.replace(request, label_column=request.label_column or label_column)
    records = (sample.fields for sample in samples)
    whole = table.of_records(source.path, records, images=images, class_names=class_names)
    found = rows.listing(dataclasses.replace(source, request=request), whole)
    is_told = source.split or any(line.startswith("Splits:") for line in found.taken)
    is_named = any(sample.split for sample in samples) and not is_told
    return dataclasses.replace(
        found,
        skipped=skipped + found.skipped,
        taken=found.taken + [f"Splits: the names of the files in {source.path}"] * is_named,
    )
