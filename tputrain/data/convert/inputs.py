"""From the request to its examples and their classes, whatever kind of input it names."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import logging
import posixpath
from collections.abc import Collection, Iterator, Sequence

from hparams.errors import UserError, abbreviate, printable, warn
from input_pipeline.split_names import SPLITS
from tputrain.api.requests import Convert
from tputrain.data import class_names, decoders, images
from tputrain.data.class_names import NameFile
from tputrain.data.convert import (
    advice,
    amendments,
    arrays,
    by_labels,
    by_paths,
    folders,
    formats,
    hints,
    split_lists,
)
from tputrain.data.convert import classes as class_map
from tputrain.data.convert import contents as every_input
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.contents import Contents, Input
from tputrain.data.convert.listing import Examples, Listing, joined
from tputrain.data.convert.lookup import Lookup
from tputrain.data.convert.source import Source
from tputrain.data.files import File

_log = logging.getLogger(__name__)
_OF_TABLES = (
    *("file_column", "label_column", "split_column", "group_column", "weight_column"),
    *("label_separator", "label_pattern", "no_label", "unlabelled"),
)


@contextlib.contextmanager
def opened(request: Convert, known: Sequence[str] = ()) -> Iterator[tuple[Listing, Classes]]:
    """The listing's files can be read until the block ends. `known` classes keep their ids."""
    with contextlib.ExitStack() as stack:
        contents = every_input.opened(request, stack)
        listing, classes = advice.in_one_step(functools.partial(_read, contents, known), request)
        # Checking the images finds the rest, such as a HEIC file that is named as a JPEG.
        listed = (example.file for example in listing.examples)
        images.check_decoders(file for file in listed if decoders.may_be_missing_for(file.name))
        for line in () if request.dry_run else listing.taken:
            _log.info("%s", printable(line))
        yield listing, classes


def of_folder(
    path: str, found: Sequence[File], encoding: str | None, known: Collection[str]
) -> Listing:
    """Class folders, as `convert` reads them without flags."""
    contents, request = Contents([Input(path, found)]), Convert(input=path, encoding=encoding)
    listing = advice.in_one_step(lambda asked: _listing(contents, asked, None, known), request)
    # A run's folder is made before the images are checked, so this cannot wait for that.
    images.check_decoders(example.file for example in listing.examples)
    return listing


def _read(contents: Contents, known: Sequence[str], request: Convert) -> tuple[Listing, Classes]:
    given = None
    if request.class_names:
        source = Source(path := str(request.class_names), [contents.file(path)], request)
        given = class_names.parse(source.text, path, request.class_names_column)
    listing = _listing(contents, request, given, known)
    is_named = given or listing.class_names or known
    if not is_named and (named := hints.names_file(contents, request, listing.examples.labels)):
        cause = f"The classes are ids or codes, and {printable(named)} seems to name them:"
        advice.doubt(cause, code="unused_class_names", class_names=named)
    classes = class_map.number(listing, given, request, known)
    listing, classes = amendments.applied(listing, classes, contents, request)
    if not request.resplit:
        _check_own_splits(listing)
    if request.resplit or listing.examples.splits <= {None, "train"}:
        taken = [line for line in listing.taken if not line.startswith("Splits")]
        listing = dataclasses.replace(listing, taken=taken)
    return listing, classes


def _listing(
    contents: Contents, request: Convert, given: NameFile | None, known: Collection[str]
) -> Listing:
    names = {*given.names, *(given.table.names if given.table else ())} if given else set()
    sources = [dataclasses.replace(x, class_names=names) for x in contents.sources(request)]
    if not (listing := _of_sets(sources)):
        _check_images(sources)
        if request.labels:
            listing = by_labels.read(contents, sources, names)
        else:
            for name in filter(request.given().__contains__, _OF_TABLES):
                warn(f"--{name} has no effect without --labels.", code="unused_flag")
            listing = by_paths.read(contents, sources, known)
    if request.transpose:
        if listing.examples[0].array is None:
            raise advice.Mendable(
                "--transpose is for arrays, not image files. Drop it:",
                code="inapplicable_flag",
                transpose=None,
            )
        listing = dataclasses.replace(
            listing, examples=Examples(map(arrays.transposed, listing.examples))
        )
    if request.group_from:
        listing = _with_path_groups(listing, sources, request.group_from)
    index = by_labels.indexed((example.file for example in listing.examples), contents, request)
    listing = split_lists.applied(listing, contents, request, index)
    broken = [entry for one in contents.inputs for entry in one.skipped]
    return dataclasses.replace(listing, skipped=broken + listing.skipped)


