"""Labels images by their paths, and looks for what shows the class to lie elsewhere."""

from __future__ import annotations

import collections
import glob
import posixpath
import re
from collections.abc import Collection, Sequence
from typing import Any

from hparams.errors import UserError, abbreviate, printable
from input_pipeline.split_names import split_named
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.convert import (
    advice,
    classes,
    columns,
    folder_names,
    folders,
    formats,
    hints,
    masks,
)
from tputrain.data.convert.contents import Contents
from tputrain.data.convert.file_index import FileIndex
from tputrain.data.convert.folders import Places
from tputrain.data.convert.listing import Example, Examples, Listing
from tputrain.data.convert.source import Source
from tputrain.data.files import File, Files

_MOST = 0.9  # Of the images.
_OF_NAMES = ("name", r"_([A-Za-z]+)\.\w+$")  # Rules for --class_from.


def every_image(sources: list[Source]) -> Sequence[File]:
    if len(sources) == 1:
        return sources[0].images.files
    return Files(image for source in sources for image in source.images.files)


def places(
    sources: list[Source], known: Collection[str] = (), without: Collection[str] = ()
) -> Places:
    """Of the images that lie in none of the folders `without`."""
    found = Places()
    for source in sources:
        images = source.images.files
        if without:
            images = Files(x for x in images if x.folder not in without)
        is_stated = bool(source.request.class_from or source.request.labels)
        for place in folders.places_in(source, images, known, is_stated):
            found.append(place)
    return found


def read(contents: Contents, sources: list[Source], known: Collection[str]) -> Listing:
    request = sources[0].request
    masks.check(every_image(sources), request)
    found = places(sources, known)
    listing = folders.read(found, request.class_from or "1", contents.path, request.encoding)
    names = sorted(listing.examples.labels)
    if names and set(names) <= set(known):
        return listing
    if request.class_from and not names:
        raise UserError(
            f"--class_from={request.class_from} finds no class in any path, such as "
            f"{printable(found[0].image.name)}. --dry_run shows what another rule takes.",
            code="pattern_matches_nothing",
        )
    if not request.class_from:
        _check_classes(contents, request, found, listing.examples, names, bool(known))
    check_splits(contents, request, listing.examples, listing.examples)
    _doubt_unsorted(contents, request, found, listing, names)
    return listing


def check_splits(
    contents: Contents, request: Convert, every: Examples, of_paths: Sequence[Example]
) -> None:
    """A split whose one class is none of the training classes is a folder of unsorted images."""
    if not (of_paths and every.splits & {"validation", "test"}):
        return
    trained = {label for example in every if example.split == "train" for label in example.labels}
    changes: dict[str, list[str]] = collections.defaultdict(list)
    causes, is_sure = [], False
    for split in ("validation", "test") if len(trained) > 1 else ():
        members = Examples(example for example in of_paths if example.split == split)
        if len(names := members.labels) != 1 or (name := names.pop()) in trained:
            continue
        folder = posixpath.commonpath(list({example.file.folder for example in members}))
        causes.append(f"The {split} split has one class, {name!r}, and train has no such class.")
        is_sure |= folder_names.is_plain_holder(name)
        if labels := hints.label_files(contents, request, (example.file for example in members)):
            changes["labels"] += labels
        elif folder:
            changes["exclude"].append(f"/{glob.escape(folder)}")
    if not causes:
        return
    fixes = {"labels": "take their labels from a file", "exclude": "leave those without labels out"}
    fix = " and ".join(fixes[flag] for flag in changes) or "leave it out"
    cause = f"{' '.join(causes)} If that only holds images, {fix}:"
    flags: dict[str, Any] = dict(changes)
    if "labels" in changes:
        flags |= {
            "labels": as_list(request.labels) + changes["labels"],
            "class_from": request.class_from or "1",
        }
    if is_sure:
        raise advice.Mendable(cause, code="unsorted_folder", **flags)
    advice.doubt(cause, code="unsorted_folder", **flags)


def _doubt_unsorted(
    contents: Contents, request: Convert, found: Places, listing: Listing, names: list[str]
) -> None:
    """A split without class folders may have a label file."""
    skipped = {entry.path for entry in listing.skipped}
    images = [x.image for x in found if x.split and x.image.name in skipped] if skipped else []
    if images and (labels := hints.label_files(contents, request, images, set(names))):
        advice.doubt(
            printable(
                f"Leaving out {len(images):,} image(s) that lie in no class folder, such as "
                f"{images[0].name}. If their labels are in {abbreviate(labels)}:"
            ),
            code="unused_label_file",
            labels=labels,
            class_from=request.class_from or "1",
            split=None,
        )


def _check_classes(
    contents: Contents,
    request: Convert,
    found: Places,
    examples: Examples,
    names: list[str],
    are_more_known: bool,
) -> None:
    shown = abbreviate(list(map(repr, names)))
    if not names or (len(names) == 1 and not are_more_known and not request.class_names):
        cause = (
            f"{contents.path} has one class folder, {shown}, and a classifier needs two."
            if names
            else f"{contents.path} has no class folders."
        )
        fix, changes = _elsewhere(contents, request, found)
        if changes or not names:
            raise advice.Mendable(f"{cause} {fix}", code="no_class_folders", **changes)
    elif folder_names.are_holders(names) or sum(bool(split_named(name)) for name in names) > 1:
        fix, changes = _elsewhere(contents, request, found)
        advice.doubt(
            f"Taking {shown} as the classes, though they may only hold images. {fix}",
            code="ambiguous_class_folders",
            **changes,
        )
    elif classes.are_all_different(examples):
        fix, changes = _elsewhere(contents, request, found)
        advice.doubt(
            f"Nearly every image is its own class: {shown}. {fix}",
            code="one_image_per_class",
            **changes,
        )
    elif not request.group_from and (level := _deeper_level(found)):
        _doubt_level(found, level, shown)
    elif not any(found.splits) and _have_splits_below(found):
        advice.doubt(
            "The class folders hold split folders. To keep those splits:",
            code="unused_splits",
            class_from="1",
            split=None,
        )
    elif holders := _holders_among(examples):
        advice.doubt(
            f"Taking {printable(holders[0])} as a class. If it only holds unsorted images, leave "
            "it out:",
            code="unsorted_folder",
            exclude=[f"/{glob.escape(folder)}" for folder in holders],
        )
    elif len(examples) < (1 - _MOST) * len(found):
        fix, changes = _elsewhere(contents, request, found)
        if changes:
            advice.doubt(
                f"Taking the folders {shown} as the classes. {fix}",
                code="ambiguous_class_folders",
                **changes,
            )
    else:
        _doubt_label_file(contents, request, examples, shown)


