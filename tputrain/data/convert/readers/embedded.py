"""What Parquet and WebDataset share: shards that hold both the images and their labels."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hparams import urls
from hparams.errors import abbreviate, warn
from input_pipeline.split_names import split_named
from tputrain.data.convert import inputs, table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import sheet
from tputrain.data.convert.labels.sheet import Sheet
from tputrain.data.convert.readers.sources import DataSet
from tputrain.data.convert.stores import Stores
from tputrain.data.convert.table import Skipped
from tputrain.data.files import File


class Sample(NamedTuple):
    image: File  # Named for its place in its shard.
    fields: dict[str, Any]
    split: str | None = None
    path: str | None = None  # Its own name, which is used if all the samples' differ.


def split_of(shard: File) -> str | None:
    """Of `data/train-00000-of-00002.parquet`, or of `default/train/0000.parquet`."""
    *_, folder, name = ["", *shard.name.split("/")]
    return split_named(name) or split_named(folder)


def check_shards(shards: list[File]) -> None:
    others = [shard.name for shard in shards if not split_of(shard)]
    if others and len(others) < len(shards):
        series = {
            re.sub(r"\d+(-of-.*|\.[a-z.]+)$", "[0-9]*", inputs.exclude_pattern(x)) for x in others
        }
        raise AmbiguousInput(
            f"{abbreviate(others)}: not of a train, validation or test split, as the other files "
            "are. If they belong to one, rename them.",
            Reading("To leave them out", exclude=sorted(series)),
            code="unknown_split",
        )
    partial = sorted({x for shard in shards for x in re.findall(r"(partial-\w+)/", shard.name)})
    if partial:
        warn(
            f"This is only a part of the data set: the Hub puts just the first 5 GB of a large set "
            f"into {abbreviate(partial)}. For all of it, take the files of its main branch.",
            code="incomplete_input",
        )


def sheet_of(
    source: DataSet,
    samples: list[Sample],
    skipped: list[Skipped],
    label_header: str | None,
    class_names: Mapping[str, Sequence[str]],
    store: int = Stores.SCRATCH,
) -> Sheet:
    """`label_header` is the column that the format marks as the labels."""
    files = [sample.image for sample in samples]
    # A set that was made from URLs keeps them as its images' paths.
    paths = [urls.redact(sample.path) for sample in samples if sample.path]
    if len(set(paths)) == len(samples):
        names = (source.input.prefix + path for path in paths)
        files = [file._replace(name=name) for file, name in zip(files, names, strict=True)]
    splits = [sample.split for sample in samples]
    notes = [f"Splits: the names of the files in {source.path}"] if any(splits) else []
    return sheet.of_records(
        source.path,
        (sample.fields for sample in samples),
        images=table.with_columns(table.of_files(files, store), split=table.strings(splits)),
        label_headers=[label_header] if label_header else [],
        class_names=class_names,
        split=source.input.split if len(set(splits)) == 1 else None,
        skipped=skipped,
        notes=notes,
    )
