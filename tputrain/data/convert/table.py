"""The table that passes through the stages of a conversion. It has a row for each image.

Stages add columns and replace them, and never reorder the rows:

    inputs       file, store, offset, size, modified     where the image is
    labels       labels, split, group, weight, skipped   what the input says about it
    classes      labels                                  now class ids
    examine      width, height, file_digest, pixel_digest, is_plain, keeps_size, thumbnail
    identity     last_split, shard, record, decision, was, earlier_*   what --data_dir knows
    corrections  labels, skipped, decision, was, decided_split
    group        group, unit
    split        split

`skipped` is null, or the reason why the image is left out. An image's labels are packed into one
string, since Arrow can compare and count strings, but not lists. Null means unlabelled, and the
empty string means that the image shows no class.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import printable
from tputrain.data.files import File

Column: TypeAlias = pa.Array | pa.ChunkedArray

ADDRESS = pa.schema(
    {
        "file": pa.string(),
        "store": pa.int32(),  # A position in `Stores`. Null if the image is not in the input.
        "offset": pa.int64(),
        "size": pa.int64(),
        "modified": pa.int64(),
    }
)
_SEPARATOR = "\x1f"
_BATCH_ROWS = 4096  # Only so many rows are Python objects at a time.

# Arrow's own allocator keeps freed memory where NumPy and Python cannot use it again.
pa.set_memory_pool(pa.system_memory_pool())


class Skipped(NamedTuple):
    path: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Listing:
    """The table as the input gives it, before any image is decoded."""

    table: pa.Table
    origins: dict[str, str]  # For each label, where it is first written.
    taken: list[str]  # Sentences that say where the labels, splits and groups come from.
    missing: list[Skipped] = dataclasses.field(default_factory=list)  # Named, but not there.
    class_names: list[str] | None = None  # If the input brings its own.
    numbers_are_ids: bool = True  # False where `7` is just a name, as a folder's is.


def of_files(files: Iterable[File], store: int) -> pa.Table:
    rows = ((printable(x.name), store, x.offset, x.size, x.modified) for x in files)
    # Taking rows from a column of strings is quick only if it is in one piece.
    return from_rows(rows, ADDRESS).combine_chunks()


def from_rows(rows: Iterable[Sequence[Any]], schema: pa.Schema) -> pa.Table:
    remaining = iter(rows)
    batches = []
    while batch := list(itertools.islice(remaining, _BATCH_ROWS)):
        batches.append(pa.record_batch(list(zip(*batch, strict=True)), schema=schema))
    return pa.Table.from_batches(batches, schema)


def strings(texts: Iterable[str | None]) -> pa.ChunkedArray:
    return from_rows(((text,) for text in texts), pa.schema({"text": pa.string()}))["text"]


def release_memory() -> None:
    """Gives back what a stage has freed. The next one needs pieces of other sizes."""
    pa.default_memory_pool().release_unused()


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    """Joins tables end to end. A column that one of them lacks is null there."""
    if len(tables) == 1:
        return tables[0]
    return pa.concat_tables(tables, promote_options="default").combine_chunks()


def with_columns(table: pa.Table, **columns: Column | np.ndarray | None) -> pa.Table:
    """Adds or replaces columns. None gives a column of strings that are all null."""
    given = {
        name: pa.nulls(len(table), pa.string()) if column is None else column
        for name, column in columns.items()
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | given)


def labelled(images: pa.Table, labels: Column | None, **columns: Any) -> pa.Table:
    """Adds the columns of the stage `labels`, with defaults for those that are not given."""
    weight = np.ones(len(images), np.float32)
    defaults = {"split": None, "group": None, "weight": weight, "skipped": None}
    return with_columns(images, labels=labels, **defaults | columns)


def skip(table: pa.Table, where: np.ndarray, reason: str | Column) -> pa.Table:
    """Leaves images out. One that is skipped already keeps its first reason."""
    if not where.any():
        return table
    return with_columns(table, skipped=pc.if_else(where & is_kept(table), reason, table["skipped"]))


def is_kept(table: pa.Table) -> np.ndarray:
    return ~is_set(table["skipped"])


def kept(table: pa.Table, column: str) -> pa.ChunkedArray:
    """Returns a column's values for the images that are not skipped."""
    return table[column].filter(is_kept(table))


