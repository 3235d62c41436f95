"""From the rows of a table to examples. Every format that is a table gets the column flags here."""

from __future__ import annotations

import contextlib
import glob
import posixpath
import re
from collections.abc import Collection, Sequence

from hparams.errors import UserError, abbreviate, printable
from tputrain.api.requests import Convert
from tputrain.data.class_names import tidy
from tputrain.data.convert import advice, cells, columns, folder_names, merging, split_cells
from tputrain.data.convert.classes import are_all_different, as_number
from tputrain.data.convert.columns import Columns
from tputrain.data.convert.file_index import Entry, FileIndex, spelling
from tputrain.data.convert.listing import Example, Examples, Listing, Skipped
from tputrain.data.convert.merging import ByImage
from tputrain.data.convert.source import Source
from tputrain.data.convert.table import Row, Rows, Table
from tputrain.data.files import File
from tputrain.data.images import has_image_name

_STRAY = 0.2  # Of the images. If more have several labels, or none, that is taken as meant.
_VERDICT = re.compile("(?i)confidence|(is_?)?presen(t|ce)")


def listing(source: Source, table: Table) -> Listing:
    if not table.rows:
        raise UserError(f"{table.path} has no rows.", code="empty_label_file")
    request, index = source.request, source.images
    used = columns.choose(table, index, request)
    names = next(filter(None, (table.class_names.get(table.titles[c]) for c in used.labels)), None)
    of_rows = cells.labels(table, used, source)
    if names:
        names = list(map(tidy, names))
        of_rows = cells.spooled(_of_ids(x, names, bool(request.class_names)) for x in of_rows)
    splits = {}
    if (column := used.optional.get("split")) is not None:
        written = cells.spooled(
            row.cells[column]
            for row, labels, counts in zip(table.rows, of_rows, used.is_data, strict=True)
            if counts and (labels is not None or request.unlabelled in ("keep", "keep_all"))
        )
        splits = split_cells.meanings(table, column, written, request.split_values)

    gathered = ByImage(len(table.rows) if used.file is None else len(index.files))
    skipped, blank = [], Rows()
    for at, (row, labels) in enumerate(zip(table.rows, of_rows, strict=True)):
        origin, line = table.place(row), f"{table.unit} {row.line}"
        extras = {role: row.cells[column] for role, column in used.optional.items()}
        split = splits.get(extras.get("split", "")) or source.split or row.split or table.split
        name = row.image.name if row.image else row.cells[used.file or 0]
        if table.delimiter and "\n" in "".join(row.cells):
            _check_quotes(row, used, index, origin)
        if not (entry := (at, row.image) if row.image else find(name, index, table, split, origin)):
            if name or labels:  # Else a row of units or totals.
                skipped.append(Skipped(name, f"no such image ({line})"))
            continue
        image, file = entry
        is_kept = request.unlabelled in ("keep", "keep_all") or (
            labels is not None and not request.unlabelled
        )
        if split == "skip" or not (labels or is_kept):
            reason = "is of no split" if split == "skip" else "gives it no label"
            skipped.append(Skipped(file.name, f"{line} {reason}"))
            if split != "skip":
                blank.append(row)
            continue
        if (earlier := next(gathered.rows(image), None)) is not None:
            _check_spelling(name, table.rows[earlier].cells[used.file or 0], file, origin)
        weight = _weight(extras.get("weight", ""), origin)
        example = Example(file, tuple(labels or ()), split, weight, extras.get("group", ""), origin)
        gathered.add(image, at, example)

    found = gathered.examples() if used.file is None else merging.in_name_order(gathered.examples())
    if any(len(labels) > 1 for labels in found.label_sets):
        _doubt_stray_repeats(gathered, found, of_rows, table)
    if strays := _strays(found, request):
        found = Examples(example for example in found if example.labels)
        for example in strays:
            line = example.origin.removeprefix(f"{table.path}, ")
            skipped.append(Skipped(example.file.name, f"{line} gives it no label"))
    if not request.unlabelled:
        _doubt_unlabelled(found, blank, table, cells.is_plural(table, used))
    _doubt_columns(source, table, used, found, of_rows)
    if skipped:
        by_name = found.by_name()
        skipped = [entry for entry in skipped if entry.path not in by_name]
    taken = _taken(table, used)
    if () in found.label_sets:
        count = sum(not example.labels for example in found)
        taken.append(f"Of no class: {count:,} image(s) of {table.path}, so the set is multi-label")
    return Listing(found, skipped, list(names) if names else None, taken=taken)


