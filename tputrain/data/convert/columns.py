"""What each column of a table is for: as the flags say, or else as its title does."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from hparams.errors import UserError, abbreviate, unknown
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.convert import advice, split_cells
from tputrain.data.convert.classes import as_number
from tputrain.data.convert.file_index import FileIndex
from tputrain.data.convert.lookup import count_distinct
from tputrain.data.convert.table import Table, letters, role
from tputrain.data.images import has_image_name
from tputrain.data.spool import Scratch, Spool

_MARKS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_OPTIONAL = ("split", "group", "weight")
_NO_LABELS = re.compile(r"b?box(es)?|encodedpixels|rle|segmentation|caption|width|height|url")
_UNIT = re.compile(
    r"(patient|subject|person|participant|individual|lesion|case|study|series|slide|specimen"
    r"|video|clip|sequence|seq|session|writer|speaker)(id|uid|no|nr|num|number|name|code)?|pid"
)
_ID = re.compile(r".*([\W_](?i:u?id)|[a-z]U?I[dD])")

Cells = dict[int, Sequence[str]]  # By column.


@dataclass(frozen=True)
class Columns:
    file: int | None  # None where the rows hold their images.
    labels: list[int]
    are_marks: bool  # Each label column is one class's, and says whether the image has it.
    optional: dict[str, int]  # The split, group and weight columns that the table has.
    unused: Cells
    is_data: bytes  # Of each row. One of units or totals says nothing of what a column holds.


def file_evidence(rows: Iterable[list[str]], index: FileIndex) -> dict[int, tuple]:
    """For each column that names any image, something that is greatest for the file column."""
    named, titled, has = collections.defaultdict(set), {}, functools.lru_cache(4096)(index.has)
    for cells in rows:
        for column, cell in enumerate(cells):
            if has(cell):
                named[column].add(cell)
            elif role(cell) == "file":
                titled[column] = 1 if cell.lower() == "id" else 2
    # With images called 1.jpg, 2.jpg and so on, row numbers and class ids fit too.
    return {
        column: (sum(map(has_image_name, cells)), titled.get(column, 0), len(cells))
        for column, cells in named.items()
    }


@functools.lru_cache(4096)
def mark(cell: str) -> int | None:
    signed = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", cell)  # As accountants write -1.
    with contextlib.suppress(ValueError):
        if (number := float(re.sub("^[\N{MINUS SIGN}\N{EN DASH}]", "-", signed))) in (-1, 0, 1):
            return int(number)
    return _MARKS.get(cell.lower())


def choose(table: Table, index: FileIndex, request: Convert) -> Columns:
    titles, file = table.titles, _file_column(table, index, request)
    is_data = bytes(file is None or index.has(row.cells[file]) for row in table.rows)
    filled = {
        column: cells
        for column, cells in by_column(table, is_data, file).items()
        if any(cells) and not (any(titles) and not titles[column] and _counts_rows(cells))
    }
    flags = {name: getattr(request, f"{name}_column") for name in _OPTIONAL}
    optional = {
        name: _named(table, f"--{name}_column", given)
        for name, given in flags.items()
        if given and given != "none"
    }
    labels = [_named(table, "--label_column", given) for given in as_list(request.label_column)]
    free = {c: cells for c, cells in filled.items() if c not in (*optional.values(), *labels)}
    if file == 1 and _is_vertex(table, file) and _has_uses(free.get(0, [])):
        optional |= {} if flags["split"] else {"split": 0}
        del free[0]
    elif not any(titles) and not flags["split"] and len(free) + len(labels) > 1:
        for column in [c for c in free if split_cells.are_splits(free[c])][:1]:
            optional["split"] = column
            del free[column]
    if labels:
        written = {cell for column in labels for cell in filled.get(column, ()) if cell}
        are_marks = len(labels) > 1 and None not in map(mark, written)
        _check_marks(table, {column: filled.get(column, []) for column in labels})
    else:
        labels, are_marks = _label_columns(table, free, file)
    for column in free:
        name = role(titles[column])
        if column not in labels and name and name in _OPTIONAL and not flags[name]:
            optional[name] = column
    unused = {c: free[c] for c in free if c not in (*labels, *optional.values())}
    return Columns(file, labels, are_marks, optional, unused, is_data)


def by_column(table: Table, is_data: bytes, without: int | None) -> Cells:
    """The cells of the rows that are data."""
    scratch, wanted = Scratch(), [c for c in range(len(table.titles)) if c != without]
    found = {column: Spool[str](chunk=256, scratch=scratch) for column in wanted}
    for row in itertools.compress(table.rows, is_data):
        for column, cells in found.items():
            cells.append(row.cells[column])
    return dict(found)


def likely_labels(table: Table, columns: Cells) -> list[int]:
    """The column to offer for the labels, or several that hold marks."""

    def rank(column: int) -> tuple:
        values, title = set(columns[column]) - {""}, table.titles[column]
        is_worded = not all(re.fullmatch(r"[-+\d.,eE]+", value) for value in values)
        is_whole = is_worded or None not in map(as_number, values)
        is_other = role(title) or is_unit(title) or split_cells.seem_splits(title, list(values))
        repeats = 1 < len(values) < len(columns[column])
        return role(title) == "label", not is_other, is_whole, repeats, is_worded, -column

    fit = [c for c in columns if role(table.titles[c]) not in ("split", "weight")]
    best = sorted(fit, key=rank)[-1:]
    marks = [c for c in _mark_columns(table, columns) if rank(c)[1]]
    if len(marks) > 1 and not rank(best[0])[0] and (len(marks) > 2 or best[0] in marks):
        return marks
    return best


def likely_group(
    table: Table, columns: Columns, labels: Iterable[Sequence[str] | None]
) -> int | None:
    """An unused column of patients or the like. `labels` are those of all the rows."""

    def of_data() -> Iterator[tuple[str, ...]]:
        return (tuple(row or ()) for row in itertools.compress(labels, columns.is_data))

    def is_group(column: int) -> bool:
        cells = columns.unused[column]
        if not is_unit(table.titles[column]) or not _recur(cells):
            return False
        # Such as `species_id` beside `species`.
        pairs = zip(cells, of_data(), strict=True)
        return not count_distinct(cells) == count_distinct(of_data()) == count_distinct(pairs)

    def rank(column: int) -> tuple:
        is_named = _UNIT.fullmatch(letters(table.titles[column]))
        return not is_named, count_distinct(columns.unused[column])

    return min(filter(is_group, columns.unused), key=rank, default=None)


def is_unit(title: str) -> bool:
    """Whether it names a patient, a video or the like, of which there may be many images."""
    return bool(_UNIT.fullmatch(letters(title)) or _ID.fullmatch(title) and not role(title))


def _named(table: Table, flag: str, given: str) -> int:
    for spelt in (str, str.casefold, letters):
        if spelt(given) and spelt(given) in (titles := list(map(spelt, table.titles))):
            return titles.index(spelt(given))
    if given.isdecimal() and 1 <= int(given) <= len(titles):
        return int(given) - 1
    choices = [table.title(column) for column in range(len(titles))]
    raise UserError(
        f"{flag} does not fit {table.path}. {unknown('column', given, choices)}",
        code="unknown_column",
    )


def _file_column(table: Table, index: FileIndex, request: Convert) -> int | None:
    if table.rows and table.rows[0].image:
        return None
    if request.file_column:
        column = _named(table, "--file_column", request.file_column)
        if not any(index.has(row.cells[column]) for row in table.rows):
            raise advice.Mendable(
                f"The column {table.title(column)} of {table.path} names no image of --input. "
                "Leave out --file_column:",
                code="no_matching_images",
                file_column=None,
            )
        return column
    if table.file_column is not None:
        return table.file_column
    rows = itertools.chain([table.titles], (row.cells for row in table.rows))
    if evidence := file_evidence(rows, index):
        return max(evidence, key=evidence.__getitem__)
    raise UserError(
        f"{table.path} names no image of --input, in any of its columns "
        f"({abbreviate(table.titles, 12)}). Give the folder that holds its images.",
        code="no_matching_images",
    )


def _is_vertex(table: Table, file: int | None) -> bool:
    """Vertex AI's import file has no header. Its rows are [SPLIT,]gs://FILE,LABEL[,LABEL...]."""
    return not any(table.titles) and table.rows[0].cells[file or 0].startswith("gs://")


