"""Decides which split each image goes to. An image that the folder has had keeps its own."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import UserError, warn
from input_pipeline.split_names import SPLITS
from tputrain.data.convert import group, identity, table

DEFAULT = "80/20"
# Where people answer image by image, fewer validation images than this give no score.
MIN_ANSWERS_TO_SCORE = 20
TOO_FEW_TO_SCORE = "held out for validation, which has too few images to score"

Shares = dict[str, float]

_log = logging.getLogger(__name__)
_NONE = -1  # A split is its position in SPLITS.
_TRAIN = SPLITS.index("train")


def parse(text: str) -> Shares:
    """Parses `80/10/10` or `0.8,0.2` into each split's share of one."""
    try:
        parts = [float(part.strip().rstrip("%")) for part in re.split("[/,:]", text)]
    except ValueError:
        parts = []
    total = sum(parts)
    is_whole = math.isclose(total, 100) or math.isclose(total, 1)
    if not is_whole or len(parts) > len(SPLITS) or min(parts) < 0:
        raise UserError(
            f"--split={text} must be percentages that add up to 100, for train/validation or "
            "train/validation/test: 80/20 or 80/10/10, say.",
            code="bad_flag_value",
        )
    return {name: part / total for name, part in zip(SPLITS, parts, strict=False) if part}


def stated(found: pa.Table) -> table.Column:
    """Returns the split that a correction gives each image, or else the input. It may be null."""
    return pc.coalesce(found["decided_split"], found["split"])


def settled(found: pa.Table) -> table.Column:
    """Returns the split that the folder has had each image in, or else a correction's, or null."""
    return pc.coalesce(found["last_split"], found["decided_split"])


def as_given(found: pa.Table) -> pa.Table:
    """Keeps the input's own splits, except where they would let one image be in two."""
    found = table.with_columns(found, split=stated(found))
    given = _codes(found["split"])
    given[given == _NONE] = _TRAIN  # A correction has labelled an image that lies in no split.
    known = _codes(found["last_split"])
    is_new = table.is_kept(found) & (known == _NONE)

    copies = np.unique(table.to_numpy(found["pixel_digest"]), return_inverse=True)[1]
    known_splits = _splits_by_unit(copies, known)[copies]
    clashes = is_new & (known_splits != 0) & (known_splits & (1 << given) == 0)
    found = table.skip(found, clashes, "a copy of an image that the folder has in another split")
    is_new &= ~clashes
    new_splits = _splits_by_unit(copies, np.where(is_new, given, _NONE))[copies]
    is_leak = is_new & (given == _TRAIN) & (new_splits > 1 << _TRAIN)
    found = table.skip(found, is_leak, "the same image is in the validation or test split")
    if is_leak.any():
        warn(
            f"{is_leak.sum():,} training image(s) are left out, since the same images are in the "
            f"validation or test split. One is {table.first_name(found, is_leak)}.",
            code="duplicates_across_splits",
        )

    splits = _with_known_units(found, _codes(settled(found)))
    _warn_if_not_taken(found, found["split"], splits)
    return _with_splits(found, np.where(splits == _NONE, given, splits))


def _warn_if_not_taken(found: pa.Table, given: table.Column, splits: np.ndarray) -> None:
    is_moved = table.is_kept(found) & table.is_set(given) & (splits != _NONE)
    is_moved &= splits != _codes(given)
    if is_moved.any():
        warn(
            f"{is_moved.sum():,} image(s) are not put in the split that the input gives them, "
            f"such as {table.first_name(found, is_moved)}, since the folder has had them or their "
            "groups in another. To take the input's splits, convert into a new folder.",
            code="splits_kept",
        )


def at_random(found: pa.Table, shares: Shares, seed: int, counts_known: bool) -> pa.Table:
    """Ranks the new units within their class by a hash, and cuts at the shares.

    With `counts_known`, the shares are of all images, so that even images which are added one at a
    time reach every split. Otherwise they are of the new ones.
    """
    is_kept = table.is_kept(found)
    known = _codes(settled(found))
    splits = _with_known_units(found, known)
    if (known != _NONE).any():
        splits = _with_same_names(found, known, splits)
    _warn_if_not_taken(found, found["decided_split"], splits)
    is_counted = is_kept if counts_known else is_kept & (known == _NONE)
    classes = np.zeros(len(found), np.int32)
    classes[is_kept] = group.rarest_classes(found["labels"].filter(is_kept))
    num_classes = int(classes.max()) + 1

    needs = {}
    for name, share in shares.items():
        split = SPLITS.index(name)
        is_there = is_counted & (splits == split)
        needs[split] = share * np.bincount(classes[is_counted], minlength=num_classes)
        needs[split] -= np.bincount(classes[is_there], minlength=num_classes)
    largest = SPLITS.index(max(shares, key=shares.__getitem__))
    del needs[largest]

    free = np.flatnonzero(is_kept & (splits == _NONE)).astype(np.int32)
    if len(free):
        draw = _Draw(table.to_numpy(found["unit"])[free], classes[free], seed, largest)
        filled = set(np.unique(splits[is_kept]).tolist())
        splits[free] = draw.splits(needs, filled if len(free) < is_kept.sum() else set())
    return _with_splits(found, splits)


def without_validation(found: pa.Table) -> pa.Table:
    """Gives the validation images that were just drawn to `train`, and leaves out the others."""
    is_validation = table.equals(found["split"], "validation")
    groups = group.firsts_of(found["group"])
    is_held_out = np.isin(groups, groups[table.is_set(settled(found))])
    splits = pc.if_else(is_validation, "train", found["split"])
    found = table.skip(found, is_validation & is_held_out, TOO_FEW_TO_SCORE)
    return table.with_columns(found, split=pc.if_else(table.is_kept(found), splits, None))


