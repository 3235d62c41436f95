"""Reads a file that names the classes: in the order of their ids, or each beside a key."""

from __future__ import annotations

import csv
import json
import re
import unicodedata
from typing import Any, NamedTuple

from hparams.errors import UserError, unknown, warn
from input_pipeline.text import read_text

TITLE_ADVICE = (
    "If it is a title, delete that line. If it is a class, give the names as a JSON list."
)

_JSON_START = re.compile(r'\s*(\[\s*["\'\[{]|\{\s*["\'])')
_TITLE = re.compile(
    r"((name|label|tag|target|synset|id|code|key)s?|class(es)?|categor(y|ies)|index|idx|wnid)+"
)
_DELIMITERS = "\t,;|: "
_COMMENT = re.compile("# |```")
_MOST_TITLE_LINES = 5
_DISTINCT = 0.9  # Of a table's names. ImageNet has two cranes, but `2 stars, 3 stars` is no table.


class NameTable(NamedTuple):
    names: list[str]  # In the order of their ids if they have any, else in the file's.
    keys: list[list[str]]  # Each other column that tells the classes apart.
    is_sure: bool = True  # Else the lines may be names that start with a number or a code.
    is_spaced: bool = False  # Only a space separates key and name, as it does in `0 days`.
    # In a table with a row to each image: the columns that have one value to each name.
    repeated_keys: tuple[dict[str, str], ...] = ()

    @property
    def first_id(self) -> int | None:
        """If the keys are ids without gaps."""
        for keys in self.keys:
            if _are_ids(keys) and int(keys[-1]) - int(keys[0]) == len(keys) - 1:
                return int(keys[0])
        return None


class NameFile(NamedTuple):
    path: str
    names: list[str]  # Its whole lines, unless it is surely a table.
    is_text: bool  # Unlike JSON, text cannot tell a title from the first name.
    table: NameTable | None = None

    @property
    def seems_titled(self) -> bool:
        first = self.names[0]
        return self.is_text and _is_title(first) and first.lower() not in ("key", "code")


def read(path: str, encoding: str | None = None) -> NameFile:
    text = read_text(path, encoding)
    if "\0" in text:
        raise UserError(f"{path} is not text. Write one name a line.", code="not_plain_text")
    return parse(text, path)


def parse(text: str, path: str, column: str | None = None) -> NameFile:
    """Takes a name a line, a table, or JSON. `column` says that it is a table, and has a header
    unless it is a number. `none` says that it is no table."""
    if path.lower().endswith(".json") or _JSON_START.match(text):
        file = _from_json(text, path, column)
    else:
        lines = [tidy(line) for line in text.split("\n") if line.strip()]
        table = None if column == "none" else _table_in(lines, path, column)
        is_sure = bool(table and table.is_sure)
        file = NameFile(path, table.names if table and is_sure else lines, not is_sure, table)
    if file.names and not all(file.names):
        raise UserError(f"{path} has a class without a name. Fill it in.", code="blank_class_name")
    if not file.names:
        raise UserError(
            f"{path} names no classes. Write one name a line, class 0 first.",
            code="bad_class_names",
        )
    return file


def read_class_names(path: str, encoding: str | None = None) -> list[str]:
    """For where no labels are at hand to tell what the lines are."""
    file = read(path, encoding)
    table = file.table
    if table and (table.first_id == 0 or table.first_id == 1 and not table.is_sure):
        ids = enumerate(file.names[-len(table.names) :], table.first_id)
        if not (table.is_spaced and all(n in end_numbers(line) for n, line in ids)):
            return table.names
        warn(
            f"Taking each whole line of {path} as a name, such as {file.names[-1]!r}. If they are "
            "ids and names, put a tab or a comma between the two.",
            code="ambiguous_class_names",
        )
    if table and table.is_sure and table.keys and all(map(_are_ids, table.keys)):
        missing = min(set(range(len(file.names) + 1)) - set(map(int, table.keys[0])))
        raise UserError(
            f"{path} has no name for class {missing}. Number the classes from 0, without gaps, as "
            '{"0": "cat", "1": "dog"}.',
            code="missing_class_name",
        )
    if file.seems_titled:
        raise UserError(
            f"The first line of {path}, {file.names[0]!r}, may be a title or class 0. "
            f"{TITLE_ADVICE}",
            code="ambiguous_header",
        )
    return file.names