def _has_uses(cells: Sequence[str]) -> bool:
    """A blank or a slip among the splits must not make labels of them all."""
    return len(set(filter(split_cells.split_in, cells))) > 1


def _recur(cells: Sequence[str]) -> bool:
    """Whether there are several values, and fewer than filled cells."""
    return 1 < count_distinct(filter(None, cells)) < sum(map(bool, cells))


def _counts_rows(cells: Sequence[str]) -> bool:
    """As the index does that pandas writes, also after some rows have been dropped or moved."""
    return all(cell.isdecimal() for cell in cells) and count_distinct(cells) == len(cells)


def _label_columns(table: Table, free: Cells, file: int | None) -> tuple[list[int], bool]:
    if (labels := _titled_labels(free, table.titles)) and _may_label(table, free, labels[0]):
        return labels, False
    plain = [column for column in free if not role(table.titles[column])]
    if len(plain) > 1 and _mark_columns(table, free) == plain:
        return plain, True
    _check_marks(table, {column: free[column] for column in plain if table.titles[column]})
    # Vertex AI's boxes are fractions.
    has_boxes = any(re.fullmatch(r"\d?\.\d+", x) for cells in free.values() for x in cells)
    if _is_vertex(table, file) and free and not has_boxes:
        first, *others = free
        if {x for column in others for x in free[column] if x}.isdisjoint(free[first]):
            advice.doubt(
                f"{table.path}: taking every cell after an image as one of its labels. If only the "
                "first is:",
                code="ambiguous_label_column",
                label_column=[table.title(first)],
            )
        return list(free), False
    place = table.place(max(table.rows, key=lambda row: sum(map(bool, row.cells))))
    signs = {cell for column in plain for cell in free[column] if cell}
    are_signs = len(signs) < 3 and None in map(mark, signs) and max(map(len, signs)) < 3
    if are_signs and len(plain) > 1 and any(table.titles):
        raise UserError(
            f"{place}: {abbreviate([table.title(c) for c in plain])} seem to be classes, marked "
            f"with {abbreviate(sorted(signs))}. Write 1 if the image shows the class, and else 0. "
            "If one of these columns holds the labels, name it with --label_column.",
            code="bad_one_hot_value",
        )
    if not (likely := likely_labels(table, free)):
        raise UserError(
            f"{place}: cannot tell which column holds the labels. Add one called `label`; others "
            "may be file, weight, group and split.",
            code="missing_column",
        )
    shown = [
        f"{table.title(c)} ({abbreviate([x[:20] for x in dict.fromkeys(free[c]) if x], 3)})"
        for c in free
    ]
    raise advice.Mendable(
        f"{place}: cannot tell which column holds the labels: {abbreviate(shown, 12)}. If it is "
        f"{abbreviate([table.title(c) for c in likely])}, name it with --label_column:",
        code="ambiguous_label_column",
        label_column=[table.title(column) for column in likely],
    )


