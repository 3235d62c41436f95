"""Reads a folder of images, of which all, some or none have labels. It needs no TensorFlow."""

from __future__ import annotations

import dataclasses
import functools
import logging
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from hparams.errors import UserError, abbreviate, warn
from tputrain.api.requests import Convert
from tputrain.data import files, images
from tputrain.data.class_names import tidy
from tputrain.data.convert import classes, corrections, inputs, listing, plan, split, table
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.corrections import Decision
from tputrain.data.convert.doubts import AmbiguousInput
from tputrain.data.convert.inputs import Inputs
from tputrain.data.convert.labels import paths
from tputrain.data.convert.plan import Labelled, Plan
from tputrain.data.convert.table import Listing

_log = logging.getLogger(__name__)
_HELD_OUT_SHARE = 0.2
# Other seeds than that of `convert`'s split, so that the three draws are independent.
_HOLD_OUT_SEED = 101
_ORDER_SEED = 102

Labels = tuple[str, ...]  # An image's classes, sorted.


@dataclasses.dataclass(frozen=True)
class Photos:
    """An image is a row of the plan's table. Labelled images come first, and then a random order.

    The table has no image that is excluded or cannot be read.
    """

    path: str
    plan: Plan
    class_names: list[str]
    ignores_folders: bool  # Whether the folder has subfolders that could be taken for classes.

    def __len__(self) -> int:
        return len(self.plan.table)

    @functools.cached_property
    def files(self) -> list[str]:
        return self.plan.table["file"].to_pylist()

    @functools.cached_property
    def digests(self) -> list[str]:
        return [f"{digest:016x}" for digest in table.values(self.plan.table["pixel_digest"])]

    @functools.cached_property
    def labels(self) -> list[Labels | None]:
        return [
            None if packed is None else tuple(sorted(self.plan.classes.names_of(packed)))
            for packed in table.values(self.plan.table["labels"])
        ]

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """A number from 0 for each image. It is the same for near-duplicates."""
        return np.unique(self._column("unit"), return_inverse=True)[1]

    @property
    def has_label(self) -> np.ndarray:
        return table.is_set(self.plan.table["labels"])

    @property
    def is_decided(self) -> np.ndarray:
        return table.is_set(self.plan.table["decision"])

    @property
    def is_scored(self) -> np.ndarray:
        """Which images had no label, and were answered for validation or test."""
        found = self.plan.table
        return table.equals(found["was"], "") & self._is_evaluated(found["decided_split"])

    @functools.cached_property
    def folder_classes(self) -> set[str]:
        class_ids = table.labels_in(self.plan.labelled.listing.table["labels"])
        return {self.plan.classes.names[int(class_id)] for class_id in class_ids}

    @functools.cached_property
    def splits(self) -> np.ndarray:
        """The split that each image is in, or will be in once it is answered.

        A share of the groups is held out before any question is chosen. So they are a fair sample
        of the folder, and not of what is left after the hardest images have been taken.
        """
        stated = split.stated(self.plan.table)
        is_evaluated = self._is_evaluated(stated)
        draws = split.mixed(self._column("unit"), _HOLD_OUT_SEED) / 2.0**64
        has_training_image = np.isin(self.groups, self.groups[self.has_label & ~is_evaluated])
        is_held_out = (draws < _HELD_OUT_SHARE) & ~has_training_image
        if (is_held_out | is_evaluated).sum() < split.MIN_ANSWERS_TO_SCORE:
            is_held_out[:] = False
        is_held_out |= np.isin(self.groups, self.groups[self.is_scored])
        return np.where(
            is_evaluated, table.to_numpy(stated), np.where(is_held_out, "validation", "train")
        )

    def picture(self, image: int, max_side: int) -> images.StoredImage:
        """Returns a file that a browser can show, with the pixels that a model would get."""
        [row] = table.rows(self.plan.table.slice(image, 1))
        content = self.plan.labelled.stores.file(row).read()
        return images.prepare(content, self.plan.options._replace(max_side=max_side))

    def _column(self, name: str) -> np.ndarray:
        return table.to_numpy(self.plan.table[name])

    @staticmethod
    def _is_evaluated(splits: table.Column) -> np.ndarray:
        return table.is_among(splits, ["validation", "test"])


