"""Class folders, with or without split folders above them."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection

from hparams.errors import UserError, abbreviate, printable
from input_pipeline.split_names import split_named
from input_pipeline.text import decode_names
from tputrain.data.class_names import tidy
from tputrain.data.convert.listing import Example, Listing, Skipped
from tputrain.data.files import File

_log = logging.getLogger(__name__)


def read(
    images: list[File], input_path: str, encoding: str | None, known: Collection[str] = ()
) -> Listing:
    """`known` are classes, of which the input may hold only one."""
    folders = {image.name.rpartition("/")[0] for image in images}
    paths = _unwrapped({folder: folder.split("/") if folder else [] for folder in folders}, known)
    splits = _split_folders(list(paths.values()))
    places = {folder: place for folder, path in paths.items() if (place := _place(path, splits))}
    names = _decoded({name for name, _ in places.values()}, input_path, encoding)
    examples, skipped = [], []
    for image in images:
        if place := places.get(image.name.rpartition("/")[0]):
            examples.append(Example(image, (names[place[0]],), place[1]))
        else:
            layout = "SPLIT/CLASS" if splits else "CLASS"
            skipped.append(Skipped(image.name, f"not inside a {layout} folder"))
    if not examples:
        raise UserError(
            f"The images in {input_path} are not in class folders. Put each class in a folder of "
            "its own, or give their labels with --labels=FILE.csv."
        )
    return Listing(examples, skipped, numbers_are_ids=False)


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
        _log.info("Looking inside %s, the only folder with images.", printable(top))
        paths = {folder: path[1:] for folder, path in paths.items()}


def _split_folders(paths: list[list[str]]) -> dict[str, str]:
    """The top folders that are splits. A `train` that holds images itself is a class."""
    tops = {path[0] for path in paths if path}
    nested = {path[0] for path in paths if len(path) > 1}
    splits = {top: split for top in nested if (split := split_named(top))}
    others = sorted(top for top in tops if not split_named(top))
    if others and len(splits) == 1:
        raise UserError(
            f"{printable(min(splits))} may be a split or a class: it holds folders, and lies "
            f"beside {printable(abbreviate(others))}. If it is a split, give it as --input or "
            "move the others away. If it is a class, put its images directly in it."
        )
    if not splits and not others and len(tops) > 1:
        raise UserError(
            f"{printable(abbreviate(sorted(tops)))} look like splits, but hold no class folders. "
            "Put each class in a folder inside them, or give the labels with --labels=FILE.csv."
        )
    return splits


def _place(path: list[str], splits: dict[str, str]) -> tuple[str, str | None] | None:
    """The class and the split of the images in a folder. Folders below a class belong to it."""
    split = None
    if splits and path:
        if not (split := splits.get(path[0])):
            return None
        doubled = len(path) > 2 and path[0] == path[1]  # As train.zip unpacks to train/train.
        path = path[2:] if doubled else path[1:]
    return (path[0], split) if path else None
