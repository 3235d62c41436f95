"""Finds segmentation masks among the images, which would be taken for photos."""

from __future__ import annotations

import collections
import glob
import re
from collections.abc import Iterable, Sequence

from hparams.errors import abbreviate, printable
from tputrain.api.requests import Convert
from tputrain.data.convert import advice, folder_names
from tputrain.data.convert.folders import stem
from tputrain.data.files import File

_WORD = r"[-_.](?:mask|seg|segmentation|gt|anno|label|superpixels)(?:_?\d)?"
_SUFFIX = re.compile(rf"(?i)(.+?)({_WORD})")  # For a name without its extension.
_ENDING = re.compile(rf"(?i){_WORD}(\.[^./]*)?$")


def check(images: Sequence[File], request: Convert) -> None:
    if not _may_hold_masks(images):
        return
    stems: dict[tuple[str, ...], set[str]] = collections.defaultdict(set)
    for image in images:
        stems[tuple(image.name.split("/")[:-1])].add(stem(image))
    found = _folders(stems)
    patterns = [glob.escape(name) for name in sorted(found)]
    outside = [names for folder, names in stems.items() if found.keys().isdisjoint(folder)]
    suffixes = {
        m[2] for names in outside for m in map(_SUFFIX.fullmatch, names) if m and m[1] in names
    }
    patterns += [f"*{suffix}.*" for suffix in sorted(suffixes)]
    if not patterns:
        return
    cause = (
        f"The images in {printable(abbreviate(patterns))} seem to be masks or other views of the "
        "images beside them. To leave them out:"
    )
    if any(found.values()) and not request.class_from:
        raise advice.Mendable(cause, code="masks_among_images", exclude=patterns)
    advice.doubt(cause, code="masks_among_images", exclude=patterns)


def _may_hold_masks(images: Sequence[File]) -> bool:
    """Spares other sets the comparison of all their names."""
    folders = {tuple(x.split("/")) for x in {image.folder for image in images} if x}
    return any(
        folder_names.is_of_masks(name) or (folder_names.is_plain_holder(name) and len(names) > 1)
        for names in _children(folders).values()
        for name in names
    ) or any(_ENDING.search(image.name) for image in images)


def _children(folders: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], set[str]]:
    found = collections.defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            found[folder[:depth]].add(name)
    return found


def _folders(stems: dict[tuple[str, ...], set[str]]) -> dict[str, bool]:
    """Their names, and whether each is surely of masks. `mask` may be a class, as of faces."""
    photos = {
        x for f, names in stems.items() if not any(map(folder_names.is_of_masks, f)) for x in names
    }
    found: dict[str, bool] = {}
    for parent, names in _children(stems).items():
        holders = set(filter(folder_names.is_plain_holder, names))
        for name in names - holders:
            if not folder_names.is_of_masks(name):
                own = stems.get((*parent, name))
                if own and any(own == stems.get((*parent, holder)) for holder in holders):
                    found.setdefault(name, False)
            elif holders:
                found[name] = True
            elif (
                name not in found
                and not re.fullmatch(r"(?i)(.*[-_ ])?mask", name)
                or parent in stems
            ):
                inside = (*parent, name)
                own = {x for f in stems if f[: len(inside)] == inside for x in stems[f]}
                bare = {match[1] if (match := _SUFFIX.fullmatch(x)) else x for x in own}
                if len(bare & photos) > len(bare) / 2:
                    found.setdefault(name, False)
    return found
