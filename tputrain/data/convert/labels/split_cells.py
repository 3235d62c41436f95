"""What the cells of a split column mean: the splits' names, true or false, or codes."""

from __future__ import annotations

import collections
import functools
import posixpath
import re
from collections.abc import Collection, Mapping

from hparams.errors import UserError, abbreviate
from input_pipeline.split_names import SPLITS, split_named
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels.sheet import Sheet, letters

UNASSIGNED = "unassigned"  # Vertex AI's word for a split that is yet to be drawn.
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MAX_CODES = 20
_HEADER = re.compile(r"k?folds?(id)?|partition|usage|.*split.*")


@functools.lru_cache(4096)
def split_in(name: str) -> str | None:
    """Like `split_named`, for such names as PublicTest and trainval too."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    words = re.sub("(?i)train[-_ ]?val(id(ation)?)?", "train", words)
    return split_named(name) or split_named(words)


def split_of_file(path: str) -> str | None:
    """Goes by the file's own name, or else by its folder's."""
    folder, name = posixpath.split(path)
    return split_in(name) or split_in(posixpath.basename(folder))


def are_splits(cells: Collection[str]) -> bool:
    return all(split_in(cell) or cell.lower() == UNASSIGNED for cell in cells)


def seem_splits(header: str, cells: Collection[str]) -> bool:
    """Whether a column with these different cells seems to give splits, in any form."""
    if len(cells) > _MAX_CODES:
        return False
    values = set(map(_plain, cells))
    is_coded = _HEADER.fullmatch(letters(header)) and len(values) > 1
    is_flag = _flagged_split(header) and values <= _TRUTH.keys()
    return bool(are_splits(cells) or is_coded or is_flag)


def meanings(
    sheet: Sheet, column: int, counts: Mapping[str, int], stated: str | None
) -> dict[str, str]:
    """Returns the split of each cell in `counts`, or `skip`. `stated` is --split_values."""
    header = sheet.headers[column]
    values = set(map(_plain, counts))
    if values == {UNASSIGNED} and not stated:
        return {}
    # Among rows that have a split, those without one cannot spoil a score if they are trained on.
    known = {UNASSIGNED: "train"}
    flagged = _flagged_split(header)
    if stated:
        given = _parse(stated)
        known |= given
        if "*" in given:
            known = dict.fromkeys(values, given["*"]) | given
    elif flagged and values <= _TRUTH.keys():
        other = "test" if flagged == "train" else "train"
        known = {value: flagged if _TRUTH[value] else other for value in values}

    found = {cell: known.get(_plain(cell)) or split_in(cell) or "" for cell in counts}
    unknown = [cell for cell, split in found.items() if not split]
    if unknown:
        guess = f"{stated},*=train" if stated else _guess(header, counts)
        raise AmbiguousInput(
            f"{sheet.place_of(column, unknown[0])}: the split {unknown[0]!r} is not train, "
            f"validation or test. Correct it, or say what {abbreviate(list(map(repr, unknown)))} "
            "stand for.",
            Reading(f"If they mean {guess}", split_values=guess),
            code="unknown_split",
        )
    return found


def _flagged_split(header: str) -> str | None:
    """Returns the split that a header such as `is_valid` or `istest` asks about."""
    word = re.sub("h[eo]ldout", "test", letters(header).removeprefix("is"))
    return split_in(header) or split_in(word)


def _plain(cell: str) -> str:
    return cell.strip().lower().removesuffix(".0")


def _parse(stated: str) -> dict[str, str]:
    pairs = [part.rpartition("=") for part in stated.split(",")]
    known = {_plain(cell): split_in(split) or split.strip() for cell, _, split in pairs}
    if not all(sign for _, sign, _ in pairs) or not set(known.values()) <= {*SPLITS, "skip"}:
        raise UserError(
            f"--split_values={stated} must give each value train, validation, test or skip, with * "
            "for all others: 0=validation,*=train, say.",
            code="bad_flag_value",
        )
    return known


def _guess(header: str, counts: Mapping[str, int]) -> str:
    """Returns the likeliest --split_values."""
    times: collections.Counter[str] = collections.Counter()
    for cell, count in counts.items():
        times[_plain(cell)] += count
    codes = [value for value, _ in times.most_common() if not split_in(value)]
    if len(codes) < len(times) or len(codes) == 1 or any("," in code for code in codes):
        return ",".join(f"{x}={split_in(x) or 'train'}" for x in times if "," not in x)
    if "fold" in header.lower() or len(codes) > len(SPLITS):
        return f"{min(codes)}=validation,*=train"
    if len(codes) == 2:
        return f"{codes[0]}=train,{codes[1]}=test"
    return ",".join(f"{code}={split}" for code, split in zip(sorted(codes), SPLITS, strict=True))
