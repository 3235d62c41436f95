"""Labels, splits and groups that are in the images' paths: in folders, or in the files' names."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import UserError, abbreviate
from input_pipeline.split_names import split_named
from input_pipeline.text import decode_text
from tputrain.data.class_names import tidy
from tputrain.data.convert import inputs, stores, table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.inputs import Input, Inputs
from tputrain.data.convert.labels import cells
from tputrain.data.convert.table import Listing

SPLITS_TAKEN = "Splits: the folders or inputs that are named for them"
_LEVELS = re.compile(r"[1-9]\d*(/[1-9]\d*)*")
_FIRST_NUMBER = re.compile(r"^\d+[-_. ]+")
_LAST_NUMBER = re.compile(r"(?:[-_. ][\W_]*|\()?\d+\)?$")

Path = list[str]


class Place(NamedTuple):
    """A folder that holds images."""

    folder: str
    num_images: int
    split: str | None
    levels: tuple[str, ...]  # Its folders, less the split's and those that hold everything.
    is_astray: bool  # It lies beside split folders, and in none.


class Places:
    """Finds each folder's split, and the folder levels that may name its class.

    With `has_label_flag`, a folder that is named like a split is not suspected of being a class.
    A lone top folder is dropped as a wrapper, unless its name is one of `known_classes`.
    """

    def __init__(
        self,
        images: pa.Table,
        opened: Inputs,
        has_label_flag: bool,
        known_classes: Collection[str] = (),
    ) -> None:
        self.images = images
        folders, self._positions = table.encode(folders_of(images))
        counts = dict(zip(folders, np.bincount(self._positions).tolist(), strict=True))
        found: dict[str, Place] = {}
        for each_input in opened.all:
            counts_in_input = {
                folder: count
                for folder, count in counts.items()
                if f"{folder}/".startswith(each_input.prefix)
            }
            found |= _places_in(each_input, counts_in_input, has_label_flag, known_classes)
        self.all = [found[folder] for folder in folders]

    def where(self, folders: Collection[Place]) -> np.ndarray:
        """Returns which images lie in these folders."""
        chosen = set(folders)
        return np.array([place in chosen for place in self.all], bool)[self._positions]

    @property
    def splits(self) -> pa.Array:
        return pa.array([place.split for place in self.all], pa.string()).take(self._positions)

    def parts(self, rule: str, flag: str = "--class_from") -> table.Column:
        """Returns the part of each path that a --class_from or --group_from means, or null."""
        if _LEVELS.fullmatch(rule):
            levels = [int(level) - 1 for level in rule.split("/")]
            parts = [
                "/".join(x.levels[level] for level in levels)
                if max(levels) < len(x.levels)
                else None
                for x in self.all
            ]
        elif rule == "parent":
            parts = [posixpath.basename(place.folder) or None for place in self.all]
        elif rule == "name":
            return table.strings(map(_name_without_numbers, table.values(self.images["file"])))
        else:
            return self._matches(rule, flag)
        return pa.array(parts, pa.string()).take(self._positions)

    def _matches(self, rule: str, flag: str) -> table.Column:
        pattern = cells.compiled(rule, flag)
        if not pattern.groups:
            raise UserError(
                f"{flag}={rule} must be a folder level from 1, parent, name, or a regular "
                "expression with a group in brackets, such as '([a-z]+)_\\d+'.",
                code="bad_flag_value",
            )
        matches = map(pattern.search, table.values(self.images["file"]))
        return table.strings((match and match[1]) or None for match in matches)


def read(places: Places, rule: str | None, encoding: str | None) -> Listing:
    """`rule` is --class_from. By default the class is the first folder level."""
    parts = places.parts(rule or "1")
    splits = places.splits
    in_splits = [place for place in places.all if place.split]
    if rule in ("1", "parent") and len(in_splits) > 1 and not any(x.levels for x in in_splits):
        # Folders such as `train` and `test tube` hold images, and the user says they are classes.
        parts = pc.if_else(splits.is_valid(), places.parts("parent"), parts)
        splits = pa.nulls(len(parts), pa.string())
    has_splits = splits.null_count < len(splits)
    is_astray = places.where([x for x in places.all if x.is_astray and has_splits])

    labels = table.map_distinct(parts, lambda part: _decoded(part, encoding))
    images = table.labelled(places.images, pc.if_else(is_astray, None, labels), split=splits)
    if rule in (None, "1"):
        reason = f"not inside a {'SPLIT/CLASS' if has_splits else 'CLASS'} folder"
    else:
        reason = f"--class_from={rule} finds no class in its path"
        images = table.skip(images, is_astray & table.is_set(parts), "in no split")
    images = table.skip(images, ~table.is_set(images["labels"]), reason)

    origins = table.origins(images["labels"], functools.partial(table.name_at, images))
    taken = [f"Labels: {described(rule or '1', path, x)}" for x, path in list(origins.items())[:1]]
    if has_splits:
        taken.append(SPLITS_TAKEN)
    return Listing(images, origins, taken, numbers_are_ids=False)


def folders_of(images: pa.Table) -> table.Column:
    return pc.replace_substring_regex(images["file"], "/?[^/]*$", "", max_replacements=1)


def described(rule: str, path: str, part: str) -> str:
    if rule == "parent":
        what = "the folders that hold the images"
    elif rule == "name":
        what = "the files' names"
    else:
        what = f"folder level {rule}" if _LEVELS.fullmatch(rule) else f"{rule} in the paths"
    return f"{what}, such as {part} in {path}"


def stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _name_without_numbers(path: str) -> str | None:
    name = _FIRST_NUMBER.sub("", stem(path))
    while _LAST_NUMBER.search(name):
        name = _LAST_NUMBER.sub("", name)
    return name if name[:1].isalpha() else None


def _decoded(name: str, encoding: str | None) -> str:
    """The name of a folder, or of a tar's member, is bytes in whatever encoding wrote it."""
    raw = stores.unescaped(name)
    return tidy(name if raw == name.encode() else decode_text(raw, encoding))


