"""What Parquet and WebDataset share: shards that hold both the images and their labels."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hparams import urls
from hparams.errors import abbreviate
from input_pipeline.split_names import split_named
from tputrain.api.base import as_list
from tputrain.data.convert import inputs, table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import sheet
from tputrain.data.convert.labels.sheet import Sheet
from tputrain.data.convert.readers.sources import DataSet
from tputrain.data.convert.stores import Stores
from tputrain.data.convert.table import Skipped
from tputrain.data.files import File

_SERIES = re.compile(r"(.*-)\d+-of-(\d+)")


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


def check_complete(shards: list[File], source: DataSet) -> None:
    """Refuses a part of a data set, since it may lack classes, and its scores are not the set's."""
    names_one_shard = source.input.folder is None and len(shards) == 1
    if source.request.partial or names_one_shard:
        return
    cause = _cut_by_hub(shards, source) or _missing_from_series(shards, source)
    if cause:
        raise AmbiguousInput(
            cause, Reading("To convert this part", partial=True), code="incomplete_input"
        )


def _cut_by_hub(shards: list[File], source: DataSet) -> str | None:
    for shard in shards:
        name = shard.name.removeprefix(source.input.prefix)
        folder = posixpath.basename(posixpath.dirname(name) or source.input.folder or "")
        if folder.startswith("partial-") and split_named(folder):
            return (
                f"{source.path} is only a part of a data set: the Hub puts just the first 5 GB of "
                f"a large split into {folder}. For all of it, take the files of its main branch."
            )
    return None


def _missing_from_series(shards: list[File], source: DataSet) -> str | None:
    """Counts the files that are named like `train-00001-of-00008`. Excluded ones are present."""
    if len(as_list(source.request.input)) > 1:  # Another input may have the rest.
        return None
    matches = filter(None, (_SERIES.match(file.name) for file in shards))
    counts = collections.Counter(match.groups() for match in matches)
    for match in filter(None, (_SERIES.match(file.name) for file in source.input.excluded)):
        if match.groups() in counts:
            counts[match.groups()] += 1
    for (start, total), count in counts.items():
        if count < int(total):
            return (
                f"{source.path} has only {count} of the {int(total)} files {start}*. If its "
                "download was broken off, finish it."
            )
    return None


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
