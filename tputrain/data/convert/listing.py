"""The first stages: from the opened inputs to a checked table of labels, splits and groups."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np
import pyarrow.compute as pc

from hparams.errors import UserError, warn
from tpu_utils import storage
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.convert import corrections, table
from tputrain.data.convert.checks import class_folders, coverage, file_names, masks
from tputrain.data.convert.checks.hints import Hints
from tputrain.data.convert.corrections import Decision
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.inputs import Inputs, with_split
from tputrain.data.convert.labels import group_files, join, label_files, paths, split_lists
from tputrain.data.convert.readers import formats, hub_folder
from tputrain.data.convert.readers.sources import DataSet, LabelFile
from tputrain.data.convert.table import Listing

NOT_LABELLED = "not labelled"  # Why an image is left out, where only corrections give labels.

_FLAGS_OF_SHEETS = (
    "file_column",
    "label_column",
    "split_column",
    "group_column",
    "weight_column",
    "presence_column",
    "label_separator",
    "label_pattern",
    "no_label",
    "missing_values",
    "multi_label",
)


def read(
    opened: Inputs,
    request: Convert,
    decisions: list[Decision],
    names: Collection[str],
    known: Collection[str],
) -> Listing:
    """`names` are those of --class_names, and `known` the classes of a run or of --data_dir."""
    listing = of_data_sets(opened, request, names)
    if listing is None:
        if request.transpose:
            raise _inapplicable("--transpose is for arrays, not image files.", "transpose")
        opened.require_images(may_hold_labels=bool(request.labels))
        if request.labels:
            listing = _of_label_files(opened, request, names)
        else:
            listing = _of_paths(opened, request, decisions, {*names, *known})
        table.release_memory()
        coverage.check_unsorted_splits(listing, opened, request)
        coverage.check_unlabelled(listing, opened, request)
    if not (request.class_names or listing.class_names or known):
        coverage.check_unnamed_classes(listing, opened, request)

    if request.group_from:
        listing = _with_path_groups(listing, opened, request, request.group_from)
    for path in as_list(request.groups):
        listing = group_files.apply(listing, path, opened, request)
    if request.split_list:
        listing = _with_split_lists(listing, opened, request)
    coverage.check_splits(listing, opened, request)
    listing = _finished(listing, opened, request, decisions)
    if listing.numbers_are_ids:
        return listing
    # Beside class folders, only a row with a split may name a new class. So a typo is still caught.
    answered = corrections.labels_in([decision for decision in decisions if decision.split])
    added = {label: origin for label, origin in answered.items() if label not in names}
    return dataclasses.replace(listing, origins=added | listing.origins)


def has_class_folders(
    folders: Collection[str], decisions: list[Decision], known: Collection[str] = ()
) -> bool:
    """Whether the top folders' names are labels. If not, only the corrections give any."""
    if any(decision.ignores_folders for decision in decisions):
        return False
    return len(folders) > 1 or not set(folders).isdisjoint(known)


def other_label_files(opened: Inputs, request: Convert, decisions: list[Decision]) -> list[str]:
    """Returns the files that seem to label the images, apart from those of the decisions."""
    used = {storage.absolute(path) for path in {decision.path for decision in decisions}}
    files = Hints(opened, request).label_files(opened.images["file"])
    return [path for path in files if storage.absolute(path) not in used]


