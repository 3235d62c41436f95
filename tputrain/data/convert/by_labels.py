"""Labels images by one --labels or several, and the rest by their paths if --class_from says so."""

from __future__ import annotations

import dataclasses
import functools
import posixpath
from collections.abc import Collection, Iterable, Sequence

from hparams.errors import UserError, abbreviate, printable
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.convert import (
    advice,
    by_paths,
    delimited,
    folder_names,
    folders,
    formats,
    hints,
    masks,
    merging,
)
from tputrain.data.convert.contents import Contents, with_split
from tputrain.data.convert.file_index import FileIndex
from tputrain.data.convert.label_file import NamesNoImage
from tputrain.data.convert.listing import Example, Examples, Listing, Skipped, chained, joined
from tputrain.data.convert.lookup import Lookup
from tputrain.data.convert.source import Source
from tputrain.data.convert.split_cells import split_of_file
from tputrain.data.files import File, Files


def read(contents: Contents, sources: list[Source], class_names: Collection[str]) -> Listing:
    request, images = sources[0].request, by_paths.every_image(sources)
    listing, of_splits = _listed(contents, request, images, class_names)
    found = listing.examples
    by_name = functools.cache(found.by_name)  # Most sets have no need of it.
    skipped = [entry for entry in listing.skipped if entry.path not in by_name()]
    seen = {entry.path for entry in skipped}
    taken = listing.taken + of_splits

    of_paths, rest, unlisted = Listing(Examples()), folders.Places(), Files()
    if len(found) < len(images):
        touched = {example.file.folder for example in found} | set(map(posixpath.dirname, seen))
        rest = by_paths.places(sources, without=touched)
        left = (x for x in images if x.folder in touched or not request.class_from)
        unlisted = Files(x for x in left if x.name not in seen and x.name not in by_name())
    if request.class_from:
        masks.check(Files(place.image for place in rest), request)
        of_paths = folders.read(rest, request.class_from, contents.path, request.encoding)
    elif rest:
        _doubt_rest(contents, request, rest, found)
    if request.unlabelled == "keep_all":
        found = chained([found, Examples(Example(image, ()) for image in unlisted)])
    else:
        skipped += [Skipped(image.name, "not in the label file") for image in unlisted]
    placed = _with_folder_splits(chained([found, of_paths.examples]), sources)
    if None in found.splits - placed.splits:
        taken.append("Splits: the folders or inputs that are named for them")
    by_paths.check_splits(contents, request, placed, placed[len(found) :])
    _check_mix(found.labels, of_paths.examples.labels, request)
    taken = list(dict.fromkeys(taken + of_paths.taken))
    return Listing(placed, skipped + of_paths.skipped, listing.class_names, taken=taken)


def _listed(
    contents: Contents, request: Convert, images: Sequence[File], class_names: Collection[str]
) -> tuple[Listing, list[str]]:
    """What the label files say, and which of them are a split's."""
    label_files = _label_files(contents, request, indexed(images, contents, request), class_names)
    listing = joined([_of_file(contents, source) for source in label_files])
    if len(label_files) > 1:
        listing = dataclasses.replace(listing, examples=merging.without_repeats(listing.examples))
    return listing, [f"Splits: {x.path} is {x.split}" for x in label_files if x.split]


def indexed(images: Iterable[File], contents: Contents, request: Convert) -> FileIndex:
    template = request.file_template or "{}"
    if "{}" not in template:
        raise UserError(
            f"--file_template={template} must hold {{}}, which stands for the cell.",
            code="bad_flag_value",
        )
    index = FileIndex(images, template)
    if not request.file_ids:
        return index
    source = Source(path := str(request.file_ids), [contents.file(path)], request)
    if not (table := delimited.find(source.text, path, index)) or table.file_column is None:
        raise UserError(
            f"--file_ids={path} must have rows of an id and an image of --input.",
            code="bad_file_ids",
        )
    id_column = int(table.file_column == 0)
    by_id, file_column = Lookup(table.rows, lambda row: (row.cells[id_column],)), table.file_column

    def file_of(cell: str) -> str:
        return found[-1].cells[file_column] if (found := by_id.values(cell)) else ""

    return FileIndex(index.files, template, file_of)


def _label_files(
    contents: Contents, request: Convert, index: FileIndex, class_names: Collection[str]
) -> list[Source]:
    given = [with_split(value) for value in dict.fromkeys(as_list(request.labels))]
    files = [contents.file(path) for _, path in given]
    # Only beside other labels does a name such as val.csv make a split of a whole file.
    named = [split_of_file(file.name) for file in files]
    if len(set(named)) < 2 and not request.class_from:
        named = [split_of_file(path) for _, path in given]
        named = named if len(set(named)) > 1 else [None] * len(named)
    return [
        Source(path, [file], request, index, class_names, stated or split)
        for (stated, path), file, split in zip(given, files, named, strict=True)
    ]


def _of_file(contents: Contents, source: Source) -> Listing:
    try:
        listing = formats.labels_of(source)
    except NamesNoImage:
        request = source.request
        if request.file_ids or not (
            path := hints.file_ids(contents, request, source.images, source.files[0])
        ):
            raise
        raise advice.Mendable(
            f"The rows of {source.path} name no image. They start with ids, for which "
            f"{printable(path)} has the files. To join the two:",
            code="needs_file_ids",
            file_ids=path,
        ) from None
    if not listing.examples.labels:
        raise UserError(
            f"{source.path} gives no image a label. Fill in its label column.", code="no_labels"
        )
    return listing


def _doubt_rest(
    contents: Contents, request: Convert, rest: folders.Places, found: Examples
) -> None:
    """Whole folders that no label file mentions may have labels of their own."""
    cause = f"Leaving out {len(rest):,} image(s) that --labels does not mention, such as "
    cause += printable(rest[0].image.name)
    if more := hints.label_files(contents, request, (place.image for place in rest)):
        advice.doubt(
            f"{cause}. If their labels are in {printable(abbreviate(more))}:",
            code="unused_label_file",
            labels=as_list(request.labels) + more,
            split=None,
        )
        return
    names = {levels[0] for _, levels in rest.folders if levels}
    trained = {levels[0] for split, levels in rest.folders if levels and split == "train"}
    if len(names & found.labels) > len(names) / 2 or len(trained) > 1:
        advice.doubt(
            f"{cause}. If their folders are their classes:",
            code="unused_class_folders",
            class_from="1",
            split=None,
        )


def _check_mix(labels: set[str], names: set[str], request: Convert) -> None:
    """A list's ids and the folders' names would make two sets of classes."""
    are_numbers = all(label.isdecimal() for label in labels | names)
    if names and labels.isdisjoint(names) and not are_numbers and not request.class_names:
        raise UserError(
            f"--labels gives such labels as {min(labels)!r}, and the paths such as {min(names)!r}, "
            "with none in common. Give --class_names with a row to each class that has both.",
            code="mismatched_classes",
        )


def _with_folder_splits(examples: Examples, sources: list[Source]) -> Examples:
    """Images that have no split yet keep their folders', if that gives one to each."""

    def split_of(name: str) -> str | None:
        stated = next(source.split for source in sources if name.startswith(source.top))
        return stated or folder_names.split_of(name)

    by_folder = {e.file.folder: e.file.name for e in examples if not e.split}
    splits = {folder: split_of(name) for folder, name in by_folder.items()}
    every = {*splits.values(), *filter(None, examples.splits)}
    if not splits or None in every or len(every) < 2:
        return examples
    return Examples(e if e.split else e._replace(split=splits[e.file.folder]) for e in examples)