def read(request: Convert, class_names: Sequence[str]) -> Photos:
    """Reads `request.input` as `train` would, but keeps the images that have no label."""
    path = str(request.input)
    opened = inputs.of_folder(path, files.walk(path))
    if not len(opened.images):
        raise UserError(
            f"{path} holds no images. --data_dir takes a folder of image files here. To review "
            "converted data, use `tputrain audit`.",
            code="no_images",
        )
    decisions = corrections.read(opened, request)
    try:
        listed, ignores_folders = _listing(opened, request, decisions, class_names)
    except AmbiguousInput as error:  # Its readings are flags of `convert`.
        raise UserError(
            f"{error} `label` takes a folder for each class, with any unlabelled images beside "
            "those folders. If no folder is a class, name the classes with --classes.",
            code=error.code,
        ) from None

    if len(listed.origins) > 1:
        numbered = classes.number(listed, None, Convert())
    else:  # `train` would refuse so few.
        numbered = Classes(list(listed.origins), dict.fromkeys(listed.origins, 0))
    found = table.with_columns(numbered.applied_to(listed.table), skipped=None)
    listed = dataclasses.replace(listed, table=found)
    labelled = Labelled(listed, numbered, decisions, opened.stores)
    planned = plan.for_labelling(labelled, request, _HELD_OUT_SHARE)
    _warn_of_unreadable(planned.table)
    planned = dataclasses.replace(planned, table=_in_order(planned.table))

    names: list[str] = []
    for name in class_names:
        names.append(class_name(name, numbered.names + names))
    return Photos(path, planned, list(dict.fromkeys(names + numbered.names)), ignores_folders)


def class_name(typed: str, known: Iterable[str]) -> str:
    """Returns the known class that a person means by this name, or else the name of a new one."""
    name = tidy(typed)
    for other in known:
        if _appearance(other) == _appearance(name):
            return other
    if not name or not name.isprintable() or "|" in name or name == corrections.NO_CLASS:
        raise UserError(
            f"{typed!r} cannot name a class. Give printable text without a |, and not "
            f"{corrections.NO_CLASS}.",
            code="bad_class_name",
        )
    return name


def _appearance(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _listing(
    opened: Inputs, request: Convert, decisions: list[Decision], class_names: Sequence[str]
) -> tuple[Listing, bool]:
    """Also returns whether folders that could be classes are not taken as such."""
    places = paths.Places(opened.images, opened, has_label_flag=False)
    by_path = paths.read(places, None, request.encoding)
    folders = list(by_path.origins)
    if listing.has_class_folders(folders, decisions) and _may_be_classes(folders, class_names):
        as_train = dataclasses.replace(request, class_names="none")
        return listing.read(opened, as_train, decisions, (), ()), False

    label_files = listing.other_label_files(opened, request, decisions)
    if label_files:
        raise UserError(
            f"{label_files[0]} seems to label these images, and `label` reads only "
            f"{corrections.FILE_NAME}. Give it that name, with the columns `file` and `label`, or "
            "move it out of the folder.",
            code="unused_label_file",
        )
    ignores_folders = len(folders) > 1
    if ignores_folders:
        _log.info("The folders, such as %s, are not taken as classes.", folders[0])
    found = table.labelled(opened.images, None, split=by_path.table["split"])
    origins = corrections.labels_in(decisions)
    return Listing(found, origins, [], numbers_are_ids=False), ignores_folders


def _may_be_classes(folders: list[str], class_names: Sequence[str]) -> bool:
    """--classes must name all the folders, or none of them."""
    named = {_appearance(tidy(name)) for name in class_names}
    others = [folder for folder in folders if _appearance(folder) not in named]
    if not class_names or not others:
        return True
    if len(others) == len(folders) and len(named) > 1:
        return False
    raise UserError(
        f"--classes lacks the folder(s) {abbreviate(others)}. If they are classes, add them. If "
        "they hold unlabelled images, move those up, beside the class folders.",
        code="unknown_class",
    )


def _warn_of_unreadable(found: pa.Table) -> None:
    is_unreadable = ~table.is_kept(found) & ~table.equals(found["decision"], "exclude")
    reasons = [f"{x['file']} ({x['skipped']})" for x in table.rows(found.filter(is_unreadable))]
    if reasons:
        warn(
            f"Leaving out {len(reasons):,} image(s): {abbreviate(reasons)}.", code="skipped_images"
        )


def _in_order(found: pa.Table) -> pa.Table:
    found = found.filter(table.is_kept(found))
    draws = split.mixed(table.to_numpy(found["pixel_digest"]), _ORDER_SEED)
    return found.take(np.lexsort((draws, ~table.is_set(found["labels"])))).combine_chunks()
