"""Decides which split each image goes to."""

from __future__ import annotations

import collections
import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from hparams.errors import UserError
from input_pipeline.split_names import SPLITS
from tputrain.data.convert import advice, drawing, lookup
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.listing import Examples
from tputrain.data.convert.survey import DIGEST, Item, digest
from tputrain.data.spool import Selection

_log = logging.getLogger(__name__)
DEFAULT = "80/20"

Members = dict[str, Selection[Item]]  # By split.
Placing = Callable[[list[Item]], str | None]  # The split that these must go to, if any.


def parse(text: str) -> dict[str, float]:
    """`80/10/10`, or `0.8,0.2`, as each split's share of one."""
    try:
        parts = [float(part.strip().rstrip("%")) for part in re.split("[/,:]", text)]
    except ValueError:
        parts = []
    total = sum(parts)
    whole = math.isclose(total, 100) or math.isclose(total, 1)
    if not whole or len(parts) > len(SPLITS) or min(parts) < 0:
        raise UserError(
            f"--split={text} must be percentages that add up to 100, for train/validation or "
            "train/validation/test: 80/20 or 80/10/10, say.",
            code="bad_flag_value",
        )
    return {name: part / total for name, part in zip(SPLITS, parts, strict=False) if part}


def shares_to_draw(examples: Examples, split: str | None, resplit: bool) -> dict[str, float] | None:
    """None where the input's own splits are kept. A lone training split counts as none."""
    given = [name for name in SPLITS if name in examples.splits]
    if given not in ([], ["train"]) and not resplit:
        if split:
            raise ignored(split, given)
        return None
    if not split:
        _log.info(
            "Drawing train/validation as %s within each class; `convert --split` sets that.",
            DEFAULT,
        )
    return parse(split or DEFAULT)


def ignored(split: str, given: list[str]) -> UserError:
    return advice.Mendable(
        f"--split={split} would be ignored: the input has its own splits ({', '.join(given)}). "
        "Drop it, or add --resplit to pool them and draw new ones:",
        code="input_has_splits",
        resplit=True,
    )


def assign(
    items: Sequence[Item],
    classes: Classes,
    shares: dict[str, float] | None,
    seed: int,
    placing: Placing | None = None,
    dealt: Iterable[tuple[str, list[int]]] = (),
) -> Members:
    """Each split's items, shuffled. A draw goes on from the splits and class ids in `dealt`."""

    def column(value_of: Callable[[Item], object], dtype: DTypeLike = DIGEST) -> np.ndarray:
        return np.fromiter(map(value_of, items), dtype, len(items))

    def ranks(purpose: bytes) -> np.ndarray:  # Unlike `random`, the same on every Python.
        start = b"%s %d " % (purpose, seed)
        return column(lambda item: digest(start + os.fsencode(item.example.file.name)))

    if shares:
        order = np.argsort(ranks(b"draw"), kind="stable").astype(np.int32)
        copies = lookup.firsts(column(lambda item: item.digest)[order])
        groups = column(lambda i: i.example.group and digest(ascii(i.example.group).encode()))[
            order
        ]
        mates = np.where(groups != b"", lookup.firsts(groups), copies)
        del groups
        units = drawing.Units.joining(order, [copies, mates])
        placed = [
            placing and placing([items[at] for at in units.members(unit)])
            for unit in range(len(units.sizes))
        ]
        numbers: dict[tuple[str, ...], int] = {}
        kinds = column(lambda item: numbers.setdefault(item.example.labels, len(numbers)), np.int32)
        ids = list(map(classes.of, numbers))
        splits = drawing.draw(
            units, placed, lambda at: ids[kinds[at]], len(classes.names), shares, dealt
        )
    else:
        given = column(lambda item: (*SPLITS, None).index(item.example.split), np.int8)
        splits = {name: np.flatnonzero(given == at) for at, name in enumerate(SPLITS)}
    rank = ranks(b"order")
    return {
        name: Selection(items, members[np.argsort(rank[members], kind="stable")])
        for name, members in splits.items()
        if len(members)
    }


def check_filled(members: Members, shares: dict[str, float], classes: Classes) -> None:
    if not (name := next((name for name in shares if name not in members), None)):
        return
    items = (item for split in members.values() for item in split.unordered())
    sizes = collections.Counter(c for item in items for c in classes.of(item.example.labels))
    lone = [classes.names[class_id] for class_id, size in sizes.items() if size == 1]
    if 2 * len(lone) > len(sizes):
        total = sum(map(len, members.values()))
        raise advice.Mendable(
            f"{'Every' if len(lone) == len(sizes) else 'Nearly every'} image became its own class "
            f"({len(sizes):,} classes, such as {min(lone)!r}, for {total:,} images), so the "
            f"{name} split would be empty. The labels may come from the wrong column or folder: "
            "see --label_column, --class_from and --dry_run. If they are right, use --split=100.",
            code="one_image_per_class",
        )
    raise UserError(
        f"The {name} split would be empty: each class has too few different images or groups. "
        "Add some, give it a larger share with --split, or use --split=100.",
        code="empty_split",
    )