class _Draw:
    """Deals units out to the smaller splits. The largest split gets the rest."""

    def __init__(self, keys: np.ndarray, classes: np.ndarray, seed: int, largest: int) -> None:
        """Takes each image's unit and class. A lower class is a rarer one."""
        # Units are numbered in the order of their hashes.
        self._unit_of = np.unique(mixed(keys, seed), return_inverse=True)[1].astype(np.int32)
        num_classes = int(classes.max()) + 1
        pairs = self._unit_of.astype(np.int64) * num_classes + classes
        pairs, counts = np.unique(pairs, return_counts=True)
        # Unit `i` has `counts` images of `classes`, from `starts[i]` up to `starts[i + 1]`.
        self._classes = (pairs % num_classes).astype(np.int32)
        self._counts = counts.astype(np.int32)
        self._starts = np.append(
            np.flatnonzero(np.diff(pairs // num_classes, prepend=-1)), len(pairs)
        )
        self._largest = largest
        self._split_of = np.full(len(self._starts) - 1, largest, np.int8)

    def splits(self, needs: dict[int, np.ndarray], filled: set[int]) -> np.ndarray:
        """Returns each image's split. `needs` has how many images of each class a split lacks."""
        # A unit with several classes is dealt with its rarest, and counts towards the others.
        rarest = self._classes[self._starts[:-1]]
        by_class = np.argsort(rarest, kind="stable")
        strata = np.split(by_class, np.flatnonzero(np.diff(rarest[by_class])) + 1)
        for number, (split, need) in enumerate(needs.items()):
            for units in strata:
                # Two splits start from opposite ends, so that neither shifts the other's cut.
                self._fill(
                    split,
                    need,
                    units[::-1] if number else units,
                    may_overshoot=not filled and not number,
                )
            if not filled and not (self._split_of == split).any():
                self._fill_somehow(split, need, strata)
        return self._split_of[self._unit_of]

    def _fill(self, split: int, need: np.ndarray, units: np.ndarray, may_overshoot: bool) -> None:
        units = units[self._split_of[units] == self._largest]
        if not len(units):
            return
        class_id = self._classes[self._starts[units[0]]]
        sizes = self._counts[self._starts[units]]
        first_need = need[class_id]
        for unit, size in zip(units.data, sizes.data, strict=True):
            if need[class_id] <= 0.5:
                break
            if size < 2 * need[class_id]:  # Taking it brings the split nearer to its share.
                self._give(unit, split, need)
        # A class of a few bursts should still be evaluated.
        is_empty = need[class_id] == first_need and first_need >= 1
        if may_overshoot and is_empty and len(units) > 2 and sizes.min() <= 4 * first_need:
            self._give(units[sizes.argmin()], split, need)

    def _fill_somehow(self, split: int, need: np.ndarray, strata: Iterable[np.ndarray]) -> None:
        """Where a split's share of each class is less than a unit, gives it a few small ones."""
        target = need.sum()
        candidates = []
        for units in strata:
            units = units[self._split_of[units] == self._largest]
            if len(units) > 1:
                candidates.append(min((self._size(unit), unit) for unit in units.tolist()))
        given = 0
        for size, unit in sorted(candidates):
            if not given or given + size / 2 < target:
                self._give(unit, split, need)
                given += size

    def _size(self, unit: int) -> int:
        return int(self._counts[self._starts[unit] : self._starts[unit + 1]].sum())

    def _give(self, unit: int, split: int, need: np.ndarray) -> None:
        self._split_of[unit] = split
        for pair in range(self._starts[unit], self._starts[unit + 1]):
            need[self._classes[pair]] -= self._counts[pair]


def mixed(keys: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64's hash. Unlike a random generator's draws, it is the same in every release."""
    values = keys + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _with_known_units(found: pa.Table, known: np.ndarray) -> np.ndarray:
    """Puts each new image where the known images of its unit are."""
    if (known == _NONE).all():
        return known.copy()
    units = np.unique(table.to_numpy(found["unit"]), return_inverse=True)[1]
    return np.where(known == _NONE, _one_split(_splits_by_unit(units, known))[units], known)


def _with_same_names(found: pa.Table, known: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """A new image under an earlier one's name may be an edit of it, so its unit goes there too."""
    same_name = group.firsts_of(found["file"])
    by_name = _one_split(_splits_by_unit(same_name, known))[same_name]
    is_file = ~identity.is_array(found)
    units = np.unique(table.to_numpy(found["unit"]), return_inverse=True)[1]
    by_unit = _one_split(_splits_by_unit(units, np.where(is_file, by_name, _NONE)))[units]
    return np.where(splits == _NONE, by_unit, splits)


def _splits_by_unit(units: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Returns a bit for each split that a unit has an image in."""
    bits = np.zeros(len(units), np.int8)
    for split in range(len(SPLITS)):
        bits[units[splits == split]] |= 1 << split
    return bits


def _one_split(bits: np.ndarray) -> np.ndarray:
    """An image that links two splits goes to `train`, where it is not scored."""
    splits = np.where(bits == 0, _NONE, _TRAIN).astype(np.int8)
    for split in range(len(SPLITS)):
        splits[bits == 1 << split] = split
    return splits


def _codes(names: table.Column) -> np.ndarray:
    return table.to_numpy(pc.index_in(names, pa.array(SPLITS)).fill_null(_NONE)).astype(np.int8)


def _with_splits(found: pa.Table, splits: np.ndarray) -> pa.Table:
    splits = np.where(table.is_kept(found), splits, _NONE)
    found = table.with_columns(found, split=table.take(pa.array(SPLITS), splits))
    return found.drop_columns("unit")
