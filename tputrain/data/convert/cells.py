"""What the label cells of a table mean: one label, several, or a mark for each class."""

from __future__ import annotations

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

from hparams.errors import UserError, abbreviate
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.class_names import tidy
from tputrain.data.convert import advice
from tputrain.data.convert.classes import as_number
from tputrain.data.convert.columns import Columns, mark
from tputrain.data.convert.source import Source
from tputrain.data.convert.table import Table
from tputrain.data.spool import Spool

T = TypeVar("T")
Labels = list[str] | None  # None where the cells are blank, which need not mean "no labels".

_PLURAL = ("labels", "tags", "classes", "categories", "targets")
_SEPARATORS = {"space": r"\s", ",": ",", "+": r"\+", "/": "/", "&": "&"}
_NO_VALUE = {
    *("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "-"),
    *("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"),  # A spreadsheet's.
}
_WORD = r"[^\W\d][\w-]*"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def labels(table: Table, columns: Columns, source: Source) -> Sequence[Labels]:
    """Those of each row."""
    request, nothing = source.request, set(as_list(source.request.no_label))
    if columns.are_marks:
        marks = spooled([row.cells[column] for column in columns.labels] for row in table.rows)
        titles = [table.titles[column] or str(at) for at, column in enumerate(columns.labels)]
        rows = _marked(marks, titles, table.path, request)
    else:
        rows = _written(table, columns, source)
    return (
        spooled(row and [x for x in row if x not in nothing] for row in rows) if nothing else rows
    )


def spooled(rows: Iterable[T]) -> Spool[T]:
    """For what is only gone through in order."""
    return Spool(rows, chunk=256)


def is_plural(table: Table, columns: Columns) -> bool:
    return columns.are_marks or table.titles[columns.labels[0]].lower() in _PLURAL


def compiled(pattern: str, flag: str) -> re.Pattern:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise UserError(
            f"{flag}={pattern} is not a regular expression ({error}).", code="bad_flag_value"
        ) from None


def _written(table: Table, columns: Columns, source: Source) -> Sequence[Labels]:
    request, plural = source.request, is_plural(table, columns)
    names = {*source.class_names, *as_list(request.no_label)}
    places: dict[str, str] = {}
    for row in table.rows:
        for column in columns.labels:
            if row.cells[column] not in places:
                places[row.cells[column]] = table.place(row)
    filled = places.keys() - _NO_VALUE - names
    lists = {x: None if request.label_pattern else _structured(x, places[x]) for x in filled}
    texts = {cell for cell in filled if lists[cell] is None}
    meanings: dict[str, Labels] = {x: [x] if x in names else lists.get(x) for x in places}
    if request.label_pattern:
        pattern = compiled(request.label_pattern, "--label_pattern")
        for cell in texts:
            found = (match[min(pattern.groups, 1)] for match in pattern.finditer(cell))
            meanings[cell] = list(filter(None, found)) or None
    elif separator := request.label_separator:
        form = _SEPARATORS.get(separator, re.escape(separator))
        meanings |= {cell: [cell] if separator == "none" else _split(form, cell) for cell in texts}
    elif all(re.fullmatch(r"\d+,0+", cell) for cell in filled):  # Ids with a decimal comma.
        meanings |= {cell: [cell.partition(",")[0]] for cell in filled}
    else:
        known = set(source.class_names)
        meanings |= {cell: _parts(cell, known, places, plural) for cell in texts}
    rows = spooled(_union([meanings[row.cells[c]] for c in columns.labels]) for row in table.rows)

    lengths = {len(row) for row in rows if row}
    numbers = {as_number(label) for parts in meanings.values() for label in parts or ()}
    is_of_ids = any(table.titles[column] in table.class_names for column in columns.labels)
    if len(lengths) == 1 and min(lengths) > 1 and numbers <= {-1, 0, 1} and not is_of_ids:
        ids = [str(number) for number in range(min(lengths))]
        return _marked(spooled(row or [] for row in rows), ids, table.path, request)
    if not request.label_pattern and not request.label_separator:
        _check_boxes(texts, places)
        _doubt_coordinates(table, columns, rows)
        parted = {cell: meanings[cell] or [] for cell in texts}
        if not plural:
            _check_commas(table, places, {cell for cell in texts if len(parted[cell]) > 1})
        _doubt_separator(table, {x for parts in parted.values() for x in parts} - names, plural)
    return rows


def _union(parts: list[Labels]) -> Labels:
    given = [part for part in parts if part is not None]
    return [label for part in given for label in part] if given else None


def _check_boxes(cells: set[str], places: dict[str, str]) -> None:
    """`dog 48 240 195 371`, as often as there are boxes, or the same with other gaps."""
    if not cells:
        return
    cause = (
        f"{places[min(cells)]}: {min(cells)[:60]!r} looks like a label with the numbers of a box. "
        "To take only the labels:"
    )
    for count in (4, 5):
        box, pattern = rf"[^\s;|]+(?: +-?[\d.]+){{{count}}}", rf"(\S+)(?: +\S+){{{count}}}"
        if all(re.fullmatch(rf"{box}(?: +{box})*", cell) for cell in cells):
            if any(as_number(word) is None for cell in cells for word in cell.split()):
                raise advice.Mendable(cause, code="boxes_as_labels", label_pattern=pattern)
            advice.doubt(
                cause, code="boxes_as_labels", label_pattern=pattern
            )  # They may all be ids.
            return
    if all(
        0 < 5 * len(re.findall(_WORD, cell)) <= len(_split(r"[\s,:;|]", cell)) for cell in cells
    ):
        advice.doubt(cause, code="boxes_as_labels", label_pattern=_WORD)


def _doubt_coordinates(table: Table, columns: Columns, rows: Sequence[Labels]) -> None:
    """`[48, 240, 195, 371]`. Images seldom all have four labels."""
    first = list(itertools.islice(filter(None, rows), 4))
    if len(first) > 3 and all(
        len(row) % 4 == 0 and all(re.fullmatch(r"-?[\d.]+", label) for label in row)
        for row in filter(None, rows)
    ):
        advice.doubt(
            f"{table.path}: taking such numbers as {abbreviate(first[0], 4)} as labels, though "
            f"they look like a box. If the column {table.title(columns.labels[0])} holds no "
            "labels, name another with --label_column.",
            code="boxes_as_labels",
        )


def _check_commas(table: Table, places: dict[str, str], lists: set[str]) -> None:
    """`0,5` is how half the world writes 0.5, and it parts its cells with semicolons."""
    with_commas = {cell for cell in lists if "," in cell}
    if not with_commas or not all(re.fullmatch(r"[-+]?\d+,\d+", cell) for cell in with_commas):
        return  # Such a cell as `1,2,3` shows that commas part labels.
    cell = min(with_commas)
    one, two = cell.replace(",", "."), cell.replace(",", "|")
    if table.delimiter == ";":
        raise advice.Mendable(
            f"{places[cell]}: the label {cell} may be one number or two. Write {one} for one "
            f"class. For two, write {two}, or name the separator:",
            code="ambiguous_separator",
            label_separator=",",
        )
    advice.doubt(
        f"{places[cell]}: the label {cell} is taken as two classes. If it is one, as {one}:",
        code="ambiguous_separator",
        label_separator="none",
    )


def _doubt_separator(table: Table, classes: set[str], plural: bool) -> None:
    """Few words in many combinations are tags. Names of several words seldom share so many."""
    for name, form in _SEPARATORS.items():
        parts = {label: _split(form, label) for label in classes}
        words = [word for each_label in parts.values() for word in each_label]
        if not (joined := [label for label in classes if len(parts[label]) > 1]):
            continue
        if len(set(words)) < len(words) if plural else len(set(words)) <= len(classes):
            advice.doubt(
                f"{table.path}: {min(joined)!r} is taken as one class. If it is "
                f"{abbreviate(parts[min(joined)])}, name the separator:",
                code="ambiguous_separator",
                label_separator=name,
            )
            return


def _marked(
    rows: Sequence[list[str]], classes: list[str], path: str, request: Convert
) -> Sequence[Labels]:
    marks = {cell: mark(cell) for cell in {cell for row in rows for cell in row}}
    if {-1, 0} <= set(marks.values()) and -1 not in map(mark, as_list(request.no_label)):
        raise advice.Mendable(
            f"{path} marks classes with 1, 0 and -1, which often means uncertain. To take only 1 "
            "as a label:",
            code="uncertain_labels",
            no_label="-1",
        )
    return spooled(
        [name for name, cell in zip(classes, row, strict=False) if marks[cell] == 1]
        if any(row)
        else None
        for row in rows
    )


def _structured(cell: str, place: str) -> Labels:
    """The labels of a list, or of Label Studio's `{"choices": [...]}`. None for other text."""
    if re.fullmatch(rf"\[({_QUOTED}|[^\[\]{{'\"])*\]", cell):
        with contextlib.suppress(ValueError, SyntaxError):
            return _listed(cell[1:-1])
    if not re.match(r"""\[?\s*\{\s*["']|\[\s*\[""", cell):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(cell):
            case {"choices": [*choices]} if all(isinstance(each, str) for each in choices):
                return list(map(tidy, choices))
    raise UserError(
        f"{place}: {cell[:60]!r} is a nested value, such as a box, and not a label. Name another "
        "column with --label_column, or pick the labels out of it with --label_pattern.",
        code="nested_label",
    )


def _parts(cell: str, names: set[str], seen: Collection[str], plural: bool) -> list[str]:
    """`|` and `;` always part labels. Commas and spaces also occur inside names, so they part
    them only on some evidence."""
    if re.search("[|;]", cell):
        return _split("[|;]", cell)
    for separator, known in {",": None if plural else names or seen, r"\s": names}.items():
        parts = _split(separator, cell)
        if len(parts) > 1 and all(
            known is None or part in known or as_number(part) is not None for part in parts
        ):
            return parts
    return [cell]


def _listed(inside: str) -> list[str]:
    """A list as Python or NumPy prints one, or as people type one."""
    inside = re.sub(rf"np\.\w+\(({_QUOTED}|[^)]*)\)", r"\1", inside)
    if re.fullmatch(r"[-+\d.,\s]*", inside):
        return [number.removesuffix(".") for number in _split(r"[,\s]", inside)]
    items = re.findall(rf"{_QUOTED}|[^,\s][^,]*", inside)
    return [tidy(ast.literal_eval(item) if item[0] in "'\"" else item) for item in items]


def _split(separator: str, text: str) -> list[str]:
    return [part.strip() for part in re.split(separator, text) if part.strip()]