def _titled_labels(filled: Cells, titles: list[str]) -> list[int]:
    titled = [column for column in filled if role(titles[column]) == "label"]
    if len(titled) == 1 or titled and all(titles[column][-1].isdigit() for column in titled):
        return titled
    if titled:
        plain = [column for column in titled if titles[column].lower() in ("label", "labels")]
        # Of `class_id` and `class_name`, the names, if the two say the same.
        worded = [column for column in titled if None in map(as_number, set(filled[column]))]
        combinations = set(zip(*map(filled.__getitem__, titled), strict=True))
        agree = all(len(set(filled[column])) == len(combinations) for column in titled)
        return plain if len(plain) == 1 else worded if len(worded) == 1 and agree else []
    # A label column that was left empty must not hand its part to another.
    if empty := [column for column, title in enumerate(titles) if role(title) == "label"]:
        return empty[:1]
    free = [column for column in filled if not role(titles[column])]
    if len(filled) == 1:  # Such as `group`, which may well be a class.
        free = [column for column in filled if role(titles[column]) not in ("split", "weight")]
    return free if len(free) == 1 else []


def _may_label(table: Table, filled: Cells, column: int) -> bool:
    """A lone `width` or `caption` holds classes only if its values recur."""
    if not _NO_LABELS.fullmatch(letters(table.titles[column])):
        return True
    if recur := _recur(filled[column]):
        advice.doubt(
            f"{table.path}: taking {table.title(column)} as the labels, since no other column may "
            "hold them. If that is right, say so:",
            code="ambiguous_label_column",
            label_column=[table.title(column)],
        )
    return recur


def _check_marks(table: Table, columns: Cells) -> None:
    """One stray cell would turn columns of marks into columns of labels called 0 and 1."""

    def is_stray(cell: str) -> bool:
        return bool(cell) and mark(cell) is None and as_number(cell) is None

    are_marks = len(columns) > 1 and all(
        sum(mark(cell) is not None for cell in cells) > 2 * sum(map(is_stray, cells))
        for cells in columns.values()
    )
    for column, cells in columns.items() if are_marks else ():
        if stray := next(filter(is_stray, cells), None):
            row = next(row for row in table.rows if row.cells[column] == stray)
            raise UserError(
                f"{table.place(row)}: {stray!r} stands among the marks of "
                f"{table.title(column)}. Write 1 if the image shows that class, and else 0 or -1.",
                code="bad_one_hot_value",
            )


def _mark_columns(table: Table, filled: Cells) -> list[int]:
    """`train` may be a class, but `is_valid` is none."""
    return [
        column
        for column, cells in filled.items()
        if (title := table.titles[column])
        and not role(title)
        and not (letters(title).startswith("is") and split_cells.seem_splits(title, cells))
        and None not in map(mark, filter(None, cells))
    ]