def _places_in(
    one: Input, counts: dict[str, int], has_label_flag: bool, known_classes: Collection[str]
) -> dict[str, Place]:
    full_paths = {
        x: list(filter(None, f"{x}/".removeprefix(one.prefix).split("/"))) for x in counts
    }
    paths = _unwrapped(full_paths, known_classes)
    depth = _split_depth(paths, has_label_flag)
    found = {}
    for folder, path in paths.items():
        split = None
        if depth is not None and len(path) > depth:
            split = split_named(path[depth])
        if depth is not None and split:
            is_doubled = len(path) > depth + 2 and path[depth] == path[depth + 1]  # train/train.
            path = path[:depth] + path[depth + (2 if is_doubled else 1) :]
        is_astray = depth is not None and not split
        found[folder] = Place(folder, counts[folder], one.split or split, tuple(path), is_astray)
    return found


def _unwrapped(paths: dict[str, Path], known_classes: Collection[str]) -> dict[str, Path]:
    """Drops the folders that hold everything, as an archive's top folder does."""
    while True:
        tops = {path[0] for path in paths.values() if path}
        if len(tops) != 1 or max(map(len, paths.values())) < 2:
            return paths
        top = tops.pop()
        below = {tidy(name) for path in paths.values() for name in path[1:]}
        if tidy(top) in known_classes and below.isdisjoint(known_classes):
            return paths
        if split_named(top) and not any(split_named(x[1]) for x in paths.values() if len(x) > 2):
            return paths
        paths = {folder: path[1:] for folder, path in paths.items()}


def _split_depth(paths: dict[str, Path], has_label_flag: bool) -> int | None:
    """Returns how deep the split folders lie. A `train` that holds images itself may be a class."""
    tops = {path[0] for path in paths.values() if path}
    nested = {path[0] for path in paths.values() if len(path) > 1 and split_named(path[0])}
    others = sorted(top for top in tops if not split_named(top))
    if len(nested) > 1 or (tops and not others and (nested or len(tops) > 1)):
        return 0
    for depth in range(0 if has_label_flag else 1, max(map(len, paths.values()), default=0)):
        splits = {split_named(path[depth]) for path in paths.values() if len(path) > depth}
        covers_all = has_label_flag or all(len(path) > depth for path in paths.values() if path)
        if len(splits - {None}) > 1 and (depth == 0 or None not in splits) and covers_all:
            return depth
    if nested and not has_label_flag:
        other_folders = {
            folder.rsplit("/", len(path) - 1)[0]
            for folder, path in paths.items()
            if path and path[0] in others
        }
        patterns = [inputs.exclude_pattern(folder) for folder in sorted(other_folders)]
        raise AmbiguousInput(
            f"{min(nested)} may be a split or a class: it holds folders, and lies beside "
            f"{abbreviate(others)}.",
            Reading("If it is a split, and the others are to be left out", exclude=patterns),
            Reading("If it is a class", class_from="1"),
            code="ambiguous_split_folder",
        )
    return None