def find(name: str, index: FileIndex, table: Table, split: str | None, origin: str) -> Entry | None:
    """Of several images with one name, that in the table's own folder, or else in its split's."""
    found = index.find(name, table.folder)
    if len(found) > 1 and table.folder:
        found = [x for x in found if x[1].name.startswith(f"{table.folder}/")] or found
    if len(found) > 1 and (
        split := split
        or split_cells.split_of_file(f"{table.folder}/{posixpath.basename(table.path)}")
    ):
        found = [x for x in found if folder_names.split_of(x[1].name) == split] or found
    if len(found) < 2:
        return found[0] if found else None
    paths = [file.name for _, file in found]
    cause = f"{origin}: {name} could be any of {printable(abbreviate(paths))}."
    first, *others = sorted(paths, key=folder_names.unlikeliness)
    if folder_names.unlikeliness(first) == folder_names.unlikeliness(others[0]):
        raise UserError(
            f"{cause} Write its whole path, or leave the others out with --exclude.",
            code="ambiguous_file_name",
        )
    raise advice.Mendable(
        f"{cause} Write its whole path, or leave the others out:",
        code="ambiguous_file_name",
        exclude=[f"/{glob.escape(_apart(other, first))}" for other in others],
    )


def _check_spelling(name: str, earlier: str, file: File, origin: str) -> None:
    if spelling(name) != spelling(earlier):
        raise UserError(
            f"{origin}: {name} and {spelling(earlier)} both lead to {printable(file.name)}. "
            "Write the paths as they are below --input.",
            code="ambiguous_file_name",
        )


def _apart(path: str, other: str) -> str:
    """The topmost folder of `path` that does not hold `other`."""
    depth = len(posixpath.commonprefix([path.split("/"), other.split("/")]))
    return "/".join(path.split("/")[: depth + 1])


def _of_ids(labels: cells.Labels, names: Sequence[str], is_renamed: bool) -> cells.Labels:
    """Names that are numbers would be mistaken for the ids. -1 is the Hub's "not published"."""
    if not labels or labels == ["-1"]:
        return None if labels else labels
    ids = [as_number(label) for label in labels]
    return [
        names[n] if not is_renamed and n is not None and 0 <= n < len(names) else label
        for label, n in zip(labels, ids, strict=True)
    ]


def _check_quotes(row: Row, used: Columns, index: FileIndex, origin: str) -> None:
    """Only a cell that is not used may have several lines, and it may not swallow other rows."""
    later_lines = "\n".join(cell.partition("\n")[2] for cell in row.cells)
    words = re.split(r'[\n,;\t|"]', later_lines)
    if any("\n" in row.cells[column] for column in (used.file or 0, *used.labels)) or any(
        has_image_name(word) and index.has(word) for word in words
    ):
        raise UserError(
            f"{origin}: a cell runs over several lines. Is a quote missing?", code="unclosed_quote"
        )


def _weight(cell: str, origin: str) -> float:
    if not cell:
        return 1.0
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise UserError(
            f"{origin}: the weight {cell} is ambiguous. Write it without a comma.",
            code="bad_weight",
        )
    # A mark before three digits and another kind of mark can only be grouping thousands.
    digits = re.sub(r"([,. ])(?=\d{3}(?!\1)[,.])", "", cell).replace(",", ".")
    with contextlib.suppress(ValueError):
        if 0 <= (weight := float(digits)) < 1e30:
            return weight
    raise advice.Mendable(
        f"{origin}: the weight {cell!r} must be a number, 0 or more. Correct it, or if the column "
        "holds no sample weights:",
        code="bad_weight",
        weight_column="none",
    )


def _taken(table: Table, used: Columns) -> list[str]:
    def titled(chosen: Collection[int]) -> str:
        listed = abbreviate([table.title(column) for column in chosen], 8)
        return f"column{'s' * (len(chosen) > 1)} {listed} of {table.path}"

    return [
        *([] if used.file is None else [f"Files: {titled([used.file])}"]),
        f"Labels: {'marks in the ' * used.are_marks}{titled(used.labels)}",
        *(f"{role.title()}s: {titled([column])}" for role, column in used.optional.items()),
        *([f"Not used: {titled(used.unused)}"] if used.unused else []),
    ]