def _of_sets(sources: list[Source]) -> Listing | None:
    """For inputs that bring their own labels."""
    found = [formats.set_of(source) for source in sources]
    parts = []
    for source, part in zip(sources, found, strict=True):
        if not part:
            if any(found):
                raise UserError(
                    f"{source.path} is not of the same kind as the other inputs. Convert one kind, "
                    "and add the other with --extend.",
                    code="mixed_inputs",
                )
            return None
        if unused := [name for name in ("labels", "class_from") if getattr(source.request, name)]:
            cause = f"{source.path} has its own labels. Drop --{unused[0]}:"
            raise advice.Mendable(cause, code="inapplicable_flag", **dict.fromkeys(unused))
        if source.split and len(part.examples.splits) == 1:
            examples = Examples(example._replace(split=source.split) for example in part.examples)
            part = dataclasses.replace(part, examples=examples)
        parts.append(part)
    listing = joined(parts)
    if not listing.examples:
        raise UserError(f"{sources[0].path} gives no image a label.", code="no_labels")
    if len({example.array is None for example in listing.examples}) > 1:
        raise UserError(
            "The inputs hold both arrays and files. Add one kind with --extend.",
            code="mixed_inputs",
        )
    return listing


def _check_images(sources: list[Source]) -> None:
    for source in sources:
        others = collections.Counter(
            printable(posixpath.splitext(file.name)[1]) or "without extension"
            for file in _other_files(source)
        )
        kinds = abbreviate([f"{count:,} {kind}" for kind, count in others.most_common()])
        # An input of its own may hold the label files.
        if not source.images.files and not (
            source.request.labels and any(x.images.files for x in sources)
        ):
            raise UserError(
                f"{source.path} holds no images{f', only other files ({kinds})' if kinds else ''}. "
                "--input takes a folder or an archive with a folder of images for each class.",
                code="no_images",
            )
        if kinds:
            _log.info("Leaving out the files that are not images: %s.", kinds)


def _other_files(source: Source) -> Iterator[File]:
    """The images are among the files, in the same order."""
    remaining = iter(source.images.files)
    image = next(remaining, None)
    for file in source.files if len(source.files) > len(source.images.files) else ():
        if image and image.name == file.name:
            image = next(remaining, None)
        else:
            yield file


def _with_path_groups(listing: Listing, sources: list[Source], rule: str) -> Listing:
    part_of = folders.picker(rule, "--group_from")
    places = Lookup(by_paths.places(sources), lambda place: (place.image.name,))
    examples = Examples()
    for example in listing.examples:
        *_, place = folders.Place(example.file, None, ()), *places.values(example.file.name)
        examples.append(example._replace(group=part_of(place) or example.group))
    if not (first := next((example for example in examples if example.group), None)):
        raise UserError(
            f"--group_from={rule} finds no group in any path, such as "
            f"{printable(examples[0].file.name)}.",
            code="pattern_matches_nothing",
        )
    if lacking := [printable(example.file.name) for example in examples if not example.group]:
        advice.doubt(
            f"--group_from={rule} finds no group in {abbreviate(lacking)}.", code="missing_groups"
        )
    taken = f"Groups: {folders.described(rule, first.file.name, first.group)}"
    return dataclasses.replace(listing, examples=examples, taken=[*listing.taken, taken])


def _check_own_splits(listing: Listing) -> None:
    splits = listing.examples.splits
    if splits <= {None, "train"}:
        return
    if None in splits:
        example = next(example for example in listing.examples if not example.split)
        raise advice.Mendable(
            f"Some images have a split, but not {printable(example.file.name)}. State it before "
            "its --input or --labels, as in --labels=train=FILE, or draw new splits of them all:",
            code="partial_splits",
            resplit=True,
        )
    homes: dict[str, int] = collections.defaultdict(int)  # A bit to each split.
    for example in listing.examples if listing.examples.has_groups else ():
        homes[example.group] |= 1 << SPLITS.index(example.split)
    if crossing := [printable(x) for x, bits in homes.items() if x and bits.bit_count() > 1]:
        advice.doubt(
            f"{len(crossing):,} group(s) cross the input's own splits, which flatters the scores: "
            f"{abbreviate(crossing)}. To draw new splits that keep each together:",
            code="groups_cross_splits",
            resplit=True,
        )
