"""Rules for labels that were taken from the first folder level, with no flag to say so."""

from __future__ import annotations

import collections
import re

import numpy as np
import pyarrow.compute as pc

from hparams.errors import UserError, abbreviate
from input_pipeline.split_names import split_named, splits_mentioned
from tputrain.api.requests import Convert
from tputrain.data.convert import classes, inputs, table
from tputrain.data.convert.checks.hints import Hints
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.inputs import Inputs
from tputrain.data.convert.labels import columns, folder_names, label_files, paths
from tputrain.data.convert.labels.paths import Places
from tputrain.data.convert.table import Listing

_NEARLY_ALL = 0.9
_NAME_RULES = ("name", r"_([A-Za-z]+)\.\w+$")  # Values of --class_from.
_AS_READ = Reading("If those folders are the classes", class_from="1")
# A label file that the user has passed over may still say these.
_DOUBTS_ABOUT_SPLITS = ("unused_splits", "unused_groups")


def subject_level(places: Places) -> int | None:
    """Returns the level of such folders as `cat/patient_1`. Keeping each together is safe."""
    level = _deeper_level(places)
    return level if level and _are_subjects(_names_at(places, level)) else None


class ClassFolders:
    def __init__(self, listing: Listing, places: Places, opened: Inputs, request: Convert) -> None:
        self._images = listing.table
        self._names = sorted(listing.origins)
        self._shown = abbreviate(list(map(repr, self._names)))
        self._places = places
        self._inputs = opened
        self._request = request
        self._hints = Hints(opened, request)

    def check(self, has_more_classes: bool) -> None:
        """`has_more_classes` if --class_names or the converted folder has classes of its own."""
        if not self._names or (len(self._names) == 1 and not has_more_classes):
            self._refuse_too_few()
            return
        self._check_names()
        self._check_deeper_level()
        self._check_unsorted()
        self._check_label_file()

    def _refuse_too_few(self) -> None:
        readings = self._other_readings()
        folders = [place.folder.rpartition("/")[2] for place in self._places.all if place.split]
        has_other_words = any(
            len(re.findall(r"[^\W\d_]+", x)) > len(splits_mentioned(x)) for x in folders
        )
        if not self._names and len(folders) > 1 and has_other_words:
            readings.append(Reading(f"If {abbreviate(folders)} are classes", class_from="1"))
        if self._names and not readings:
            return  # Numbering the classes refuses it.
        found = f"one class folder, {self._shown}" if self._names else "no class folders"
        raise AmbiguousInput(
            f"{self._inputs.path} has {found}. Put each class in a folder of its own, give the "
            "labels with --labels=FILE.csv, or say where the paths hold them with --class_from.",
            *readings,
            code="no_class_folders",
        )

    def _check_names(self) -> None:
        labels = table.kept(self._images, "labels")
        are_splits = sum(bool(split_named(name)) for name in self._names) > 1
        if folder_names.are_holders(self._names) or are_splits:
            raise AmbiguousInput(
                f"The folders {self._shown} may be classes, or may only hold images.",
                *self._other_readings(),
                _AS_READ,
                code="ambiguous_class_folders",
            )
        if classes.are_all_different(labels) and None in map(classes.as_number, self._names):
            raise AmbiguousInput(
                f"Nearly every image would be its own class: {self._shown}.",
                *self._other_readings(),
                _AS_READ,
                code="one_image_per_class",
            )
        readings = (
            self._other_readings() if len(labels) < (1 - _NEARLY_ALL) * len(self._images) else []
        )
        if readings:
            raise AmbiguousInput(
                f"Only {len(labels):,} of the images lie in the folders {self._shown}.",
                *readings,
                _AS_READ,
                code="ambiguous_class_folders",
            )

    def _check_deeper_level(self) -> None:
        level = _deeper_level(self._places)
        if level and subject_level(self._places):
            # In `subject1/session1/walk`, neither of the first two is likely to be the class.
            level = _deeper_level(self._places, level) if _are_subjects(self._names) else None
        if not level or self._request.group_from:
            return
        names = _names_at(self._places, level)
        path, name = self._example(str(level), names)
        top = self._example("1", self._names, path)[1]
        alone = Reading(f"If {name!r} is its class", class_from=str(level))
        grouped = Reading(
            f"If {name!r} is its class, and the images of {top!r} belong together",
            class_from=str(level),
            group_from="1",
        )
        joined = Reading(f"If its class is '{top}/{name}'", class_from=f"1/{level}")
        pairs = {
            (x.levels[0], x.levels[level - 1]) for x in self._places.all if x.levels[level - 1 :]
        }
        if len(pairs) == len(names):  # No name recurs under another folder.
            readings = [alone]
        elif _are_subjects(self._names):
            readings = [grouped]
        elif _are_numbered(names) and not name.isdecimal():
            # One alphabet's `character01` is not another's, but the `c0` of `S1` is that of `S2`.
            readings = [grouped, joined] if _are_numbered(self._names) else [joined]
        else:
            readings = [grouped, alone, joined]
        raise AmbiguousInput(
            f"The images lie in folders below {self._shown}, as {path} does.",
            *readings,
            Reading(f"If {top!r} is its class", class_from="1"),
            code="ambiguous_class_level",
        )

    def _check_unsorted(self) -> None:
        """Looks for `test` or `unlabelled` beside the classes. Other splits have their own rule."""
        unsorted = {}
        for place in self._places.all:
            is_trained_on = place.split in (None, "train")
            if is_trained_on and place.levels and folder_names.is_of_unsorted(place.levels[0]):
                folder = place.folder.rsplit("/", len(place.levels) - 1)[0]
                unsorted[folder] = inputs.exclude_pattern(folder)
        if unsorted:
            raise AmbiguousInput(
                f"{abbreviate(list(unsorted))}: this may be a class, or hold unsorted images.",
                Reading("To leave it out", exclude=list(unsorted.values())),
                Reading("If it is a class", class_from="1"),
                code="unsorted_folder",
            )

    def _check_label_file(self) -> None:
        """A label file beside the class folders may know what they do not."""
        files = self._hints.label_files(table.kept(self._images, "file"))
        cause = self._what_it_adds(files[0]) if files else None
        if cause:
            raise AmbiguousInput(
                f"The images lie in the folders {self._shown}, and {files[0]} {cause}.",
                Reading("To take the labels from there", labels=files),
                _AS_READ,
                code="unused_label_file",
            )

    def _what_it_adds(self, path: str) -> str | None:
        request = self._request
        is_drawn = set(table.distinct(table.kept(self._images, "split"))) <= {"train"}
        is_settled = request.split_list or request.group_from or request.groups or request.resplit
        more = "also gives the images groups or splits" if is_drawn and not is_settled else None
        trial = Convert(labels=path, encoding=request.encoding, weight_column="none")
        try:
            listed = label_files.read(self._inputs, trial, ()).table
        except UserError as error:
            return more if error.code in _DOUBTS_ABOUT_SPLITS else None

        in_both = table.is_kept(listed) & table.is_kept(self._images)
        theirs = table.encode(listed["labels"].filter(in_both))[1]
        ours = table.encode(self._images["labels"].filter(in_both))[1]
        if not len(ours) or 2 * len(np.unique(theirs)) > len(theirs):  # Such as the images' ids.
            return None
        if np.unique([ours, theirs], axis=1).shape[1] > 1.5 * len(np.unique(ours)):
            return "sorts them in another way"
        has_more = table.is_set(listed["group"]).any() or table.is_set(listed["split"]).any()
        return more if has_more and len(ours) == table.is_kept(self._images).sum() else None

    def _other_readings(self) -> list[Reading]:
        """Returns where else the labels may be."""
        readings = []
        files = self._hints.label_files(self._images["file"])
        if files:
            readings.append(Reading(f"If the labels are in {abbreviate(files)}", labels=files))
        level = _deeper_level(self._places)
        rules = [str(level)] if level else []
        if len(self._inputs.all) > 1:
            rules.append("parent")
        for rule in [*rules, *_NAME_RULES]:
            counts = collections.Counter(table.counts(self._places.parts(rule)))
            names = {x for x in counts if not split_named(x) and not folder_names.is_holder(x)}
            if 2 <= len(names) <= counts.total() / 2 and counts.total() >= len(self._images) / 4:
                described = paths.described(rule, *self._example(rule, names))
                return [*readings, Reading(f"If the classes are {described}", class_from=rule)]
        return readings

    def _example(self, rule: str, names: list[str] | set[str], path: str = "") -> tuple[str, str]:
        """Returns a path, by default the first that has one of the names, and its part."""
        parts = self._places.parts(rule)
        fits = pc.equal(self._images["file"], path) if path else table.is_among(parts, names)
        row = int(np.argmax(fits))
        return table.name_at(self._images, row), parts[row].as_py()


def _names_at(places: Places, level: int) -> set[str]:
    """Returns the telling names of the folders at a level, counted from 1."""
    levels = [place.levels for place in places.all if len(place.levels) >= level]
    names = {each[level - 1] for each in levels if each[level - 1] != each[0]}
    return {name for name in names if not folder_names.is_holder(name) and not split_named(name)}


def _deeper_level(places: Places, below: int = 1) -> int | None:
    """Returns the first level after `below` that sorts nearly all the images into folders."""
    num_images = sum(place.num_images for place in places.all if place.levels)
    for level in range(below + 1, max((len(place.levels) for place in places.all), default=0) + 1):
        num_sorted = sum(place.num_images for place in places.all if len(place.levels) >= level)
        if num_sorted < _NEARLY_ALL * num_images:
            break
        if 2 <= len(_names_at(places, level)) <= num_sorted / 2:
            return level
    return None


def _are_numbered(names: list[str] | set[str]) -> bool:
    return len({re.sub(r"\d", "", name) for name in names}) == 1


def _are_subjects(names: list[str] | set[str]) -> bool:
    return all(columns.is_subject(re.sub(r"\d", "", name)) for name in names)
