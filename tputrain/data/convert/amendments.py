"""`--corrections` and `--groups`: tables, as `audit` writes them, that amend any input."""

from __future__ import annotations

import dataclasses
import unicodedata
from collections.abc import Iterator, Sequence

from hparams.errors import UserError, abbreviate, printable, unknown
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data import spreadsheet
from tputrain.data.class_names import tidy
from tputrain.data.convert import advice, columns, delimited
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.contents import Contents
from tputrain.data.convert.file_index import spelling, spelt_name
from tputrain.data.convert.listing import Example, Examples, Listing, Skipped
from tputrain.data.convert.lookup import Lookup
from tputrain.data.convert.source import Source
from tputrain.data.convert.table import Row, Rows


def applied(
    listing: Listing, classes: Classes, contents: Contents, request: Convert
) -> tuple[Listing, Classes]:
    """Classes keep their ids, even one that loses its last image."""
    for path in as_list(request.groups):
        listing = _grouped(listing, Source(path, [contents.file(path)], request))
    for path in as_list(request.corrections):
        listing, classes = _corrected(
            listing, classes, Source(path, [contents.file(path)], request)
        )
    return listing, classes


def _corrected(listing: Listing, classes: Classes, source: Source) -> tuple[Listing, Classes]:
    ids = dict(classes.ids)
    by_name = {tidy(name): class_id for class_id, name in enumerate(classes.names)}
    # Of two spellings of a class, the later is the one that the images have.
    spelt = {i: x for x, i in ids.items()} | {ids[x]: x for e in listing.examples for x in e.labels}
    is_multi_label = any(len(classes.of(labels)) != 1 for labels in listing.examples.label_sets)
    given: dict[int, set[str]] = {}
    changed: dict[int, Example] = {}
    excluded: dict[int, Skipped] = {}
    for at, origin, row in _rows(source, listing, {"label", "exclude"}):
        example = listing.examples[at]
        if (is_out := columns.mark(row.get("exclude") or "0")) not in (0, 1):
            raise UserError(
                f"{origin}: exclude must be true or false, not {row['exclude']!r}.", code="bad_cell"
            )
        if is_out:
            excluded.setdefault(at, Skipped(example.file.name, f"excluded by {origin}"))
        if at in excluded or (cell := row.get("label")) is None:
            continue
        names = [cell] if cell in by_name else [x.strip() for x in cell.split("|") if x.strip()]
        if strangers := [name for name in names if name not in by_name]:
            raise UserError(
                f"{origin}: {unknown('class', strangers[0], list(by_name)[:1000])}",
                code="unknown_class",
            )
        if not names and not is_multi_label:
            raise UserError(
                f"{origin}: the label is blank. Fill it in, or set exclude to true.",
                code="blank_label",
            )
        if given.setdefault(at, set(names)) != set(names):
            raise UserError(
                f"{origin}: an earlier row gives this image another label. Keep one.",
                code="conflicting_rows",
            )
        if set(names) == {tidy(classes.names[i]) for i in classes.of(example.labels)}:
            continue
        for class_id in (by_name[name] for name in names):
            ids[spelt.setdefault(class_id, f"class {class_id} of {source.path}")] = class_id
        labels = tuple(sorted({spelt[by_name[name]] for name in names}))
        changed[at] = example._replace(labels=labels, origin=origin)
    kept = ((at, example) for at, example in enumerate(listing.examples) if at not in excluded)
    examples, skipped = Examples(changed.get(at, x) for at, x in kept), list(excluded.values())
    if not examples:
        raise UserError(f"{source.path} excludes every image.", code="all_excluded")
    taken = f"Corrections: {source.path} relabels {len(changed):,} and excludes {len(skipped):,}"
    return dataclasses.replace(
        listing,
        examples=examples,
        skipped=listing.skipped + skipped,
        taken=[*listing.taken, taken],
    ), Classes(classes.names, ids)


def _grouped(listing: Listing, source: Source) -> Listing:
    """The file's groups join those that the input has, where they share an image."""
    owns: dict[int, str] = {}  # The groups of the images that it lists.
    parents: dict[str, str] = {}

    def root(group: str) -> str:
        while (parent := parents.get(group, group)) != group:
            parents[group] = parents.get(parent, parent)
            group = parent
        return group

    firsts: dict[str, str] = {}
    for at, _, row in _rows(source, listing, {"group"}):
        if group := unicodedata.normalize("NFKC", row["group"]):
            # Another audit numbers its groups from 1 again, so they are named for an image.
            example = listing.examples[at]
            own = owns[at] = example.group or f"with {printable(example.file.name)}"
            low, high = sorted((root(own), root(firsts.setdefault(group, own))))
            parents[high] = low
    examples = Examples(
        example._replace(group=root(owns.get(at, example.group)))
        for at, example in enumerate(listing.examples)
    )
    taken = [*listing.taken, f"Groups: {len(firsts):,} from {source.path}"]
    return dataclasses.replace(listing, examples=examples, taken=taken)


def _rows(source: Source, listing: Listing, needed: set[str]) -> Iterator[tuple[int, str, dict]]:
    """For each row, its example's place in the listing, its own place, and its cells by title."""
    titles, rows = _titled(source, needed)
    places = Lookup(listing.examples, lambda example: (spelt_name(example.file),))
    absent = []
    for line, cells, *_ in rows:
        if len(cells) > len(titles):
            raise UserError(
                f"{source.path}, line {line}: this row has more cells than the header.",
                code="malformed_row",
            )
        row = dict.fromkeys(titles, "") | dict(
            zip(titles, map(spreadsheet.unescaped, cells), strict=False)
        )
        if found := list(places.entries(spelling(row["file"]))):
            yield found[-1][0], f"{source.path}, line {line}", row
        elif row["file"] and row["file"].lower() != "file":
            absent.append(row["file"])
    if absent:
        cause = (
            f"{source.path} has {len(absent):,} file(s) that the input lacks: {abbreviate(absent)}."
        )
        if len(absent) == len(rows):
            raise UserError(
                f"{cause} Give --input as it was when the data was converted.",
                code="no_matching_images",
            )
        advice.doubt(cause, code="missing_images")


def _titled(source: Source, needed: set[str]) -> tuple[list[str], Sequence[Row]]:
    for delimiter in delimited.DELIMITERS:
        rows = Rows(delimited.rows(source.text, delimiter, source.path))
        for at, row in enumerate(rows[:20]):
            titles = [cell.lower() for cell in row.cells]
            if "file" in titles and needed.intersection(titles):
                return titles, rows[at + 1 :]
    others = " or ".join(f"`{title}`" for title in sorted(needed))
    raise UserError(
        f"{source.path} needs a header with `file` and {others}.", code="missing_column"
    )