def of_data_sets(opened: Inputs, request: Convert, names: Collection[str]) -> Listing | None:
    """For inputs that bring their own labels. Returns None if they do not."""
    arrays = []
    sheets = []
    others = []
    for one in opened.all:
        source = DataSet(one, request, opened.stores)
        of_arrays = formats.array_set(source)
        embedded = None if of_arrays else formats.embedded_set(source)
        if of_arrays:
            images = of_arrays.table
            if one.split and len(pc.unique(images["split"])) == 1:
                images = table.with_columns(images, split=table.strings([one.split] * len(images)))
            arrays.append(dataclasses.replace(of_arrays, table=images))
        else:
            own_sheets = hub_folder.read(source) if embedded is None else [embedded]
            sheets += own_sheets
            if not own_sheets:
                others.append(one)
    if not arrays and not sheets:
        return None
    if others or (arrays and sheets) or len({sheet.images is None for sheet in sheets}) > 1:
        raise UserError(
            f"The inputs {opened.path} are not of the same kind. Convert one kind, and add the "
            "other with --extend.",
            code="mixed_inputs",
        )
    for flag in ("labels", "class_from"):
        if getattr(request, flag):
            raise _inapplicable(
                f"{opened.path} has its own labels, so --{flag} is of no use.", flag
            )
    if sheets:
        if request.transpose:
            raise _inapplicable("--transpose is for arrays, not image files.", "transpose")
        index = label_files.index_of(opened.images["file"], opened, request)
        return label_files.of_sheets(sheets, index, opened, request, names)
    return Listing(
        table.concat([part.table for part in arrays]),
        {label: origin for part in reversed(arrays) for label, origin in part.origins.items()},
        [line for part in arrays for line in part.taken],
        class_names=join.one_list_of_names([part.class_names for part in arrays]),
    )


def _of_label_files(opened: Inputs, request: Convert, names: Collection[str]) -> Listing:
    file_names.check_ids(opened, request)
    try:
        listing = label_files.read(opened, request, names)
    except UserError as error:
        if error.code == "no_matching_images":
            file_names.check_partial_names(opened, request)
        raise
    if request.class_from:
        listing = _with_other_folders(listing, opened, request)
    if request.unlabelled == "keep_all":
        images = listing.table
        has_no_row = table.equals(images["skipped"], join.NO_ROW)
        labels = pc.if_else(has_no_row, "", images["labels"])
        skipped = pc.if_else(has_no_row, None, images["skipped"])
        images = table.with_columns(images, labels=labels, skipped=skipped)
        listing = dataclasses.replace(listing, table=images)
    if request.class_from or request.unlabelled == "keep_all":
        listing = label_files.with_folder_splits(listing, opened)
    return listing


def _with_other_folders(listing: Listing, opened: Inputs, request: Convert) -> Listing:
    """Labels the folders that no label file mentions by their paths."""
    images = listing.table
    folders = paths.folders_of(images)
    mentioned = table.distinct(folders.filter(~table.equals(images["skipped"], join.NO_ROW)))
    is_rest = ~table.is_among(folders, mentioned)
    rest = opened.images.filter(is_rest)
    if not len(rest):
        return listing
    masks.check(rest, request)
    of_paths = paths.read(
        paths.Places(rest, opened, has_label_flag=True), request.class_from, request.encoding
    )

    labels, folder_labels = listing.origins.keys(), of_paths.origins.keys()
    are_numbers = all(label.isdecimal() for label in labels | folder_labels)
    if (
        folder_labels
        and labels.isdisjoint(folder_labels)
        and not (are_numbers or request.class_names)
    ):
        raise UserError(
            f"--labels gives such labels as {min(labels)!r}, and the paths such as "
            f"{min(folder_labels)!r}, with none in common. Give --class_names with a row to each "
            "class that has both.",
            code="mismatched_classes",
        )
    return dataclasses.replace(
        listing,
        table=table.concat([images.filter(~is_rest), of_paths.table]),
        origins=of_paths.origins | listing.origins,
        taken=listing.taken + of_paths.taken,
    )


def _of_paths(
    opened: Inputs, request: Convert, decisions: list[Decision], known: Collection[str]
) -> Listing:
    for flag in _FLAGS_OF_SHEETS:
        if flag in request.given() and getattr(request, flag) != "none":
            warn(f"--{flag} has no effect without --labels.", code="unused_flag")
    masks.check(opened.images, request)
    places = paths.Places(opened.images, opened, bool(request.class_from), known)
    listing = paths.read(places, request.class_from, request.encoding)
    if request.class_from:
        if not listing.origins:
            raise UserError(
                f"--class_from={request.class_from} finds no class in any path, such as "
                f"{table.name_at(listing.table, 0)}. --dry_run shows what another rule takes.",
                code="pattern_matches_nothing",
            )
        return listing

    if corrections.labels_in(decisions) and not has_class_folders(
        listing.origins, decisions, known
    ):
        return _of_decisions(listing, opened, request, decisions)
    if not listing.origins or not listing.origins.keys() <= set(known):
        class_folders.ClassFolders(listing, places, opened, request).check(bool(known))
    level = class_folders.subject_level(places)
    is_drawn = all(place.split in (None, "train") for place in places.all)
    if level and (is_drawn or request.resplit) and not request.group_from:
        return _with_path_groups(listing, opened, request, str(level))
    return listing


