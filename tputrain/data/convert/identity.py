"""Recognises the images that --data_dir has had before, by their pixels, and its classes."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import UserError, warn
from tputrain.api.requests import Convert
from tputrain.data.convert import table
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.earlier import Earlier

ABSENT = "no longer in the input"
_MAX_RELABELLED = 5  # More than this, and most of the known images, show a misreading.


def as_new(found: pa.Table) -> pa.Table:
    """Adds the columns that `join` adds, empty, for images with no earlier conversion."""
    no_row = np.broadcast_to(np.int32(-1), len(found))
    return table.with_columns(found, earlier_row=no_row, last_split=None, decision=None, was=None)


def join(found: pa.Table, earlier: Earlier, classes: Classes, extends: bool) -> pa.Table | None:
    """Adds what the folder knows of each image, and a row for each that the input lacks.

    Those rows are skipped unless the conversion `extends` the folder. They still remember their
    splits and decisions. Returns None for another data set, which shares no image and no name.
    """
    old = earlier.table
    rows = _earlier_rows(found, old)
    if (
        not extends
        and (rows < 0).all()
        and not np.isin(table.hashes(found["file"]), table.hashes(old["file"])).any()
    ):
        return None
    old_labels = old["labels"] if extends else _renumbered(earlier, classes)
    old = table.with_columns(
        old, earlier_row=np.arange(len(old), dtype=np.int32), earlier_labels=old_labels
    )
    inherited = ("last_split", "decision", "was", "earlier_labels")
    found = table.with_columns(
        found, earlier_row=rows, **{x: table.take(old[x], rows) for x in inherited}
    )
    if extends:
        found = _as_extension(found, old, rows)

    absent = old.filter(~np.isin(np.arange(len(old)), rows)).drop_columns(["shard", "record"])
    absent = table.with_columns(absent, labels=absent["earlier_labels"])
    if not extends:
        absent = table.skip(absent, np.ones(len(absent), bool), ABSENT)
    return table.concat([found, absent])


def is_relabelled(found: pa.Table) -> np.ndarray:
    """Which images keep their records, with other labels. For a table that `join` made."""
    differs = pc.not_equal(found["labels"], found["earlier_labels"]).fill_null(False)
    return table.is_kept(found) & table.to_numpy(differs)


def is_array(found: pa.Table) -> np.ndarray:
    """Which images are named by their position, as `x[7]` is. Such a name identifies nothing."""
    return table.to_numpy(pc.ends_with(found["file"], "]"))


def classes_as_before(
    found: Classes, earlier: Earlier, is_named: bool, request: Convert
) -> Classes:
    """For an extension: a label means what it meant, though its class has been renamed since."""
    old_names, old_ids = earlier.manifest.class_names, earlier.settings.labels
    path = earlier.folder.path
    if is_named and request.first_id is None:
        _check_first_id(found, earlier)
    new_names = [name for name in found.names[len(old_names) :] if name not in old_ids]
    by_lower_case = {name.casefold(): name for name in old_names}
    for name in new_names:
        if not is_named and name.casefold() in by_lower_case:
            raise UserError(
                f"{name!r} differs only in case from {by_lower_case[name.casefold()]!r} in {path}. "
                "Spell them alike, or list both in --class_names if they are two classes.",
                code="similar_class_names",
            )

    names = [*old_names, *new_names]
    id_by_name = old_ids | {name: class_id for class_id, name in enumerate(names)}
    ids = {}
    for label, class_id in found.ids.items():
        ids[label] = class_id if class_id < len(old_names) else id_by_name[found.names[class_id]]
        if label in old_ids and not is_named:
            ids[label] = old_ids[label]
        elif label in old_ids and ids[label] >= len(old_names):
            raise UserError(
                f"The label {label} is {old_names[old_ids[label]]!r} in {path}, and "
                f"{names[ids[label]]!r} here. To rename a class, edit class_names in its "
                "manifest.json first.",
                code="class_ids_changed",
            )
    return Classes(names, ids)


def _check_first_id(found: Classes, earlier: Earlier) -> None:
    """For --class_names without the --first_id that the folder was converted with."""
    old_ids = earlier.settings.labels
    labels = [label for label in found.ids if label.isdecimal() and label in old_ids]
    shifts = {found.ids[label] - old_ids[label] for label in labels}
    if len(shifts) == 1 and min(shifts) > 0 and all(found.ids[x] == int(x) for x in labels):
        label = labels[0]
        raise AmbiguousInput(
            f"The label {label} is {earlier.manifest.class_names[old_ids[label]]!r} in "
            f"{earlier.folder.path}, and {found.names[found.ids[label]]!r} here.",
            Reading("If the labels count as before", first_id=min(shifts)),
            Reading("If these count from 0", first_id=0),
            code="class_ids_changed",
        )


def _earlier_rows(found: pa.Table, old: pa.Table) -> np.ndarray:
    """Pairs each image with one of the folder's rows, or -1. Identical files pair up by name."""
    rows = np.full(len(found), -1, np.int32)
    pixels, old_pixels = table.to_numpy(found["pixel_digest"]), table.to_numpy(old["pixel_digest"])
    files, old_files = table.to_numpy(found["file_digest"]), table.to_numpy(old["file_digest"])
    names, old_names = table.hashes(found["file"]), table.hashes(old["file"])
    was_read = pixels != 0
    _pair(rows, (pixels ^ names) * was_read, old_pixels ^ old_names)
    # An older folder knows only the files, of the images that it shrank or turned.
    _pair(rows, (files ^ names) * was_read, old_files ^ old_names)
    _pair(rows, pixels, old_pixels)
    _pair(rows, files, old_files)
    # Format version 1 knows only the names of those.
    is_encoded_again = was_read & ~table.equals(found["is_plain"], True)
    has_only_name = (old_files == 0) & table.is_set(old["shard"])
    _pair(rows, names * is_encoded_again, old_names * has_only_name)
    _pair_lost(rows, found, old, has_only_name & (old_pixels == 0))
    return rows


