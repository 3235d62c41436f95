"""What a folder's name says of the images in it."""

from __future__ import annotations

import re
from collections.abc import Collection

from input_pipeline.split_names import split_named

_IMAGES = r"images?|imgs?|jpe?gs?|pngs?|jpegimages"
_HOLDER = re.compile(
    rf"(.*[-_ ])?({_IMAGES}|photos?|pictures?|pics|data|files|frames|part|batch|fold)[-_ ]?\d*",
    re.I,
)
_MASKS = re.compile(
    r"(.*[-_ ])?(masks?|seg|segmentations?|annotations?|ground[-_ ]?truths?|gt|trimaps?|labels)",
    re.I,
)


def is_holder(name: str) -> bool:
    """Such as `images`, `part_1` or `raw_data`, though `cat_photos` is one as well."""
    return bool(_HOLDER.fullmatch(name))


def are_holders(names: Collection[str]) -> bool:
    """`part_1` and `part_2` are, but `cat_photos` and `dog_photos` tell classes apart."""
    return all(map(is_holder, names)) and len({re.sub(r"\d", "", name) for name in names}) == 1


def is_plain_holder(name: str) -> bool:
    """No class is called so."""
    return bool(re.fullmatch(_IMAGES, name, re.I))


def is_of_unsorted(name: str) -> bool:
    """Beside class folders, it is seldom one of them."""
    form = r"test(ing|[-_ ]?(set|images|data))?\d?|unlabell?ed|unsorted"
    return is_plain_holder(name) or bool(re.fullmatch(form, name, re.I))


def is_of_masks(name: str) -> bool:
    return bool(_MASKS.fullmatch(name))


def split_of(path: str) -> str | None:
    """That of the topmost folder of a file's path that names one."""
    return next(filter(None, map(split_named, path.split("/")[:-1])), None)
