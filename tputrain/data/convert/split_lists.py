"""`--split_list`: a list of one split's files, or a table that gives each file its split."""

from __future__ import annotations

import array
import dataclasses
import itertools
import posixpath
import re
from collections.abc import Iterator

from hparams.errors import UserError, abbreviate, printable
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.convert import advice, columns, delimited, hints, json_labels, rows, split_cells
from tputrain.data.convert.contents import Contents, with_split
from tputrain.data.convert.file_index import FileIndex
from tputrain.data.convert.listing import Examples, Listing, Skipped
from tputrain.data.convert.source import Source
from tputrain.data.convert.table import Row, Rows, Table, role
from tputrain.data.spool import Spool


def applied(listing: Listing, contents: Contents, request: Convert, index: FileIndex) -> Listing:
    """Images that no list has are left out, or are for training if no list has any of those.
    `index` is of the listing's images, in its order."""
    if not request.split_list:
        _doubt(listing, contents, request, index)
        return listing
    # By image, as the index has them: its entry in `listed`, which has a split and its origin.
    entries, listed = array.array("i", [-1]) * len(listing.examples), Spool[tuple[str, str]]()
    has_train = False
    skipped, taken = list(listing.skipped), [x for x in listing.taken if not x.startswith("Splits")]
    for stated, path in map(with_split, as_list(request.split_list)):
        source = Source(path, [file := contents.file(path)], request, index, split=stated)
        table = _table(source, posixpath.dirname(file.name))
        named = set()
        for at, (row, split) in enumerate(_splits(table, source)):
            name, origin = row.cells[table.file_column or 0], table.place(row)
            if not (found := rows.find(name, index, table, split, origin)):
                may_be_title = at == 0 and table.unit == "line" and row == table.rows[0]
                skipped += [Skipped(name, f"no such image ({origin})")] * (not may_be_title)
                continue
            if entries[found[0]] < 0:
                entries[found[0]] = len(listed)
                listed.append((split, origin))
            elif (first := listed[entries[found[0]]])[0] != split:
                raise UserError(
                    f"{origin}: {name} is also on {first[1]}, in another split.",
                    code="conflicting_rows",
                )
            named.add(split)
        has_train |= "train" in named
        if not named:
            raise UserError(
                f"--split_list={path} names none of the labelled images.", code="no_matching_images"
            )
        taken.append(f"Splits: {path} lists {', '.join(sorted(named))}")
    rest, examples = "skip" if has_train else "train", Examples()
    for example, entry in zip(listing.examples, entries, strict=True):
        if (split := listed[entry][0] if entry >= 0 else rest) == "skip":
            skipped.append(Skipped(example.file.name, "in no split of --split_list"))
        else:
            examples.append(example._replace(split=split))
    return dataclasses.replace(listing, examples=examples, skipped=skipped, taken=taken)


def _table(source: Source, folder: str) -> Table:
    if json_labels.is_json(source):
        return dataclasses.replace(json_labels.file_table(source), folder=folder)
    fits = bytes(source.images.has(x, folder) for _, x in delimited.numbered_lines(source.text))
    is_list = 2 * sum(fits) >= len(fits)
    table = None if is_list else delimited.find(source.text, source.path, source.images)
    lines = Rows(
        Row(n, [re.sub(r'^"(.*)"$', r"\1", x)]) for n, x in delimited.numbered_lines(source.text)
    )
    return dataclasses.replace(table or Table(source.path, [""], lines, 0), folder=folder)


def _splits(table: Table, source: Source) -> Iterator[tuple[Row, str]]:
    others = [column for column in range(len(table.titles)) if column != table.file_column]
    is_data = bytes(source.images.has(row.cells[table.file_column or 0]) for row in table.rows)
    cells = columns.by_column(table, is_data, table.file_column)
    found = [
        c
        for c in others
        if role(table.titles[c]) == "split" or split_cells.seem_splits(table.titles[c], cells[c])
    ]
    split = source.split or (None if found else split_cells.split_of_file(source.files[0].name))
    if split:
        return ((row, split) for row in table.rows)
    if not found and len(others) != 1:
        raise UserError(
            f"Nothing says which split {source.path} lists. Put that first, as in "
            f"--split_list=validation={source.path}.",
            code="unknown_split",
        )
    column = (found or others)[0]
    meanings = split_cells.meanings(table, column, cells[column], source.request.split_values)
    return (
        (row, meanings.get(row.cells[column], "train"))
        for row in itertools.compress(table.rows, is_data)
    )


def _doubt(listing: Listing, contents: Contents, request: Convert, index: FileIndex) -> None:
    is_drawn = listing.examples.splits <= {None, "train"}
    is_asked = request.split or request.resplit or request.split_column
    if is_drawn and not is_asked and (flags := hints.own_splits(contents, request, index)):
        advice.doubt(
            "Drawing a split, though the set's own seems to be in "
            f"{printable(abbreviate(flags['split_list']))}. To keep that:",
            code="unused_splits",
            **flags,
        )