def tidy(name: str) -> str:
    """One spelling for names that look alike: macOS stores an accent apart from its letter, and
    pasted text brings no-break spaces."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip()


def end_numbers(line: str) -> set[int]:
    """Those that start or end it, as a table's id would."""
    return set(map(int, re.findall(r"^\d{1,15}\b|\b\d{1,15}$", line)))


def _is_title(cell: str) -> bool:
    return bool(_TITLE.fullmatch(re.sub(r"[\W_]", "", cell.lower())))


def _are_ids(cells: list[str]) -> bool:
    return all(re.fullmatch(r"[0-9]{1,15}", cell) for cell in cells)


def _table_in(lines: list[str], path: str, column: str | None) -> NameTable | None:
    """A table may stand below a title and comments. It then needs a header, or ids or codes."""
    lines, whole = [line for line in lines if line.strip(_DELIMITERS)], None
    for start in range(min(_MOST_TITLE_LINES, len(lines) // 2) + 1):
        rows, gap = _rows([x for x in lines[start:] if not (start and _COMMENT.match(x))])
        if not rows or _has_header(_rows(lines[start + 1 :])[0]):
            continue
        table = _table(rows, path, column, gap == " ")
        if table and (table.is_sure or _are_codes(table.keys[0])):
            is_commented = any(map(_COMMENT.match, lines))
            return table._replace(is_spaced=False) if is_commented else table
        whole = whole if start else table
        if any(_are_ids(list(cells)) for cells in zip(*rows, strict=True)):
            break  # Its first line is a row like the others, and no title.
    return _table([[line] for line in lines], path, column) if column and lines else whole


def _has_header(rows: list[list[str]]) -> bool:
    return bool(rows and all(map(_is_title, rows[0])))


def _are_codes(cells: list[str]) -> bool:
    return all(re.search(r"\d", cell) for cell in cells)


def _rows(lines: list[str]) -> tuple[list[list[str]], str]:
    """And their delimiter, if every line is a key and a name, in either order. The name may hold
    the delimiter."""
    if all(re.match(r"\d+ [-=\N{EN DASH}] ", line) for line in lines):
        return [line.split(" ", 2)[::2] for line in lines], " "
    for delimiter in _DELIMITERS:
        filled = [line for line in lines if line.strip(f"{delimiter} ")]
        if not filled or not all(delimiter in line for line in filled):
            continue
        try:
            rows = list(csv.reader(filled, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        rows = [[tidy(cell) for cell in row] for row in rows]
        while all(len(row) > 2 and not row[-1] for row in rows):
            rows = [row[:-1] for row in rows]
        is_even = len(set(map(len, rows))) == 1 and len(rows) == len(filled)
        if not is_even or (delimiter in ": " and len(rows[0]) > 2):
            is_id_last = _are_ids([row[-1] for row in rows[1:]])
            part = str.rsplit if is_id_last else str.split
            rows = [[tidy(cell) for cell in part(line, delimiter, 1)] for line in filled]
        has_key = _are_ids([row[-1] for row in rows[1:]]) or not any(
            " " in row[0] for row in rows[1:]
        )
        if len(rows[0]) > 1 and has_key:
            return rows, delimiter
    return [], ""


def _table(
    rows: list[list[str]], path: str, column: str | None, is_spaced: bool = False
) -> NameTable | None:
    first, columns = rows[0], [list(cells) for cells in zip(*rows, strict=True)]
    above_ids = [x[0] for x in columns if _are_ids(x[1:]) and not _are_ids(x[:1])]
    is_titled = min(len(first), len(rows)) > 1 and (
        _has_header(rows) or bool(above_ids) and (len(rows) > 2 or any(map(_is_title, first)))
    )
    if is_titled or (column and not column.isdecimal()):
        table = _of_columns([cells[1:] for cells in columns], first, path, column)
    else:
        table = _of_columns(columns, [], path, column)
    # `no damage`, `level 1`, `level 2` has the shape of a header above ids.
    is_keyed = any(_is_title(cells[0]) and _are_codes(cells[1:]) for cells in columns)
    if column or (is_titled and (is_keyed or not is_spaced)):
        return table
    names = table.names
    if not table.keys or len(set(names)) < _DISTINCT * len(names) or not all(names):
        return None
    return None if _are_ids(names) else table._replace(is_sure=False, is_spaced=is_spaced)


def _of_columns(
    columns: list[list[str]], titles: list[str], path: str, column: str | None
) -> NameTable:
    def rank(at: int) -> tuple:
        cells, title = columns[at], titles[at].lower() if titles else ""
        return not _are_ids(cells), "name" in title, not _are_codes(cells), len(set(cells)), at

    folded = [title.casefold() for title in titles]
    if not column:
        chosen = max(range(len(columns)), key=rank)
    elif column.casefold() in folded:
        chosen = folded.index(column.casefold())
    elif column.isdecimal() and 1 <= int(column) <= len(columns):
        chosen = int(column) - 1
    else:
        choices = titles or [str(at + 1) for at in range(len(columns))]
        raise UserError(
            f"--class_names_column does not fit {path}. {unknown('column', column, choices)}",
            code="unknown_column",
        )
    names = columns[chosen]
    keys = [x for at, x in enumerate(columns) if at != chosen and len(set(x)) == len(x)]
    keys.sort(key=lambda cells: bool(titles) and not titles[columns.index(cells)])  # pandas' index.
    ids = next(filter(_are_ids, keys), None)
    order = sorted(range(len(names)), key=lambda at: int(ids[at]) if ids else at)
    repeated_keys = []
    for cells in columns:
        name_by_key = dict(zip(cells, names, strict=True))
        num_pairs = len(set(zip(cells, names, strict=True)))
        if cells is not names and len(name_by_key) == num_pairs == len(set(names)) < len(names):
            repeated_keys.append(name_by_key)
    return NameTable(
        [names[row] for row in order],
        [[cells[row] for row in order] for cells in keys],
        repeated_keys=tuple(repeated_keys),
    )


def _from_json(text: str, path: str, column: str | None) -> NameFile:
    try:
        value = json.loads(
            text, parse_float=lambda x: int(n) if (n := float(x)).is_integer() else n
        )
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}).", code="bad_json"
        ) from None
    except (RecursionError, ValueError):
        value = None
    titles: list[str] = []
    rows: list[Any] = [[None]]
    if isinstance(value, dict):  # Keras's ImageNet index gives each class as [synset, name].
        rows = [[key, *(item if isinstance(item, list) else [item])] for key, item in value.items()]
        if all(type(item) is int for item in value.values()):
            rows = [row[::-1] for row in rows]
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        titles = [key for key in value[0] if all(_is_name(item.get(key)) for item in value)]
        if "name" not in titles and any("name" in item for item in value):
            raise UserError(
                f"{path} has a class without a name. Fill it in.", code="blank_class_name"
            )
        rows = [[item[key] for key in titles] for item in value]
    elif isinstance(value, list):
        rows = [item if isinstance(item, list) else [item] for item in value]
    if not rows:
        return NameFile(path, [], False)
    if len(set(map(len, rows))) > 1 or not all(row and all(map(_is_name, row)) for row in rows):
        raise UserError(
            f'{path} must hold names, as ["cat", "dog"] or {{"0": "cat", "1": "dog"}}.',
            code="bad_class_names",
        )
    columns = [[tidy(str(cell)) for cell in cells] for cells in zip(*rows, strict=True)]
    table = _of_columns(columns, titles, path, column or (None if titles else str(len(columns))))
    return NameFile(path, table.names, False, table if table.keys else None)


def _is_name(value: Any) -> bool:
    return type(value) in (str, int) and bool(str(value).strip())
