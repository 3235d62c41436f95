"""Finds segmentation masks among the images, where they would be taken for photos."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import abbreviate
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.convert import inputs, table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import folder_names, paths

_WORD = r"[-_.](?:mask|seg|segmentation|gt|anno|label|superpixels)(?:_?\d)?"
_WITH_SUFFIX = re.compile(rf"(?i)(.+?)({_WORD})")  # For a name without its extension.

Folder = tuple[str, ...]


def check(images: pa.Table, request: Convert) -> None:
    if not _may_hold_masks(images):
        return
    stems: dict[Folder, set[str]] = collections.defaultdict(set)
    for name in table.values(images["file"]):
        stems[tuple(name.split("/")[:-1])].add(paths.stem(name))
    mask_folders = _mask_folders(stems)
    suffixes = set()
    for folder, names in stems.items():
        if mask_folders.isdisjoint(folder):
            matches = filter(None, map(_WITH_SUFFIX.fullmatch, names))
            suffixes |= {match[2] for match in matches if match[1] in names}
    patterns = [inputs.escaped(name) for name in sorted(mask_folders)]
    patterns += [f"*{suffix}.*" for suffix in sorted(suffixes)]
    # As in .gitignore, `!masks` says that they are wanted.
    patterns = [pattern for pattern in patterns if f"!{pattern}" not in as_list(request.exclude)]
    if patterns:
        raise AmbiguousInput(
            f"The images in {abbreviate(patterns)} seem to be masks or other views of the images "
            "beside them.",
            Reading("To leave them out", exclude=patterns),
            Reading("If they are images to classify", exclude=[f"!{x}" for x in patterns]),
            code="masks_among_images",
        )


def _may_hold_masks(images: pa.Table) -> bool:
    """Spares other sets the comparison of all their names."""
    folders = [tuple(x.split("/")) for x in table.distinct(paths.folders_of(images)) if x]
    for names in _children(folders).values():
        has_holder = len(names) > 1 and any(map(folder_names.is_plain_holder, names))
        if has_holder or any(map(folder_names.is_of_masks, names)):
            return True
    return bool(pc.any(pc.match_substring_regex(images["file"], rf"(?i){_WORD}\.[^./]*$")).as_py())


def _children(folders: Iterable[Folder]) -> dict[Folder, set[str]]:
    found = collections.defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            found[folder[:depth]].add(name)
    return found


def _mask_folders(stems: dict[Folder, set[str]]) -> set[str]:
    """Returns the names of the folders that hold masks. `stems` has each folder's files."""
    photos = set()
    for folder, names in stems.items():
        if not any(map(folder_names.is_of_masks, folder)):
            photos |= names
    found = set()
    for parent, names in _children(stems).items():
        holders = set(filter(folder_names.is_plain_holder, names))
        for name in names - holders:
            folder = (*parent, name)
            if not folder_names.is_of_masks(name):
                # Such as `depth` beside `images`, with the same files.
                is_of_masks = any(stems.get((*parent, x), ()) == stems.get(folder) for x in holders)
            elif holders:
                is_of_masks = True
            elif re.fullmatch(r"(?i)(.*[-_ ])?mask", name) and parent not in stems:
                is_of_masks = False  # A class, as in a set of faces.
            else:
                own = {x for other in stems if other[: len(folder)] == folder for x in stems[other]}
                bare = {re.sub(rf"(?i){_WORD}$", "", stem) for stem in own}
                is_of_masks = len(bare & photos) > len(bare) / 2
            if is_of_masks:
                found.add(name)
    return found
