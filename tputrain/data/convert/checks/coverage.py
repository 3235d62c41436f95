"""Rules for what the labels leave out: images, names for the classes, and a set's own splits."""

from __future__ import annotations

import posixpath
from typing import Any

import numpy as np
import pyarrow as pa

from hparams.errors import abbreviate
from input_pipeline.split_names import SPLITS
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.convert import inputs, table
from tputrain.data.convert.checks.hints import Hints
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.inputs import Inputs
from tputrain.data.convert.labels import folder_names, join, paths, split_lists
from tputrain.data.convert.table import Listing

_LEAVE_OUT = Reading("To leave them out", unlabelled="skip")
_MIN_UNMATCHED = 3
_MIN_UNMATCHED_SHARE = 0.05


def check_unlabelled(listing: Listing, opened: Inputs, request: Convert) -> None:
    """Images that got no label may have one elsewhere."""
    images = listing.table
    is_unlabelled = ~table.is_set(images["labels"])
    if request.unlabelled or not is_unlabelled.any():
        return
    hints = Hints(opened, request)
    if not request.labels:
        in_splits = images["file"].filter(is_unlabelled & table.is_set(images["split"]))
        files = hints.label_files(in_splits, listing.origins) if len(in_splits) else []
        if files:
            flags = {"labels": files, "class_from": request.class_from or "1", "split": None}
            raise AmbiguousInput(
                f"{len(in_splits):,} image(s) lie in no class folder, such as {in_splits[0]}.",
                Reading(f"If their labels are in {abbreviate(files)}", **flags),
                _LEAVE_OUT,
                code="unused_label_file",
            )
        return

    has_no_row = table.equals(images["skipped"], join.NO_ROW)
    folders = paths.folders_of(images)
    is_near_rows = table.is_among(folders, table.distinct(folders.filter(~has_no_row)))
    _check_unmatched(listing, has_no_row & is_near_rows)
    rest = images.filter(has_no_row & ~is_near_rows)
    if len(rest):
        _check_unmentioned(rest, listing, opened, request, hints)


def _check_unmatched(listing: Listing, has_no_row: np.ndarray) -> None:
    """Rows without images, beside images without rows, show that the names were changed."""
    count = min(len(listing.missing), int(has_no_row.sum()))
    if count >= max(_MIN_UNMATCHED, _MIN_UNMATCHED_SHARE * len(has_no_row)):
        raise AmbiguousInput(
            f"{len(listing.missing):,} rows name no image, such as {listing.missing[0].path}, and "
            f"{has_no_row.sum():,} images have no row, such as "
            f"{table.first_name(listing.table, has_no_row)}. If they are the same images, write "
            "their names alike.",
            _LEAVE_OUT,
            code="unmatched_rows",
        )


def _check_unmentioned(
    rest: pa.Table, listing: Listing, opened: Inputs, request: Convert, hints: Hints
) -> None:
    """`rest` are the images in the folders that no label file mentions."""
    cause = f"--labels does not mention {len(rest):,} image(s), such as {table.name_at(rest, 0)}."
    files = hints.label_files(rest["file"])
    if files:
        labels = as_list(request.labels) + files
        reading = Reading(f"If their labels are in {abbreviate(files)}", labels=labels, split=None)
        raise AmbiguousInput(cause, reading, _LEAVE_OUT, code="unused_label_file")
    places = [x for x in paths.Places(rest, opened, has_label_flag=True).all if x.levels]
    names = {place.levels[0] for place in places}
    of_training = {place.levels[0] for place in places if place.split == "train"}
    if len(names & listing.origins.keys()) > len(names) / 2 or len(of_training) > 1:
        reading = Reading("If their folders are their classes", class_from="1", split=None)
        raise AmbiguousInput(cause, reading, _LEAVE_OUT, code="unused_class_folders")


