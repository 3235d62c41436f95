"""What the label cells of a table mean: one label, several, or a mark for each class."""

from __future__ import annotations

import ast
import contextlib
import logging
import re
from collections.abc import Collection

from hparams.errors import UserError
from tputrain.data.class_names import tidy
from tputrain.data.convert.classes import as_number
from tputrain.data.convert.table import Table

_log = logging.getLogger(__name__)
_NO_VALUE = {
    *("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "-"),
    *("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"),  # A spreadsheet's.
}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def labels(table: Table, path: str, class_names: Collection[str]) -> list[list[str]]:
    """Those of each row."""
    if table.class_titles:
        marks = [[row.cells[column] for column in table.labels] for row in table.rows]
        return _marked(marks, table.class_titles, path)
    names = set(class_names)
    seen = {row.cells[column] for row in table.rows for column in table.labels}
    meanings = {cell: _parts(cell, names, seen, table.plural) for cell in seen}
    filled = seen - _NO_VALUE - names
    if all(re.fullmatch(r"\d+,0+", cell) for cell in filled):  # Ids with a decimal comma.
        meanings |= {cell: [cell.partition(",")[0]] for cell in filled}
    rows = [[x for c in table.labels for x in meanings[row.cells[c]]] for row in table.rows]

    lengths = {len(row) for row in rows if row}
    found = {label for parts in meanings.values() for label in parts}
    if len(lengths) == 1 and min(lengths) > 1 and set(map(as_number, found)) <= {0, 1}:
        return _marked(rows, [str(number) for number in range(min(lengths))], path)
    if not table.plural:
        _check_commas(table, path, {cell for cell in filled if len(meanings[cell]) > 1})
    spaced = [label for label in found - names if " " in label and found & set(label.split())]
    if table.plural and spaced:
        _log.warning(
            "%s: %r is taken as one class. If spaces part its labels, give --class_names.",
            *(path, min(spaced)),
        )
    return rows


def _check_commas(table: Table, path: str, lists: set[str]) -> None:
    """`0,5` is how half the world writes 0.5, and it parts its cells with semicolons."""
    with_commas = {cell for cell in lists if "," in cell}
    if not with_commas or not all(re.fullmatch(r"[-+]?\d+,\d+", cell) for cell in with_commas):
        return  # Such a cell as `1,2,3` shows that commas part labels.
    cells = ((row.line, row.cells[column]) for row in table.rows for column in table.labels)
    line, cell = next((line, cell) for line, cell in cells if cell in with_commas)
    advice = (
        f"Write {cell.replace(',', '.')} for one class. For two, write {cell.replace(',', '|')}, "
        "or title the column `labels`."
    )
    if table.delimiter == ";":
        raise UserError(f"{path}, line {line}: the label {cell} may be one number or two. {advice}")
    _log.warning("%s, line %d: the label %s is taken as two classes. %s", path, line, cell, advice)


def _marked(rows: list[list[str]], classes: list[str], path: str) -> list[list[str]]:
    _log.info("Taking the labels of %s as a 0 or a 1 for each of %d classes.", path, len(classes))
    return [
        [name for name, mark in zip(classes, row, strict=False) if as_number(mark)] for row in rows
    ]


def _parts(cell: str, names: set[str], seen: set[str], plural: bool) -> list[str]:
    """`|` and `;` always part labels. Commas and spaces also occur inside names, so they part
    them only on some evidence."""
    if cell in names:
        return [cell]
    if cell in _NO_VALUE:
        return []
    if re.fullmatch(rf"\[({_QUOTED}|[^\[\]'\"])*\]", cell):
        with contextlib.suppress(ValueError, SyntaxError):
            return _listed(cell[1:-1])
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
