"""Finds the units that a split must not divide: groups, identical images and near-duplicates."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import warn
from tputrain.data import near_duplicates
from tputrain.data.convert import examine, table
from tputrain.data.convert.earlier import Earlier

_PREFIX = "with "  # A group that has no name is called after its first file.


def group(
    found: pa.Table, earlier: Earlier | None, eval_share: float | None, keeps_groups: bool
) -> tuple[pa.Table, int | None]:
    """Adds `unit`, a number that identifies each image's unit, and names the units in `group`.

    Near-duplicates are looked for if a split of `eval_share` is drawn. Also returns their number.
    """
    # An image that is left out still ties new images to the split that it was in.
    takes_part = table.is_kept(found) | table.is_set(found["last_split"])
    digests = table.to_numpy(found["pixel_digest"]) * takes_part
    groups = found["group"] if takes_part.all() else pc.if_else(takes_part, found["group"], None)
    links = [firsts(digests)]
    if earlier and keeps_groups:
        links.append(firsts_of(earlier.column("group", found)))
        groups = pc.coalesce(groups, earlier.column("group", found))
    links.append(firsts_of(groups))
    units = connected(links)

    num_near_duplicates = None
    has_new_images = (table.is_kept(found) & ~table.is_set(found["last_split"])).any()
    if eval_share and has_new_images:
        alike = _near_duplicates(found, takes_part, earlier, eval_share)
        if alike is not None:
            num_near_duplicates = int((np.bincount(alike)[alike] > 1).sum())
            units = _with_near_duplicates(units, alike, table.is_set(groups), eval_share)

    # A unit is known by its stated group, or else by its images. Neither changes as a set grows.
    by_name = table.map_distinct(groups, lambda name: examine.file_digest(name.encode()), "uint64")
    keys = np.where(table.is_set(groups), table.to_numpy(by_name.fill_null(0)), digests)
    np.minimum.at(keys, units, keys.copy())
    names = pc.coalesce(groups, unit_names(units, groups, found["file"]))
    found = table.with_columns(found, unit=keys[units], group=names)
    return found.drop_columns("thumbnail"), num_near_duplicates


def rarest_classes(labels: table.Column) -> np.ndarray:
    """Returns each image's rarest class, as a rank from 0. Images of no class count as a class."""
    label_sets, positions = table.encode(labels)
    classes = [table.class_ids(packed or "") or [-1] for packed in label_sets]
    sizes: dict[int, int] = {}
    for class_ids, count in zip(classes, np.bincount(positions).tolist(), strict=True):
        for class_id in class_ids:
            sizes[class_id] = sizes.get(class_id, 0) + count
    rank = {x: rank for rank, x in enumerate(sorted(sizes, key=lambda x: (sizes[x], x)))}
    return np.array([min(rank[x] for x in class_ids) for class_ids in classes], np.int32)[positions]


def firsts_of(column: table.Column) -> np.ndarray:
    """Returns, for each row, the first row that has its value. A null is like no other."""
    if column.null_count == len(column):
        return np.arange(len(column), dtype=np.int32)
    positions = pc.index_in(column, pc.unique(column).drop_null()).fill_null(-1)
    return firsts(table.to_numpy(positions) + 1)


def connected(links: Sequence[np.ndarray]) -> np.ndarray:
    """Each array links every row to another, or to itself. Returns each chain's first row."""
    own = np.arange(len(links[0]), dtype=np.int32)
    starts = np.concatenate([own[linked != own] for linked in links])
    ends = np.concatenate([linked[linked != own] for linked in links])
    roots = own.copy()
    while (roots[starts] != roots[ends]).any():
        higher = np.maximum(roots[starts], roots[ends])
        np.minimum.at(roots, higher, np.minimum(roots[starts], roots[ends]))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots


def unit_names(units: np.ndarray, groups: table.Column, files: table.Column) -> table.Column:
    """Returns the name of each row's unit: its first group's, or else one after its first file."""
    grouped = np.flatnonzero(table.is_set(groups))[::-1]
    first_grouped = np.full(len(units), -1, np.int32)
    first_grouped[units[grouped]] = grouped
    first_files = table.take(files, np.where(np.bincount(units)[units] > 1, units, -1))
    after_files = pc.binary_join_element_wise(_PREFIX, first_files, "")
    return pc.coalesce(table.take(groups, first_grouped[units]), after_files)


def is_stated(groups: table.Column) -> np.ndarray:
    """Which images have a group that the input named."""
    return table.equals(pc.starts_with(groups, _PREFIX), False)


def firsts(keys: np.ndarray) -> np.ndarray:
    """Like `firsts_of`, where a key of 0 is like no other."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    ordered = keys[order]
    starts = np.arange(len(keys), dtype=np.int32)
    starts[1:][(ordered[1:] == ordered[:-1]) & (ordered[1:] != 0)] = 0
    found = np.empty_like(order)
    found[order] = order[np.maximum.accumulate(starts)]
    return found


def _near_duplicates(
    found: pa.Table, takes_part: np.ndarray, earlier: Earlier | None, eval_share: float
) -> np.ndarray | None:
    """Returns the first row of each row's near-duplicates, or None if there are too many images."""
    thumbnails = found["thumbnail"]
    if takes_part.sum() > near_duplicates.MAX_IMAGES or thumbnails.null_count == len(found):
        warn(
            "Near-duplicates were not looked for, since there are over "
            f"{near_duplicates.MAX_IMAGES:,} images. If there are any, give their groups with "
            "--group_column or --groups.",
            code="near_duplicates_not_checked",
        )
        return None
    if earlier:
        is_stored = table.is_set(earlier.column("shard", found))
        absent = np.flatnonzero(is_stored & ~table.is_set(thumbnails))
        from_shards = earlier.thumbnails(table.to_numpy(found["earlier_row"])[absent])
        thumbnails = table.replace(thumbnails, dict(zip(absent.tolist(), from_shards, strict=True)))

    rows = np.flatnonzero(takes_part & table.is_set(thumbnails))
    content = b"".join(table.values(thumbnails.take(rows)))
    pixels = np.frombuffer(content, np.uint8).reshape(len(rows), near_duplicates.THUMBNAIL_BYTES)
    classes = rarest_classes(found["labels"].take(rows))
    alike = np.arange(len(found), dtype=np.int32)
    alike[rows] = rows[near_duplicates.groups_for_split(pixels, classes, eval_share)]
    return alike


def _with_near_duplicates(
    units: np.ndarray, alike: np.ndarray, has_group: np.ndarray, eval_share: float
) -> np.ndarray:
    joined = connected([units, alike])
    limit = max(np.bincount(units).max(), np.bincount(alike).max(), eval_share * len(units))
    if np.bincount(joined).max() <= limit:
        return joined
    # Look-alikes have chained many patients together. The stated groups are the better evidence.
    own = np.arange(len(units), dtype=np.int32)
    return connected([units, np.where(has_group & has_group[alike], own, alike)])
