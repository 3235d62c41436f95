"""`--labels`: a table of files and their labels, or one label a line."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import logging
import re
from collections.abc import Collection

from hparams.errors import UserError, abbreviate, printable
from input_pipeline.split_names import split_named
from input_pipeline.text import read_text
from tputrain.data.class_names import tidy
from tputrain.data.convert import cells as label_cells
from tputrain.data.convert import table as tables
from tputrain.data.convert.file_index import FileIndex, spelling
from tputrain.data.convert.listing import Example, Listing, Skipped
from tputrain.data.files import File
from tputrain.data.images import has_image_name

_log = logging.getLogger(__name__)
_STRAY = 0.2  # Of the images. If more have several labels, that is taken as meant.


def read(
    path: str, images: list[File], class_names: Collection[str] = (), encoding: str | None = None
) -> Listing:
    text, index = read_text(path, encoding), FileIndex(images)
    if table := tables.find(text, path, index):
        listing = _from_table(table, path, index, label_cells.labels(table, path, class_names))
    else:
        listing = _from_lines(text, path, images)
    if not listing.examples:
        raise UserError(f"{path} gives no image a label. Fill in its label column.")
    seen = {e.file.name for e in listing.examples} | {s.path for s in listing.skipped}
    unlisted = [Skipped(i.name, "not in the label file") for i in images if i.name not in seen]
    return Listing(_with_folder_splits(listing.examples), listing.skipped + unlisted)


def _from_table(
    table: tables.Table, path: str, index: FileIndex, of_rows: list[list[str]]
) -> Listing:
    examples: dict[str, Example] = {}
    spellings: dict[str, str] = {}
    lines = collections.defaultdict(list)
    skipped = []
    for row, labels in zip(table.rows, of_rows, strict=True):
        line, cells = row
        origin, name = f"{path}, line {line}", cells[table.file]
        _check_quotes(row, table, index, origin)
        found = index.find(name)
        if len(found) > 1:
            paths = printable(abbreviate([file.name for file in found]))
            raise UserError(f"{origin}: {name} could be any of {paths}. Write its whole path.")
        if not name and not labels:  # A row of units or totals.
            continue
        if not found or not labels:
            reason = f"line {line} gives it no label" if found else f"no such image (line {line})"
            skipped.append(Skipped(found[0].name if found else name, reason))
            continue
        file = found[0]
        if spellings.setdefault(file.name, spelling(name)) != spelling(name):
            raise UserError(
                f"{origin}: {name} and {spellings[file.name]} both lead to {printable(file.name)}. "
                "Write the paths as they are below --input."
            )
        extras = {role: cells[column] for role, column in table.optional.items()}
        example = Example(
            file,
            tuple(labels),
            _split(extras["split"], origin) if "split" in extras else None,
            _weight(extras.get("weight", ""), origin),
            extras.get("group", ""),
            origin,
        )
        examples[file.name] = _merged(examples.get(file.name, example), example)
        lines[file.name].append(line)
    if all(len(set(labels)) <= 1 for labels in of_rows):
        _warn_of_stray_repeats(examples, lines, path)
    skipped = [entry for entry in skipped if entry.path not in examples]
    return Listing([examples[name] for name in sorted(examples)], skipped)


def _check_quotes(row: tables.Row, table: tables.Table, index: FileIndex, origin: str) -> None:
    """Only a cell that is not used may have several lines, and it may not swallow other rows."""
    later_lines = "\n".join(cell.partition("\n")[2] for cell in row.cells)
    words = re.split(r'[\n,;\t|"]', later_lines)
    if any("\n" in row.cells[column] for column in (table.file, *table.labels)) or any(
        has_image_name(word) and index.find(word) for word in words
    ):
        raise UserError(f"{origin}: a cell runs over several lines. Is a quote missing?")


def _weight(cell: str, origin: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise UserError(f"{origin}: the weight {cell} is ambiguous. Write it without a comma.")
    # A mark before three digits and another kind of mark can only be grouping thousands.
    digits = re.sub(r"([,. ])(?=\d{3}(?!\1)[,.])", "", cell).replace(",", ".")
    with contextlib.suppress(ValueError):
        if 0 <= (weight := float(digits or 1)) < 1e30:
            return weight
    raise UserError(f"{origin}: the weight {cell!r} must be a number, 0 or more.")


def _split(cell: str, origin: str) -> str:
    if split := split_named(cell):
        return split
    raise UserError(f"{origin}: the split {cell!r} must be train, validation or test.")


def _merged(first: Example, again: Example) -> Example:
    """An image on several rows has all their labels."""
    if (first.split, first.weight, first.group) != (again.split, again.weight, again.group):
        raise UserError(
            f"{again.origin}: this image is also on {first.origin}, with another weight, group "
            "or split. Make the rows agree."
        )
    return dataclasses.replace(first, labels=tuple(sorted({*first.labels, *again.labels})))


def _warn_of_stray_repeats(
    examples: dict[str, Example], lines: dict[str, list[int]], path: str
) -> None:
    places = [
        f"{printable(name)} (lines {' and '.join(map(str, lines[name]))})"
        for name, example in examples.items()
        if len(example.labels) > 1
    ]
    if 0 < len(places) <= max(1, _STRAY * len(examples)):
        _log.warning(
            "%s lists %s images again with another label, which makes the whole set multi-label: "
            "%s. If that is a slip, delete the wrong rows and convert into a new folder.",
            *(path, f"{len(places):,} of {len(examples):,}", abbreviate(places, 10)),
        )


def _from_lines(text: str, path: str, images: list[File]) -> Listing:
    lines = [(n, tidy(line)) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    advice = f"Write rows such as: {printable(images[0].name)},LABEL"
    has_columns = all(re.search("[,;\t]", content) for _, content in lines)
    for line, content in lines:
        words = re.split(r'[\s,;|"]', content)
        if any(map(has_image_name, words)) or (has_columns and not any(map(tables.role, words))):
            raise UserError(
                f"{path}, line {line}: {content!r} is not an image of --input with its label, and "
                f"nor is any other row. {advice}"
            )
    if (
        lines
        and tables.role(lines[0][1]) == "label"
        and lines[0][1] not in dict(lines[1:]).values()
    ):
        lines = lines[1:]
    if len(lines) != len(images):
        raise UserError(
            f"{path} names none of the images, and its {len(lines):,} lines are not one label "
            f"each for the {len(images):,} images. {advice}"
        )
    names = [image.name for image in images]
    if names != sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name)):
        raise UserError(
            f"{path} has one label a line, but the images' order is ambiguous: by name, 10 comes "
            "before 2. Pad the numbers with zeros, or put each file's name before its label."
        )
    _log.info("Taking %s as one label a line, for the images in name order.", path)
    pairs = zip(images, lines, strict=True)
    return Listing([Example(i, (label,), origin=f"{path}, line {n}") for i, (n, label) in pairs])


def _with_folder_splits(examples: list[Example]) -> list[Example]:
    """Without a split column, images that all lie in split folders keep those splits."""
    folders = {example.file.name.rpartition("/")[0] for example in examples}
    splits = {
        folder: next(filter(None, map(split_named, folder.split("/"))), None) for folder in folders
    }
    if examples[0].split or None in splits.values() or len(set(splits.values())) < 2:
        return examples
    return [dataclasses.replace(e, split=splits[e.file.name.rpartition("/")[0]]) for e in examples]
