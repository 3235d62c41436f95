"""Parquet: with images inside, as the Hugging Face Hub stores sets, or as a table of labels."""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import posixpath
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hparams.errors import UserError, abbreviate
from input_pipeline.split_names import split_named
from tpu_utils import progress
from tputrain.api.base import as_list
from tputrain.data.convert import archives, inputs
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import sheet
from tputrain.data.convert.labels.sheet import Sheet, role
from tputrain.data.convert.readers import embedded, json_text
from tputrain.data.convert.readers.embedded import Sample
from tputrain.data.convert.readers.sources import DataSet, LabelFile
from tputrain.data.convert.table import Skipped
from tputrain.data.files import File

SUFFIX = ".parquet"
_VALUE_BYTES = 256  # What each value is taken to need in memory, beside its content.
_BATCH_BYTES = 2**28
_SMALL_BYTES = 2**23  # A larger file is not read twice, so its repeats are counted as they come.

Record = dict[str, Any]
ClassNames = dict[str, list[str]]  # By column.


def read_labels(source: LabelFile) -> Sheet | None:
    return label_sheet(source.file, source.path) if source.has_suffix(SUFFIX) else None


def label_sheet(file: File, path: str) -> Sheet:
    with _opened(file) as stored:
        names = _class_names(stored, file)
        return sheet.of_records(path, _records(stored, file), class_names=names)


def read(source: DataSet) -> Sheet | None:
    shards = [file for file in source.files if file.name.lower().endswith(SUFFIX)]
    if not shards or source.has_other_labels():
        return None
    with _opened(shards[0]) as stored:
        if source.has_images and not any(map(_holds_image, stored.schema_arrow.types)):
            return None  # It is a table for --labels.
        names = _class_names(stored, shards[0])
    embedded.check_shards(shards)
    _check_one_set(shards, source)
    embedded.check_complete(shards, source)
    samples = []
    skipped = []
    for shard in progress.bar("Unpacking", None, "file", iterable=shards, delay=2):
        for found in _samples(shard, names, source):
            if isinstance(found, Skipped):
                skipped.append(found)
            else:
                samples.append(found)
    if not samples:
        why = f" {skipped[0].path}: {skipped[0].reason}." if skipped else ""
        raise UserError(
            f"No row of {source.path} holds a labelled image.{why} Fetch the set's training split, "
            "with its images.",
            code="no_labels",
        )
    label_header = min(names) if len(names) == 1 else None
    return embedded.sheet_of(source, samples, skipped, label_header, names)


def _samples(shard: File, names: ClassNames, source: DataSet) -> Iterator[Sample | Skipped]:
    with _opened(shard) as stored:
        column = _image_column(stored, shard, source.request.file_column)
        if _class_names(stored, shard) != names:
            raise UserError(
                f"{shard.name} has other class names than the first file. Give one set's files.",
                code="mismatched_classes",
            )
        for number, record in enumerate(_records(stored, shard, column)):
            name = f"{shard.name}[{number}]"
            value = record.pop(column)
            image = value if isinstance(value, dict) else {"bytes": value}
            if not image["bytes"]:
                yield Skipped(name, "the row holds no image")
            elif _is_withheld(record, names, source):
                yield Skipped(name, "its label is not published")
            else:
                copy = source.stores.copy(name, io.BytesIO(image["bytes"]), shard.modified)
                yield Sample(copy, record, embedded.split_of(shard), image.get("path"))


def _is_withheld(record: Record, names: ClassNames, source: DataSet) -> bool:
    """The Hub's -1 is an unknown class, and never an image of no class."""
    columns = as_list(source.request.label_column) or names
    return bool(columns) and all(column in names and record.get(column) == -1 for column in columns)


def _check_one_set(shards: list[File], source: DataSet) -> None:
    """A repository may hold several configurations of the same images."""
    sets = collections.defaultdict(set)  # The folders of each. A lone file counts as its own.
    for shard in shards:
        folder = posixpath.dirname(shard.name)
        home = posixpath.dirname(folder) if split_named(posixpath.basename(folder)) else folder
        sets[home].add(inputs.exclude_pattern(folder or shard.name))
    if len(sets) > 1 and embedded.split_of(shards[0]):
        readings = []
        for home in sorted(sets, reverse=True):
            others = sorted(x for other in sets if other != home for x in sets[other])
            readings.append(Reading(f"To take {home or 'the top one'}", exclude=others))
        raise AmbiguousInput(
            f"{source.path} holds Parquet sets in several folders: {abbreviate(sorted(sets))}.",
            *readings,
            code="several_data_sets",
        )


@contextlib.contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    try:
        with file.open() as stream:
            if stream.read(32).startswith(b"version https://git-lfs"):
                raise UserError(
                    f"{file.name} is only Git LFS's pointer. Run `git lfs pull` there.",
                    code="git_lfs_pointer",
                )
            # A bucket's files do not say whether they are closed, which pyarrow asks.
            handle = SimpleNamespace(
                read=stream.read, seek=stream.seek, tell=stream.tell, closed=False
            )
            content = pa.PythonFile(handle, "r")
            stored = pq.ParquetFile(content, page_checksum_verification=True)
            _check_limits(stored, file)
            if file.size <= _SMALL_BYTES:
                archives.check_expansion(file, _repeated_bytes(content, stored.metadata))
            yield stored
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno:  # The disk's fault, not the file's.
            raise
        raise UserError(
            f"{file.name} cannot be read as Parquet ({str(error).strip().rstrip('.')[:200]}). "
            "Fetch or write it again.",
            code="damaged_input",
        ) from None