def _of_decisions(
    listing: Listing, opened: Inputs, request: Convert, decisions: list[Decision]
) -> Listing:
    """Without class folders, the corrections are the only labels. They are applied later."""
    files = other_label_files(opened, request, decisions)
    if files and not request.unlabelled:
        raise AmbiguousInput(
            f"Both {decisions[0].path} and {files[0]} label the images.",
            Reading("If the first corrects the second", labels=files),
            Reading("To take only the first", unlabelled="skip"),
            code="unused_label_file",
        )
    images = table.labelled(opened.images, None, split=listing.table["split"])
    images = table.skip(images, np.ones(len(images), bool), NOT_LABELLED)
    taken = [f"Labels: {decisions[0].path}"]
    return Listing(images, corrections.labels_in(decisions), taken, numbers_are_ids=False)


def _with_path_groups(listing: Listing, opened: Inputs, request: Convert, rule: str) -> Listing:
    images = listing.table
    parts = paths.Places(images, opened, has_label_flag=True).parts(rule, "--group_from")
    has_part = table.is_set(parts) & table.is_kept(images)
    if not has_part.any():
        raise UserError(
            f"--group_from={rule} finds no group in any path, such as {table.name_at(images, 0)}.",
            code="pattern_matches_nothing",
        )
    images = table.with_columns(images, group=pc.coalesce(parts, images["group"]))
    lacks_group = table.is_kept(images) & ~table.is_set(images["group"])
    if request.ungrouped == "skip":
        images = table.skip(images, lacks_group, "no group in its path")
    elif lacks_group.any() and not request.ungrouped:
        raise AmbiguousInput(
            f"{lacks_group.sum():,} image(s) have no group in their paths, such as "
            f"{table.first_name(images, lacks_group)}, so a group could cross the splits. If they "
            "have groups, move or rename them, or give a --group_from that finds those.",
            Reading("To leave them out", ungrouped="skip"),
            Reading("If each is a group of its own", ungrouped="keep"),
            code="missing_groups",
        )
    row = int(has_part.argmax())
    taken = f"Groups: {paths.described(rule, table.name_at(images, row), parts[row].as_py())}"
    return dataclasses.replace(listing, table=images, taken=[*listing.taken, taken])


def _with_split_lists(listing: Listing, opened: Inputs, request: Convert) -> Listing:
    index = label_files.index_of(table.kept(listing.table, "file"), opened, request)
    sheets = []
    for split, path in map(with_split, as_list(request.split_list)):
        sheet = formats.file_sheet(LabelFile(path, opened.file(path), request, index))
        sheets.append(dataclasses.replace(sheet, split=split))
    return split_lists.apply(listing, sheets, index, request)


def _finished(
    listing: Listing, opened: Inputs, request: Convert, decisions: list[Decision]
) -> Listing:
    images = listing.table
    origins = listing.origins
    if table.is_kept(images).any():  # A label that only skipped images have makes no class.
        used = {
            x
            for packed in table.distinct(table.kept(images, "labels"))
            for x in table.unpack(packed)
        }
        origins = {label: origin for label, origin in origins.items() if label in used}
    elif not decisions:
        raise UserError(f"{opened.path} gives no image a label.", code="no_labels")
    taken = list(dict.fromkeys(listing.taken))
    if request.resplit or set(table.distinct(images["split"])) <= {"train"}:
        taken = [line for line in taken if not line.startswith("Splits")]
    missing = [entry for one in opened.all for entry in one.missing] + listing.missing
    return dataclasses.replace(listing, origins=origins, taken=taken, missing=missing)


def _inapplicable(cause: str, flag: str) -> AmbiguousInput:
    return AmbiguousInput(cause, Reading("Without it", **{flag: None}), code="inapplicable_flag")