def is_set(column: Column) -> np.ndarray:
    return to_numpy(column.is_valid())


def equals(column: Column, other: Any) -> np.ndarray:
    """Compares with a value or another column. A null equals nothing."""
    return to_numpy(pc.equal(column, other).fill_null(False))


def is_among(column: Column, texts: Iterable[str]) -> np.ndarray:
    return to_numpy(pc.is_in(column, pa.array(list(texts), pa.string())))


def to_numpy(column: Column) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)


def values(column: Column) -> Iterator[Any]:
    """Iterates over a column's values as Python objects."""
    for start in range(0, len(column), _BATCH_ROWS):
        yield from column.slice(start, _BATCH_ROWS).to_pylist()


def rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(_BATCH_ROWS):
        yield from batch.to_pylist()


def distinct(column: Column) -> list[Any]:
    """Returns the different values that are not null, in the order of their first rows."""
    return pc.unique(column).drop_null().to_pylist()


def counts(column: Column) -> dict[Any, int]:
    """Counts each value that is not null."""
    counted = pc.value_counts(column.drop_null())
    return dict(zip(counted.field(0).to_pylist(), counted.field(1).to_pylist(), strict=True))


def encode(column: Column) -> tuple[list[Any], np.ndarray]:
    """Returns the different values, null too, and each row's position among them."""
    different = pc.unique(column)
    return different.to_pylist(), to_numpy(pc.index_in(column, different))


def origins(labels: Column, place_of: Callable[[int], str]) -> dict[str, str]:
    """Returns the place of each label's first row, given a column of packed labels."""
    found: dict[str, str] = {}
    different = pc.unique(labels).drop_null()
    first_rows = pc.index_in(different, labels)
    for packed, row in zip(different.to_pylist(), first_rows.to_pylist(), strict=True):
        for label in unpack(packed):
            if label not in found:
                found[label] = place_of(row)
    return found


def map_distinct(column: Column, function: Callable[[Any], Any], kind: Any = "string") -> pa.Array:
    """Applies a function to a column, with one call for each different value. Nulls stay null."""
    different, positions = encode(column)
    results = [None if value is None else function(value) for value in different]
    return pa.array(results, kind).take(positions)


def hashes(column: Column) -> np.ndarray:
    """Stands in for long strings in sorts and joins. It differs from process to process."""
    return np.fromiter(map(hash, values(column)), np.int64, len(column)).view(np.uint64)


def take(column: Column, positions: np.ndarray) -> Column:
    """Like `Array.take`, but a position of -1 gives null."""
    return column.take(pa.array(positions, mask=positions < 0))


def replace(column: Column, by_row: Mapping[int, Any]) -> Column:
    """Returns the column with new values in some rows."""
    if not by_row:
        return column
    positions = np.full(len(column), -1, np.int32)
    positions[list(by_row)] = np.arange(len(by_row))
    new_values = pa.array(list(by_row.values()), column.type)
    return pc.if_else(positions >= 0, take(new_values, positions), column)


def name_at(table: pa.Table, row: int | np.integer) -> str:
    return table["file"][int(row)].as_py()


def first_name(table: pa.Table, where: np.ndarray) -> str:
    """Returns the name of the first such image, as an example for a message."""
    return name_at(table, where.argmax())


def pack(labels: Iterable[str | int]) -> str:
    return _SEPARATOR.join(map(str, sorted(set(labels))))


def unpack(packed: str) -> list[str]:
    return packed.split(_SEPARATOR) if packed else []


def class_ids(packed: str) -> list[int]:
    return [int(label) for label in unpack(packed)]


def pack_lists(lists: Column) -> Column:
    """Packs a column of lists that are sorted already."""
    return pc.binary_join(lists.cast(pa.list_(pa.string())), _SEPARATOR)


def labels_in(column: Column) -> set[str]:
    return {label for packed in distinct(column) for label in unpack(packed)}