def _check_limits(stored: pq.ParquetFile, file: File) -> None:
    level = [field.type for field in stored.schema_arrow]
    for _ in range(json_text.MAX_DEPTH):
        level = [kind.field(at).type for kind in level for at in range(kind.num_fields)]
    if level:
        raise UserError(
            f"{file.name} is nested over {json_text.MAX_DEPTH} levels deep, which is the limit. "
            "Keep only the images and their labels.",
            code="nested_too_deep",
        )
    archives.check_expansion(file, sum(map(sum, _sizes(stored))))


def _repeated_bytes(content: pa.NativeFile, metadata: pq.FileMetaData) -> int:
    """What the values that are stored once, in a dictionary, add up to. It expands none."""
    leaves = [metadata.schema.column(at) for at in range(metadata.num_columns)]
    texts = [at for at, leaf in enumerate(leaves) if leaf.physical_type == "BYTE_ARRAY"]
    reader, total = pq.ParquetFile(content, metadata=metadata, read_dictionary=texts).reader, 0
    for group, (at, leaf) in itertools.product(range(metadata.num_row_groups), enumerate(leaves)):
        chunk = metadata.row_group(group).column(at)
        if leaf.physical_type == "FIXED_LEN_BYTE_ARRAY":
            total += leaf.length * chunk.num_values
        elif at in texts and chunk.has_dictionary_page:
            # A column that cannot be read in this way is left to the count in `_records`.
            with contextlib.suppress(pa.ArrowException, OSError):
                column = reader.read_row_group(group, [at], use_threads=False).column(0)
                total += sum(map(_expanded_bytes, column.chunks))
    return total


def _expanded_bytes(values: pa.Array) -> int:
    if pa.types.is_dictionary(values.type):
        return pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    if pa.types.is_struct(values.type):
        return sum(map(_expanded_bytes, values.flatten()))
    return _expanded_bytes(values.values) if values.type.num_fields else 0


def _sizes(stored: pq.ParquetFile) -> list[list[int]]:
    """What each column of each row group takes up once it is read, as far as the file says."""
    groups = map(stored.metadata.row_group, range(stored.num_row_groups))
    chunks = (map(group.column, range(group.num_columns)) for group in groups)
    return [
        [x.total_uncompressed_size + _VALUE_BYTES * x.num_values for x in row] for row in chunks
    ]


def _records(
    stored: pq.ParquetFile, file: File, image_column: str | None = None
) -> Iterator[Record]:
    columns = [
        f.name for f in stored.schema_arrow if f.name == image_column or not _holds_image(f.type)
    ]
    expanded = 0
    for group, sizes in enumerate(_sizes(stored)):
        # A value that is stored once may be every row's, and as large as its whole column.
        size = max(1, min(1024, _BATCH_BYTES // max(1, sum(sizes))))
        for batch in stored.iter_batches(size, [group], columns, use_threads=False):
            batch = batch.cast(
                pa.schema(
                    f.with_type(f.type.value_type) if pa.types.is_dictionary(f.type) else f
                    for f in batch.schema
                )
            )
            expanded += batch.nbytes
            archives.check_expansion(file, expanded)
            yield from batch.to_pylist()


def _holds_image(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return (
        pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
    )


def _image_column(stored: pq.ParquetFile, file: File, asked: str | None) -> str:
    found = [field.name for field in stored.schema_arrow if _holds_image(field.type)]
    if asked in found or (len(found) == 1 and not asked):
        return asked or found[0]
    if not found:
        titles = abbreviate(stored.schema_arrow.names, 12)
        raise UserError(
            f"{file.name} holds no images; its columns are {titles}. "
            "If it names image files, give their folder as --input and this file as --labels.",
            code="no_images",
        )
    found.sort(key=lambda name: role(name) != "file")
    raise AmbiguousInput(
        f"{file.name} has images in these columns: {abbreviate(found)}.",
        *(Reading(f"To take {name}", file_column=name) for name in found),
        code="ambiguous_image_column",
    )


def _class_names(stored: pq.ParquetFile, file: File) -> ClassNames:
    """Those of the columns that the Hub's library has marked as ClassLabel."""
    text = (stored.schema_arrow.metadata or {}).get(b"huggingface", b"").decode()
    match json_text.values(text, f"The description in {file.name}"):
        case [{"info": {"features": features}}]:
            return dict(_class_labels(features, ""))
    return {}


def _class_labels(feature: Any, title: str) -> Iterator[tuple[str, list[str]]]:
    match feature:
        case {"_type": "ClassLabel", "names": [_, *_] as names}:
            yield title, list(map(str, names))
        case {"_type": str(), "feature": inner} | [inner]:
            yield from _class_labels(inner, title)
        case dict() if "_type" not in feature:
            for key, inner in feature.items():
                yield from _class_labels(inner, f"{title}.{key}" if title else key)
