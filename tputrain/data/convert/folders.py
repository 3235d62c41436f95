"""Labels that are in the images' paths: class folders, or the files' names."""

from __future__ import annotations

import collections
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hparams.errors import UserError, abbreviate, printable
from input_pipeline.split_names import split_named
from input_pipeline.text import decode_names
from tputrain.data.class_names import tidy
from tputrain.data.convert import advice, cells, contents
from tputrain.data.convert.listing import Example, Examples, Listing, Skipped
from tputrain.data.convert.source import Source
from tputrain.data.files import File, SpoolWithFiles

_NUMBERED = re.compile(r"(?:\d+[-_. ]+)?([^\W\d_].*?)(?:[-_. ]*\(?\d+\)?)*")


class Place(NamedTuple):
    image: File
    split: str | None
    levels: tuple[str, ...]  # Its folders, less the split's and those that hold everything.
    is_astray: bool = False  # It lies beside split folders, and in none.


class Places(SpoolWithFiles[Place]):
    def __init__(self, places: Iterable[Place] = ()) -> None:
        # How many images lie in each folder, which stands as its split and its levels.
        self.folders: collections.Counter[tuple[str | None, tuple[str, ...]]] = (
            collections.Counter()
        )
        super().__init__(places)

    @property
    def splits(self) -> set[str | None]:
        return {split for split, _ in self.folders}

    def pack(self, value: Place) -> tuple:
        self.folders[value.split, value.levels] += 1
        return self.pack_file(value.image), *value[1:]

    def unpack(self, packed: Any) -> Place:
        return Place(self.unpack_file(packed[0]), *packed[1:])


def read(places: Places, rule: str, path: str, encoding: str | None) -> Listing:
    """`rule` is a --class_from."""
    part_of = picker(rule, "--class_from")
    names = _decoded(set(filter(None, map(part_of, places))), path, encoding)
    has_splits = any(places.splits)
    reason = f"not inside a {'SPLIT/' * has_splits}CLASS folder"
    if rule != "1":
        reason = f"--class_from={rule} finds no class in its path"
    examples, skipped = Examples(), []
    for place in places:
        if (part := part_of(place)) and not place.is_astray:
            examples.append(Example(place.image, (names[part],), place.split))
        else:
            is_outside = part and rule != "1"
            skipped.append(Skipped(place.image.name, "in no split" if is_outside else reason))
    taken = [
        f"Labels: {described(rule, example.file.name, example.labels[0])}"
        for example in examples[:1]
    ]
    taken += ["Splits: the folders or inputs that are named for them"] * has_splits
    return Listing(examples, skipped, numbers_are_ids=False, taken=taken)


def picker(rule: str, flag: str) -> Callable[[Place], str | None]:
    """The part of an image's path that a --class_from or --group_from means."""
    if rule.isdecimal() and (level := int(rule)):
        return lambda place: place.levels[level - 1] if len(place.levels) >= level else None
    if rule == "parent":
        return lambda place: posixpath.basename(posixpath.dirname(place.image.name))
    if rule == "name":
        return lambda place: (found := _NUMBERED.fullmatch(stem(place.image))) and found[1]
    pattern = cells.compiled(rule, flag)
    if not pattern.groups:
        raise UserError(
            f"{flag}={rule} must be a folder level from 1, parent, name, or a regular expression "
            "with a group in brackets, such as '([a-z]+)_\\d+'.",
            code="bad_flag_value",
        )
    return lambda place: (found := pattern.search(place.image.name)) and found[1]


def described(rule: str, path: str, part: str) -> str:
    named = {"parent": "the folders that hold the images", "name": "the files' names"}
    what = named.get(rule, f"folder level {rule}" if rule.isdecimal() else f"{rule} in the paths")
    return printable(f"{what}, such as {part} in {path}")


def stem(file: File) -> str:
    return posixpath.splitext(posixpath.basename(file.name))[0]


def places_in(
    source: Source, images: Sequence[File], known: Collection[str] = (), is_stated: bool = False
) -> Iterator[Place]:
    """`known` are classes, of which the input may hold only one. Once the user has said where the
    classes are, a folder that is named for a split cannot be one."""

    def folder_of(image: File) -> str:
        return image.name[len(source.top) :].rpartition("/")[0]

    paths = _unwrapped({f: f.split("/") if f else [] for f in set(map(folder_of, images))}, known)
    depth = _split_level(list(paths.values()), is_stated, images)
    found: dict[str, tuple[str | None, tuple[str, ...], bool]] = {}
    for folder, path in paths.items():
        split = None
        if depth is not None and len(path) > depth and (split := split_named(path[depth])):
            doubled = len(path) > depth + 2 and path[depth] == path[depth + 1]  # As train/train.
            path = path[:depth] + path[depth + 1 + doubled :]
        found[folder] = source.split or split, tuple(path), depth is not None and not split
    return (Place(image, *found[folder_of(image)]) for image in images)


def _decoded(names: set[str], input_path: str, encoding: str | None) -> dict[str, str]:
    """The name of a folder, or of a tar's member, is bytes in whatever encoding wrote it."""
    foreign = {name: os.fsencode(name) for name in names if printable(name) != name}
    texts = decode_names(foreign.values(), f"A folder's name in {printable(input_path)}", encoding)
    return {name: tidy(texts[foreign[name]] if name in foreign else name) for name in names}


def _unwrapped(paths: dict[str, list[str]], known: Collection[str]) -> dict[str, list[str]]:
    """Drops the folders that hold everything, as an archive's top folder does."""
    while True:
        tops = {path[0] for path in paths.values() if path}
        if len(tops) != 1 or max(map(len, paths.values())) < 2:
            return paths
        top = tops.pop()
        below = {tidy(name) for path in paths.values() for name in path[1:]}
        if tidy(top) in known and below.isdisjoint(known):
            return paths
        if split_named(top) and not any(split_named(p[1]) for p in paths.values() if len(p) > 2):
            return paths
        paths = {folder: path[1:] for folder, path in paths.items()}


def _split_level(paths: list[list[str]], is_stated: bool, images: Sequence[File]) -> int | None:
    """How deep the split folders lie. A `train` that holds images itself may be a class."""
    tops = {path[0] for path in paths if path}
    nested = {path[0] for path in paths if len(path) > 1 and split_named(path[0])}
    others = sorted(top for top in tops if not split_named(top))
    if len(nested) > 1 or (tops and not others and (nested or len(tops) > 1)):
        return 0
    if is_stated:
        for depth in range(max(map(len, paths), default=0)):
            splits = {split_named(path[depth]) for path in paths if len(path) > depth}
            if len(splits - {None}) > 1 and (depth == 0 or None not in splits):
                return depth
    elif nested:
        raise advice.Mendable(
            f"{printable(min(nested))} may be a split or a class: it holds folders, and lies "
            f"beside {printable(abbreviate(others))}. If it is a class, add --class_from=1. If it "
            "is a split, leave the others out:",
            code="ambiguous_split_folder",
            exclude=[contents.pattern_for(other, images) for other in others],
        )
    return None
