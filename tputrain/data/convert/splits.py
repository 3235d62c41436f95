"""Decides which split each image goes to."""

from __future__ import annotations

import collections
import hashlib
import logging
import math
import os
import re
from collections.abc import Mapping

from hparams.errors import UserError
from input_pipeline.manifest import DIGEST_BYTES
from input_pipeline.split_names import SPLITS
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.listing import Example
from tputrain.data.convert.survey import Item

_log = logging.getLogger(__name__)
DEFAULT = "80/20"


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
            "train/validation/test: 80/20 or 80/10/10, say."
        )
    return {name: part / total for name, part in zip(SPLITS, parts, strict=False) if part}


def shares_to_draw(
    examples: list[Example], split: str | None, resplit: bool
) -> dict[str, float] | None:
    """None where the input's own splits are kept. A lone training split counts as none."""
    given = [name for name in SPLITS if any(example.split == name for example in examples)]
    if given not in ([], ["train"]) and not resplit:
        if split:
            raise UserError(
                f"--split={split} would be ignored: the input has its own splits "
                f"({', '.join(given)}). Add --resplit to pool them and draw new ones, or drop it."
            )
        return None
    if not split:
        _log.info(
            "Drawing train/validation as %s within each class; `convert --split` sets that.",
            DEFAULT,
        )
    return parse(split or DEFAULT)


def assign(
    items: list[Item],
    classes: Classes,
    shares: dict[str, float] | None,
    seed: int,
    placed: Mapping[bytes, str],
) -> dict[str, list[Item]]:
    """Each split's items, shuffled. `placed` has the splits of an earlier draw, by digest."""

    def rank(item: Item, purpose: bytes) -> bytes:  # Unlike `random`, the same on every Python.
        return hashlib.sha256(
            b"%s %d %s" % (purpose, seed, os.fsencode(item.example.file.name))
        ).digest()

    if shares:
        splits = _draw(sorted(items, key=lambda item: rank(item, b"draw")), classes, shares, placed)
    else:
        splits = {name: [i for i in items if i.example.split == name] for name in SPLITS}
    return {
        name: sorted(members, key=lambda item: rank(item, b"order"))
        for name, members in splits.items()
        if members
    }


def _draw(
    items: list[Item], classes: Classes, shares: dict[str, float], placed: Mapping[bytes, str]
) -> dict[str, list[Item]]:
    """Gives each unit, largest first, to the split that is shortest of the unit's classes."""
    splits: dict[str, list[Item]] = {name: [] for name in shares}
    owed = {name: [0.0] * len(classes.names) for name in shares}

    def earlier(unit: list[Item]) -> str | None:
        split = placed.get(unit[0].source_digest[:DIGEST_BYTES])
        return split if split in shares else None

    for unit in sorted(_units(items), key=lambda u: (bool(earlier(u)), len(u)), reverse=True):
        counts = collections.Counter(c for item in unit for c in classes.of(item.example.labels))
        need = dict.fromkeys(shares, 0.0)
        for name, share in shares.items():
            for class_id, count in counts.items():
                owed[name][class_id] += share * count
                need[name] += owed[name][class_id] * count
        chosen = earlier(unit) or max(need, key=need.__getitem__)
        splits[chosen] += unit
        for class_id, count in counts.items():
            owed[chosen][class_id] -= count
    for name, members in splits.items():
        if not members:
            raise UserError(
                f"The {name} split would be empty: each class has too few different images or "
                "groups. Add some, give it a larger share with --split, or use --split=100."
            )
    return splits


def _units(items: list[Item]) -> list[list[Item]]:
    """The sets that must stay together: identical files, groups, and chains of the two."""
    parents = list(range(len(items)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first: dict[bytes | str, int] = {}
    for index, item in enumerate(items):
        for key in (item.digest, item.example.group):
            if key:
                parents[root(index)] = root(first.setdefault(key, index))
    units = collections.defaultdict(list)
    for index, item in enumerate(items):
        units[root(index)].append(item)
    return list(units.values())