def check_unsorted_splits(listing: Listing, opened: Inputs, request: Convert) -> None:
    """A split whose one class is none of the training classes is a folder of unsorted images."""
    images = listing.table
    is_kept = table.is_kept(images)
    is_train = is_kept & table.equals(images["split"], "train")
    trained = set(table.distinct(images["labels"].filter(is_train)))
    if len(trained) < 2:
        return
    causes = []
    label_files: list[str] = []
    excluded = []
    for split in ("validation", "test"):
        members = images.filter(is_kept & table.equals(images["split"], split))
        [name, *others] = table.distinct(members["labels"]) or [None]
        if name is None or others or name in trained:
            continue
        folder = posixpath.commonpath(table.distinct(paths.folders_of(members)))
        is_stated = request.class_from and not folder_names.is_of_unsorted(name)
        if name in folder.split("/") and not is_stated:
            causes.append(f"The {split} split has one class, {name!r}, which train does not have.")
            files = Hints(opened, request).label_files(members["file"])
            label_files += files
            if not files:
                excluded.append(inputs.exclude_pattern(folder))
    if not causes:
        return
    flags: dict[str, Any] = {"exclude": excluded}
    fix = "leave them out"
    if label_files:
        flags["labels"] = as_list(request.labels) + label_files
        flags["class_from"] = request.class_from or "1"
        fix = f"take their labels from {abbreviate(label_files)}, and leave out any others"
    readings = [Reading(f"If its images are unsorted, {fix}", **flags)]
    if not request.class_from:
        readings.append(Reading("If it is a class", class_from="1"))
    raise AmbiguousInput(" ".join(causes), *readings, code="unsorted_folder")


def check_unnamed_classes(listing: Listing, opened: Inputs, request: Convert) -> None:
    path = Hints(opened, request).names_file(listing.origins)
    if path:
        raise AmbiguousInput(
            f"The labels are ids or codes, and {path} seems to name them.",
            Reading("To take those names", class_names=path),
            Reading("To keep the labels as the names", class_names="none"),
            code="unused_class_names",
        )


def check_splits(listing: Listing, opened: Inputs, request: Convert) -> None:
    images = listing.table
    if request.split_list and not request.unlabelled:
        _check_unlisted_classes(images)
    if request.resplit:
        return
    splits = table.kept(images, "split")
    if set(table.distinct(splits)) <= {"train"}:
        if not (request.split or request.split_column or request.split_list):
            _check_unused_lists(images, Hints(opened, request))
        return
    if splits.null_count:
        name = table.first_name(images, table.is_kept(images) & ~table.is_set(images["split"]))
        raise AmbiguousInput(
            f"Some images have a split, but not {name}. State it before its --input or --labels, "
            "as in --labels=train=FILE.",
            Reading("To split them all at random", resplit=True),
            code="partial_splits",
        )
    check_groups_within_splits(images, request)


def _check_unused_lists(images: pa.Table, hints: Hints) -> None:
    flags = hints.split_flags(table.kept(images, "file"))
    if flags:
        raise AmbiguousInput(
            f"The set's own splits seem to be in {abbreviate(flags['split_list'])}.",
            Reading("To keep them", **flags),
            Reading("To split at random", split="80/20"),
            code="unused_splits",
        )


def _check_unlisted_classes(images: pa.Table) -> None:
    """Where each class has lists of its own, a forgotten list would drop a class."""
    unlisted = images["labels"].filter(table.equals(images["skipped"], split_lists.NOT_LISTED))
    listed = {
        x for packed in table.distinct(table.kept(images, "labels")) for x in table.unpack(packed)
    }
    lost = {x for packed in table.distinct(unlisted) for x in table.unpack(packed)} - listed
    if lost:
        raise AmbiguousInput(
            f"No --split_list has an image of {abbreviate(sorted(lost))}. If these classes have "
            "lists of their own, give those too.",
            _LEAVE_OUT,
            code="unlisted_classes",
        )


def check_groups_within_splits(images: pa.Table, request: Convert) -> None:
    is_grouped = table.is_kept(images) & table.is_set(images["group"])
    groups, positions = table.encode(images["group"].filter(is_grouped))
    splits = images["split"].filter(is_grouped)
    num_splits = np.zeros(len(groups), np.int8)
    for split in SPLITS:
        num_splits[np.unique(positions[table.equals(splits, split)])] += 1
    crossing = [groups[position] for position in np.flatnonzero(num_splits > 1)]
    if crossing:
        without = {"group_column": "none" if request.labels or not request.groups else None}
        raise AmbiguousInput(
            f"{len(crossing):,} group(s) cross the input's own splits, which would flatter the "
            f"scores: {abbreviate(crossing)}.",
            Reading("To draw new splits that keep each together", resplit=True),
            Reading(
                "To keep the splits, and drop the groups", **without, group_from=None, groups=None
            ),
            code="groups_cross_splits",
        )