def _doubt_level(found: Places, level: int, shown: str) -> None:
    example = next(place for place in found if len(place.levels) >= level)
    name, path = example.levels[level - 1], printable(example.image.name)
    if not columns.is_unit(re.sub(r"\d", "", name)):
        advice.doubt(
            f"Taking {shown} as the classes, though the images lie in folders below them. If that "
            f"is right, --class_from=1 says so. If {name!r} is the class of {path}:",
            code="ambiguous_class_level",
            class_from=str(level),
        )
    elif found.splits <= {None, "train"}:
        advice.doubt(
            f"The images of one folder, such as {name!r} in {path}, may be drawn into different "
            "splits, which flatters the scores. To keep them together:",
            code="unused_groups",
            group_from=str(level),
        )


def _elsewhere(contents: Contents, request: Convert, found: Places) -> tuple[str, dict]:
    """Where else the labels may be, as advice and as flags."""
    if labels := hints.label_files(contents, request, (place.image for place in found)):
        return f"If the labels are in {printable(abbreviate(labels))}:", {"labels": labels}
    level = _deeper_level(found)
    for rule in (*[str(level)] * bool(level), *["parent"] * (len(contents.inputs) > 1), *_OF_NAMES):
        part_of = folders.picker(rule, "--class_from")
        parts = collections.Counter(filter(None, map(part_of, found)))
        names = {x for x in parts if not (split_named(x) or folder_names.is_holder(x))}
        if 2 <= len(names) <= parts.total() / 2 and parts.total() >= len(found) / 4:
            path, part = next((x.image.name, y) for x in found if (y := part_of(x) or "") in names)
            return f"If the classes are {folders.described(rule, path, part)}:", {
                "class_from": rule
            }
    return (
        "Put each class in a folder of its own, give the labels with --labels=FILE.csv, or say "
        "where the paths hold them with --class_from."
    ), {}


def _deeper_level(found: Places) -> int | None:
    """The first below the top that sorts nearly all the images into folders with telling names."""
    sizes = [(path, count) for (_, path), count in found.folders.items() if path]
    for level in range(1, max((len(path) for path, _ in sizes), default=0)):
        num_images = sum(count for path, count in sizes if len(path) > level)
        if num_images < _MOST * sum(count for _, count in sizes):
            break
        names = {path[level] for path, _ in sizes if path[level:] and path[level] != path[0]}
        names = {x for x in names if not (folder_names.is_holder(x) or split_named(x))}
        if 2 <= len(names) <= num_images / 2:
            return level + 1
    return None


def _have_splits_below(found: Places) -> bool:
    splits = {split_named(path[1]) if path[1:] else None for _, path in found.folders if path}
    return None not in splits and len(splits) > 1


def _holders_among(examples: Examples) -> list[str]:
    """The class folders with such names as `images`. `check_splits` sees to the other splits'."""
    trained = (example for example in examples if example.split in (None, "train"))
    paths = {example.labels[0]: example.file.name for example in trained}
    return [
        path[: f"/{path}".find(f"/{name}/") + len(name)]
        for name, path in paths.items()
        if folder_names.is_of_unsorted(name)
    ]


def _doubt_label_file(contents: Contents, request: Convert, examples: Examples, shown: str) -> None:
    """A label file beside the class folders may know what they do not."""
    if not (paths := hints.label_files(contents, request, (x.file for x in examples))):
        return
    images = (example.file for example in examples)
    file, plain = contents.file(paths[0]), Convert(encoding=request.encoding)
    try:
        with advice.quietly() as doubts:
            rows = formats.labels_of(Source(paths[0], [file], plain, FileIndex(images))).examples
    except UserError:
        return
    if 2 * len(rows.label_sets) > len(rows):  # Such as the images' ids.
        return
    by_name = examples.by_name()
    pairs = {(by_name.values(row.file.name)[-1].labels, row.labels) for row in rows}
    has_more = (
        rows.has_groups
        or any(rows.splits)
        or any(doubt.changes.keys() & {"group_column", "split_column"} for doubt in doubts)
    )
    is_drawn = examples.splits <= {None, "train"}
    if len(pairs) > 1.5 * len({name for name, _ in pairs}):
        cause = "sorts the images in another way"
    elif has_more and is_drawn and len(rows) == len(examples) and not _states_splits(request):
        cause = "also gives the images groups or splits"
    else:
        return
    advice.doubt(
        f"Taking the folders {shown} as the classes, though {printable(paths[0])} {cause}. To take "
        "the labels from there:",
        code="unused_label_file",
        labels=paths,
    )


def _states_splits(request: Convert) -> bool:
    return bool(request.split_list or request.group_from or request.groups or request.resplit)