def _pair_lost(rows: np.ndarray, found: pa.Table, old: pa.Table, is_lost: np.ndarray) -> None:
    """Of a damaged shard of format version 1, only its split and its length are known. If just
    that many images are left over, they are its images."""
    splits = table.distinct(old["last_split"].filter(is_lost))
    for split in splits:
        lost = np.flatnonzero(is_lost & table.equals(old["last_split"], split))
        is_left = (rows < 0) & table.is_kept(found)
        if len(splits) > 1:
            is_left &= table.equals(found["split"], split)
        if is_left.sum() == len(lost):
            rows[is_left] = lost


def _pair(rows: np.ndarray, keys: np.ndarray, old_keys: np.ndarray) -> None:
    """Pairs, one to one, those of each side that are still unpaired. A key of 0 fits nothing."""
    left = np.flatnonzero((rows < 0) & (keys != 0))
    right = np.flatnonzero(~np.isin(np.arange(len(old_keys)), rows))
    while True:
        shared, first_left, first_right = np.intersect1d(
            keys[left], old_keys[right], return_indices=True
        )
        if not len(shared):
            return
        rows[left[first_left]] = right[first_right]
        left, right = np.delete(left, first_left), np.delete(right, first_right)
        left = left[np.isin(keys[left], shared)]
        right = right[np.isin(old_keys[right], shared)]


def _renumbered(earlier: Earlier, classes: Classes) -> pa.Array:
    """Returns the earlier labels as the new classes' ids, or null where a class is gone."""
    ids = {name: class_id for class_id, name in enumerate(classes.names)}
    old_names = earlier.manifest.class_names
    # A class may have been renamed in the manifest.
    new_ids = {
        old_id: classes.ids[x] for x, old_id in earlier.settings.labels.items() if x in classes.ids
    }
    for old_id, name in enumerate(old_names):
        if classes.names[old_id : old_id + 1] == [name]:  # Two classes may share a name.
            new_ids[old_id] = old_id
        elif name in ids:
            new_ids[old_id] = ids[name]

    def renumbered(packed: str) -> str | None:
        old_ids = table.class_ids(packed)
        return table.pack(new_ids[x] for x in old_ids) if set(old_ids) <= new_ids.keys() else None

    return table.map_distinct(earlier.table["labels"], renumbered)


def _as_extension(found: pa.Table, old: pa.Table, rows: np.ndarray) -> pa.Table:
    """An extension takes away nothing that its input is silent about, and adds no copy."""
    is_known = rows >= 0
    is_silent = is_known & ~table.is_kept(found)
    weights = table.take(old["weight"], rows)
    found = table.with_columns(
        found,
        labels=pc.if_else(is_silent, found["earlier_labels"], found["labels"]),
        skipped=pc.if_else(is_silent, table.take(old["skipped"], rows), found["skipped"]),
        weight=pc.if_else(is_known & table.equals(found["weight"], 1.0), weights, found["weight"]),
    )
    is_copy = ~is_known & np.isin(
        table.to_numpy(found["pixel_digest"]), table.to_numpy(old["pixel_digest"])
    )
    found = table.skip(found, is_copy, "a copy of an image that the folder has")

    has_old_name = np.isin(table.hashes(found["file"]), table.hashes(old["file"]))
    is_beside = table.is_kept(found) & ~is_known & has_old_name & ~is_array(found)
    if is_beside.any():
        warn(
            f"{is_beside.sum():,} new image(s), such as {table.first_name(found, is_beside)}, have "
            "the name of a different image that is already converted. Both are kept. To keep only "
            "the input's images, use --overwrite in place of --extend.",
            code="images_changed",
        )

    is_changed = is_relabelled(found) & ~table.is_set(found["was"])
    count = int(is_changed.sum())
    if count > max(is_known.sum() / 2, _MAX_RELABELLED):
        raise UserError(
            f"This input would relabel {count:,} of the {is_known.sum():,} images that are already "
            f"in --data_dir, such as {table.first_name(found, is_changed)}, so its labels are "
            "probably being read another way. Give the same label flags as in the first "
            "conversion, or convert into a new --data_dir.",
            code="labels_changed",
        )
    return found
