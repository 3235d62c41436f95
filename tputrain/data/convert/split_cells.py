"""What the cells of a split column mean: splits' names, true or false, or codes."""

from __future__ import annotations

import collections
import functools
import itertools
import posixpath
import re
from collections.abc import Sequence

from hparams.errors import UserError, abbreviate
from input_pipeline.split_names import SPLITS, split_named
from tputrain.data.convert import advice
from tputrain.data.convert.table import Table, letters

_UNASSIGNED = "unassigned"  # Vertex AI's word for a split that is yet to be drawn.
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MOST_CODES = 20
_TITLE = re.compile(r"k?folds?(id)?|partition|usage|.*split.*")


@functools.lru_cache(4096)
def split_in(name: str) -> str | None:
    """`split_named`, for such names as PublicTest and trainval too."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return split_named(name) or split_named(
        re.sub("(?i)train[-_ ]?val(id(ation)?)?", "train", words)
    )


def split_of_file(path: str) -> str | None:
    """By its own name, or else by its folder's."""
    folder, name = posixpath.split(path)
    return split_in(name) or split_in(posixpath.basename(folder))


def are_splits(cells: Sequence[str]) -> bool:
    return all(split_in(cell) or cell.lower() == _UNASSIGNED for cell in cells)


def seem_splits(title: str, cells: Sequence[str]) -> bool:
    values: set[str] = set()
    for cell in itertools.takewhile(lambda _: len(values) <= _MOST_CODES, cells):
        values.add(_plain(cell))
    is_coded = _TITLE.fullmatch(letters(title)) and 1 < len(values) <= _MOST_CODES
    return bool(are_splits(cells) or is_coded or _flagged(title) and values <= _TRUTH.keys())


def meanings(table: Table, column: int, cells: Sequence[str], stated: str | None) -> dict[str, str]:
    """The split of each of `cells`, or `skip`. Empty if the column assigns none."""
    distinct = dict.fromkeys(cells)
    values = set(map(_plain, distinct))
    if stated:
        known = _parsed(stated)
        known = dict.fromkeys(values, known.get("*", "")) | known
    elif values == {_UNASSIGNED}:
        return {}
    elif (split := _flagged(table.titles[column])) and values <= _TRUTH.keys():
        other = "test" if split == "train" else "train"
        known = {value: split if _TRUTH[value] else other for value in values}
    else:
        known = {}
    found = {cell: known.get(_plain(cell)) or split_in(cell) or "" for cell in distinct}
    if strange := [cell for cell, split in found.items() if not split]:
        row = next(row for row in table.rows if row.cells[column] == strange[0])
        guess = f"{stated},*=train" if stated else _guess(table.titles[column], cells)
        raise advice.Mendable(
            f"{table.place(row)}: the split {strange[0]!r} must be train, validation or test. "
            f"Correct it, or say what {abbreviate(list(map(repr, strange)))} stand for:",
            code="unknown_split",
            split_values=guess,
        )
    return found


def _flagged(title: str) -> str | None:
    """The split that a title such as `is_valid` or `istest` asks about."""
    word = re.sub("h[eo]ldout", "test", letters(title).removeprefix("is"))
    return split_in(title) or split_in(word)


def _plain(cell: str) -> str:
    return cell.strip().lower().removesuffix(".0")


def _parsed(stated: str) -> dict[str, str]:
    pairs = [part.rpartition("=") for part in stated.split(",")]
    known = {_plain(cell): split_in(split) or split.strip() for cell, _, split in pairs}
    if not all(sign for _, sign, _ in pairs) or not set(known.values()) <= {*SPLITS, "skip"}:
        raise UserError(
            f"--split_values={stated} must give each value train, validation, test or skip, with * "
            "for all others: 0=validation,*=train, say.",
            code="bad_flag_value",
        )
    return known


def _guess(title: str, cells: Sequence[str]) -> str:
    times = collections.Counter(map(_plain, cells))
    codes = [value for value, _ in times.most_common() if not split_in(value)]
    if len(codes) < len(times) or len(codes) == 1 or any("," in code for code in codes):
        return ",".join(
            f"{value}={split_in(value) or 'train'}" for value in times if "," not in value
        )
    if "fold" in title.lower() or len(codes) > len(SPLITS):
        return f"{min(codes)}=validation,*=train"
    if len(codes) == 2:
        return f"{codes[0]}=train,{codes[1]}=test"
    return ",".join(f"{code}={split}" for code, split in zip(sorted(codes), SPLITS, strict=True))
