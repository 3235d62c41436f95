"""Draws a split that is stratified by class, and keeps identical files and groups together.

Images go by their positions, in arrays, since there may be many millions.
"""

from __future__ import annotations

import array
import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from input_pipeline.split_names import SPLITS
from tputrain.data.convert import lookup

_UNLABELLED = -1  # Images without labels are shared out as if they were a class.

ClassIds = Callable[[int], list[int]]  # Of an image.


class Units(NamedTuple):
    """The sets that must stay together. Unit `i` has `images[ends[i] : ends[i + 1]]`."""

    images: np.ndarray
    ends: np.ndarray

    @classmethod
    def joining(cls, order: np.ndarray, links: Iterable[np.ndarray]) -> Units:
        """Of the images in `order`. Each array of `links` gives each place there another that it
        must stay with, or itself. Chains of links hold too."""
        parents = np.arange(len(order), dtype=np.int32)
        view = parents.data  # Its items are Python's numbers, which are quicker one by one.

        def root(at: int) -> int:
            while view[at] != at:
                view[at] = view[view[at]]
                at = view[at]
            return at

        for others in links:
            for at in np.flatnonzero(others != np.arange(len(order))).data:
                first, later = sorted((root(at), root(int(others[at]))))
                view[later] = first
        while not np.array_equal(above := parents[parents], parents):
            parents = above
        places, ends = lookup.runs(parents)
        return cls(order[places], ends)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.ends)

    def members(self, unit: int) -> list[int]:
        return self.images[self.ends[unit] : self.ends[unit + 1]].tolist()


def draw(
    units: Units,
    placed: Sequence[str | None],
    class_ids: ClassIds,
    num_classes: int,
    shares: dict[str, float],
    dealt: Iterable[tuple[str, list[int]]],
) -> dict[str, np.ndarray]:
    """Gives each unit, largest first, to the split that is shortest of the unit's classes. Those
    that are `placed` in a split go there, before all others."""
    given = {name: array.array("i") for name in (*shares, *SPLITS)}
    owed = {name: [0.0] * (num_classes + 1) for name in given}

    def give(split: str | None, labels: Iterable[list[int]]) -> str:
        counts: dict[int, int] = {}
        for ids in labels:
            for class_id in ids or [_UNLABELLED]:
                counts[class_id] = counts.get(class_id, 0) + 1
        need = dict.fromkeys(shares, 0.0)
        for name, share in shares.items():
            for class_id, count in counts.items():
                owed[name][class_id] += share * count
                need[name] += owed[name][class_id] * count
        chosen = split or max(need, key=need.__getitem__)
        for class_id, count in counts.items():
            owed[chosen][class_id] -= count
        return chosen

    filled = {give(name, [ids]) for name, ids in dealt}
    is_free = np.fromiter((not split for split in placed), bool, len(placed))
    for unit in np.lexsort((-units.sizes, is_free)).data:
        members = units.members(unit)
        given[give(placed[unit], map(class_ids, members))].extend(members)
    splits = {name: np.array(members) for name, members in given.items()}
    for name in [name for name in shares if not (given[name] or filled)]:
        largest = max(shares, key=shares.__getitem__)
        size = shares[name] * len(units.images)
        splits[name] = _spared(splits[largest], units, is_free, class_ids, size)
        splits[largest] = splits[largest][~np.isin(splits[largest], splits[name])]
    return splits


def _spared(
    images: np.ndarray, units: Units, is_free: np.ndarray, class_ids: ClassIds, size: float
) -> np.ndarray:
    """For a split whose share of each class is less than a group: whole units of `images`, each of
    other classes, which leave those classes some."""

    def counted(some: Iterable[int]) -> collections.Counter[int]:
        return collections.Counter(c for image in some for c in class_ids(image))

    left, spared = counted(images), array.array("i")
    can_go = is_free & np.isin(units.images[units.ends[:-1]], images)
    by_size = np.argsort(units.sizes, kind="stable")
    for unit in map(units.members, by_size[can_go[by_size]]):
        counts, is_wanted = counted(unit), len(spared) + len(unit) / 2 < size or not spared
        if is_wanted and all(n < left[c] for c, n in counts.items()):
            spared.extend(unit)
            for class_id in counts:
                left[class_id] = 0
    return np.array(spared)