def _doubt_stray_repeats(
    gathered: ByImage, examples: Examples, of_rows: Sequence[cells.Labels], table: Table
) -> None:
    if any(len(set(labels or ())) > 1 for labels in of_rows):
        return
    if sum(len(example.labels) > 1 for example in examples) <= max(1, _STRAY * len(examples)):
        repeats = sorted(
            (sorted(table.rows[at].line for at in gathered.rows(image)), example.file.name)
            for image, example in gathered.items()
            if len(example.labels) > 1
        )
        places = [
            f"{printable(name)} ({table.unit}s {' and '.join(map(str, lines))})"
            for lines, name in repeats
        ]
        advice.doubt(
            f"{table.path} lists {len(places):,} of {len(examples):,} images again with another "
            f"label, which makes the whole set multi-label: {abbreviate(places, 10)}. If that is a "
            "slip, delete the wrong rows and convert into a new folder.",
            code="ambiguous_multi_label",
        )


def _strays(found: Examples, request: Convert) -> Sequence[Example]:
    """A few images of no class, where all others have one, would make the whole set multi-label."""
    is_stated = request.unlabelled or request.no_label
    is_multi_label = any(len(labels) > 1 for labels in found.label_sets)
    if is_stated or is_multi_label or () not in found.label_sets:
        return []
    without = Examples(example for example in found if not example.labels)
    if len(without) > _STRAY * len(found):
        return []
    advice.doubt(
        f"{without[0].origin}: leaving out {len(without):,} image(s) of no class, since all others "
        "have one. To keep them, which makes the whole set multi-label:",
        code="unlabelled_images",
        unlabelled="keep",
    )
    return without


def _doubt_unlabelled(found: Examples, blank: Sequence[Row], table: Table, plural: bool) -> None:
    if blank and found and (plural or any(len(labels) != 1 for labels in found.label_sets)):
        advice.doubt(
            f"{table.place(blank[0])}: leaving out {len(blank):,} image(s) whose labels are blank. "
            "If they show none of the classes, keep them:",
            code="unlabelled_images",
            unlabelled="keep",
        )


def _doubt_columns(
    source: Source, table: Table, used: Columns, found: Examples, labels: Sequence[cells.Labels]
) -> None:
    request = source.request
    if not request.label_column and are_all_different(found):
        other = columns.likely_labels(table, used.unused)
        advice.doubt(
            f"{table.path}: nearly every image is its own class, such as {found[0].labels[0]!r} in "
            f"the column {table.title(used.labels[0])}."
            + (" To take the labels from another column:" if other else ""),
            code="one_image_per_class",
            **{"label_column": [table.title(column) for column in other]} if other else {},
        )
    for column, values in used.unused.items():
        if _VERDICT.fullmatch(table.titles[column]) and set(map(columns.mark, values)) == {0, 1}:
            advice.doubt(
                f"{table.path}: every row gives its image a label, whatever its "
                f"{table.title(column)}. If 0 there means that the class is absent, as in Open "
                "Images, delete those rows.",
                code="unused_presence_column",
            )
    if not used.unused:
        return
    splits = {example.split or folder_names.split_of(example.file.name) for example in found}
    is_drawn = request.resplit or not (source.split or table.split or len(splits - {None}) > 1)
    if "split" not in used.optional and not (request.split_column or request.resplit):
        for column, values in used.unused.items():
            if (
                is_drawn
                and split_cells.seem_splits(table.titles[column], values)
                and len(set(values)) > 1
            ):
                advice.doubt(
                    f"{table.path} names splits in {table.title(column)}, which is not used. To "
                    "keep them:",
                    code="unused_splits",
                    split_column=table.title(column),
                    split=None,
                )
                return
    is_grouped = "group" in used.optional or request.group_column or request.group_from
    group = columns.likely_group(table, used, labels) if is_drawn and not is_grouped else None
    if group is not None:
        advice.doubt(
            f"{table.path}: images that share a {table.title(group)} may be drawn into different "
            "splits, which flatters the scores. To keep them together:",
            code="unused_groups",
            group_column=table.title(group),
        )
