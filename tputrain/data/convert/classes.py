"""Names and numbers the classes, with one numbering for all splits."""

from __future__ import annotations

import collections
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import UserError, abbreviate, unknown
from input_pipeline.limits import MAX_CLASSES
from tputrain.api.requests import Convert
from tputrain.data.class_names import TITLE_ADVICE, NameFile, NameTable, end_numbers
from tputrain.data.convert import table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.table import Listing

_BACKGROUND = re.compile(r"(?i)_*background_*")  # Detection sets' class 0, which labels no image.


class Classes(NamedTuple):
    names: list[str]
    ids: dict[str, int]  # By label, as the user wrote it.

    @property
    def spellings(self) -> dict[str, int]:
        """Each class's id, by its name and by its labels."""
        return {name: class_id for class_id, name in enumerate(self.names)} | self.ids

    def names_of(self, packed_ids: str) -> list[str]:
        return [self.names[class_id] for class_id in table.class_ids(packed_ids)]

    def applied_to(self, images: pa.Table) -> pa.Table:
        """Replaces the labels with class ids. A skipped image's label may have none."""

        def class_ids(packed: str) -> str | None:
            labels = table.unpack(packed)
            is_known = all(label in self.ids for label in labels)
            return table.pack(self.ids[label] for label in labels) if is_known else None

        return table.with_columns(images, labels=table.map_distinct(images["labels"], class_ids))

    def reordered(self, first: Sequence[str], kept: Iterable[int]) -> Classes:
        """Puts the classes named `first` first, and the others of `kept` after them."""
        names = list(first)
        id_by_name = {name: class_id for class_id, name in enumerate(first)}
        new_ids = {}
        for class_id in kept:
            new_ids[class_id] = id_by_name.get(self.names[class_id], len(names))
            if new_ids[class_id] == len(names):
                names.append(self.names[class_id])
        return Classes(names, {x: new_ids[i] for x, i in self.ids.items() if i in new_ids})


def as_number(label: str) -> int | None:
    """Spreadsheets and pandas write 3 as 3.0, and numpy.savetxt as 3.000e+00."""
    if not re.fullmatch(r"[-+]?\d{1,15}(\.\d+([eE]\+?0\d)?)?", label):
        return None
    return int(float(label)) if float(label).is_integer() else None


def are_all_different(labels: table.Column) -> bool:
    """Whether nearly every image has a single label of its own."""
    if pc.count_distinct(labels).as_py() <= max(0.8 * len(labels), 5):
        return False
    return all(len(table.unpack(packed)) == 1 for packed in table.values(labels))


def number(
    listing: Listing, given: NameFile | None, request: Convert, known: Sequence[str] = ()
) -> Classes:
    """`given` is --class_names. `known` are classes that keep their ids; others follow them."""
    numbering = _Numbering(listing, request, known)
    if given:
        classes = _merged(numbering.by_file(given), given.path, request.merge_classes)
    elif listing.class_names:
        classes = numbering.by_list(listing.class_names, "the input's own list of class names")
    elif numbering.are_ids:
        classes = numbering.by_ids()
    else:
        classes = numbering.by_name_order()

    used = sorted({classes.ids[label] for label in listing.origins})
    if request.drop_empty_classes:
        classes = classes.reordered([], used)
    elif known and classes.names[: len(known)] != list(known):
        # Ids that start at 1 bring an empty class 0.
        first = min(used, default=0) if numbering.are_ids and not given else 0
        classes = classes.reordered([], range(first, len(classes.names)))
    if known and classes.names[: len(known)] != list(known):
        classes = classes.reordered(known, range(len(classes.names)))

    if len(classes.names) > MAX_CLASSES:
        raise UserError(
            f"{len(classes.names):,} classes is over the limit of {MAX_CLASSES:,}. Check that the "
            "labels are classes and not the images' ids, or merge some classes.",
            code="too_many_classes",
        )
    if len(classes.names) < 2:
        found = f"one class, {classes.names[0]!r}" if classes.names else "no class"
        raise UserError(
            f"The input has {found}, and a classifier needs two. Give the folder above the class "
            "folders, say where the paths hold the classes with --class_from, or name them all "
            "with --class_names.",
            code="too_few_classes",
        )
    return classes


def by_keys(names: NameTable, labels: Collection[str]) -> Classes | None:
    """Looks the labels up in the table, if one of its columns has them all."""
    choices = [(names.names, keys) for keys in names.keys]
    for name_by_key in names.repeated_keys:
        keys = sorted(name_by_key, key=lambda key: (as_number(key) or 0, key))
        choices.insert(0, ([name_by_key[key] for key in keys], keys))
    for class_names, keys in choices:
        ids = {_plain(key): class_id for class_id, key in enumerate(keys)}
        if all(_plain(label) in ids for label in labels):
            return Classes(class_names, {label: ids[_plain(label)] for label in labels})
    return None


def _plain(key: str) -> str | int:
    number = as_number(key)
    return key if number is None else number


def _merged(classes: Classes, path: str, merge: bool | None) -> Classes:
    repeated = [name for name, count in collections.Counter(classes.names).items() if count > 1]
    if repeated and merge is None:
        raise AmbiguousInput(
            f"{path} gives each of these names to several classes: {abbreviate(repeated)}. "
            "Choose whether to merge the classes that share a name.",
            Reading("To make one class of those that share a name", merge_classes=True),
            Reading("To keep them apart, as ImageNet's two cranes are", merge_classes=False),
            code="duplicate_class_name",
        )
    if merge:
        return classes.reordered(list(dict.fromkeys(classes.names)), range(len(classes.names)))
    if repeated and any(name in classes.ids for name in repeated):
        raise UserError(
            f"{repeated[0]!r} is twice in {path}, so that label could mean either class. Give each "
            "class its own name.",
            code="duplicate_class_name",
        )
    return classes


class _Numbering:
    """The ways to number the labels of a listing."""

    def __init__(self, listing: Listing, request: Convert, known: Sequence[str]) -> None:
        self._listing = listing
        self._origins = listing.origins
        self._request = request
        self._known = known
        numbers = {label: as_number(label) for label in listing.origins}
        self._words = [label for label, number in numbers.items() if number is None]
        # Empty unless every label is a number.
        self._numbers = {x: n for x, n in numbers.items() if n is not None and not self._words}
        self.are_ids = listing.numbers_are_ids and min(self._numbers.values(), default=-1) >= 0

    def by_name_order(self) -> Classes:
        if self._words and self._listing.numbers_are_ids and not self._known:
            self._check_word_among_ids()
        self._check_spellings()
        names = sorted(self._origins, key=lambda label: (self._numbers.get(label, 0), label))
        return Classes(names, {name: class_id for class_id, name in enumerate(names)})

    def by_ids(self) -> Classes:
        request = self._request
        used = sorted(set(self._numbers.values()))
        first = request.first_id or 0
        if used[0] < first:
            raise AmbiguousInput(
                f"The class ids start at {used[0]}, which is below --first_id.",
                Reading("To count from there", first_id=used[0]),
                code="label_out_of_range",
            )
        if request.drop_empty_classes and not self._known:
            ids = {number: class_id for class_id, number in enumerate(used)}
            return Classes(list(map(str, used)), {x: ids[n] for x, n in self._numbers.items()})
        if request.drop_empty_classes is None and request.first_id is None and not self._known:
            self._check_empty_ids(used)
        if used[-1] - first >= MAX_CLASSES:
            label = max(self._numbers, key=self._numbers.__getitem__)
            raise AmbiguousInput(
                f"{self._origins[label]}: the class id {label} is over the limit of "
                f"{MAX_CLASSES:,} classes.",
                Reading("If the labels are codes, and not ids", drop_empty_classes=True),
                code="too_many_classes",
            )
        names = [str(number) for number in range(first, used[-1] + 1)]
        if None in map(as_number, self._known):  # The folder's classes have been named since.
            names[: len(self._known)] = self._known
        return Classes(names, {label: number - first for label, number in self._numbers.items()})

    def by_list(self, names: list[str], source: str) -> Classes:
        """The labels are among the names, or else count them."""
        ids = {name: class_id for class_id, name in enumerate(names)}
        are_names = self._origins.keys() <= ids.keys() and self._request.first_id is None
        if self._numbers and not are_names:
            return self._by_position(names)
        for label, origin in self._origins.items():
            if label not in ids:
                fix = unknown("class", label, names) if len(names) <= 20 else f"No class {label!r}."
                raise UserError(
                    f"{origin}: {fix} Every label must be in {source}.", code="unknown_class"
                )
        return Classes(names, {label: ids[label] for label in self._origins})

    def by_file(self, given: NameFile) -> Classes:
        are_lines = self._origins.keys() <= set(given.names)
        if given.table and not are_lines:
            classes = self._by_table(given, given.table)
            if classes:
                return classes
        if self._request.first_id is not None:
            return self.by_list(given.names, "--class_names")

        first = given.names[0]
        has_both_ends = {0, len(given.names) - 1} <= set(self._numbers.values())
        if given.seems_titled and first not in self._origins and not has_both_ends:
            raise AmbiguousInput(
                f"The first line of {given.path} makes {first!r} class 0, but it looks like a "
                f"header. {TITLE_ADVICE}",
                Reading("If it is a header", class_names_column=first),
                code="ambiguous_header",
            )
        classes = self.by_list(given.names, "--class_names")
        if self._numbers and not are_lines:
            self._check_shifted(given, classes)
            if not self._known:
                self._check_ends(given, sorted(set(classes.ids.values())))
        return classes

    def _by_table(self, given: NameFile, names: NameTable) -> Classes | None:
        """Returns None if the file's whole lines may still be the names."""
        request = self._request
        classes = by_keys(names, self._origins) if request.first_id is None else None
        if classes is None:
            is_counted = request.first_id is not None and (
                names.is_sure or names.first_id is not None
            )
            if is_counted or self._origins.keys() <= set(names.names):
                return self.by_list(names.names, "--class_names")
            self._check_keys(given, names)
            return None

        lines = given.names
        numbers = self._numbers.values()
        count_lines = all(0 <= n < len(lines) and n in end_numbers(lines[n]) for n in numbers)
        if names.is_spaced and numbers and count_lines:
            name = names.names[-1]
            column = "2" if lines[-1].endswith(name) else "1"
            raise AmbiguousInput(
                f"{given.path}: a line such as {lines[-1]!r} may be a name, or an id and a name.",
                Reading(f"If the name is {name!r}", class_names_column=column),
                Reading("If it is the whole line", class_names_column="none"),
                code="ambiguous_class_names",
            )
        if request.drop_empty_classes is None and len(classes.names) > max(
            1000, 2 * len(classes.ids)
        ):
            raise AmbiguousInput(
                f"{given.path} has {len(classes.names):,} classes, and the images only "
                f"{len(classes.ids):,} of them.",
                Reading("To number just those", drop_empty_classes=True),
                Reading("To keep them all", drop_empty_classes=False),
                code="empty_classes",
            )
        return classes

    def _by_position(self, names: list[str]) -> Classes:
        first = self._request.first_id or 0
        least, most = min(self._numbers.values()), max(self._numbers.values())
        for label, number in self._numbers.items():
            if not 0 <= number - first < len(names):
                readings = []
                if least >= 0 and most - least < len(names):
                    start = 1 if least > 1 and most <= len(names) else least
                    readings.append(Reading(f"If the labels count from {start}", first_id=start))
                raise AmbiguousInput(
                    f"{self._origins[label]}: the label {label} is out of range. The {len(names)} "
                    f"class names have the ids {first} to {first + len(names) - 1}.",
                    *readings,
                    code="label_out_of_range",
                )
        return Classes(names, {label: number - first for label, number in self._numbers.items()})

    def _check_empty_ids(self, used: list[int]) -> None:
        """A few ids without an image are harmless. Most of them, or id 0, show a misreading."""
        # In a sample of a large set, such as ImageNet, most ids are missing and few recur.
        if are_all_different(table.kept(self._listing.table, "labels")):
            return
        if 2 * len(used) < used[-1] - used[0] + 1:
            readings = [Reading("If each is the name of a class", drop_empty_classes=True)]
            if used[-1] < MAX_CLASSES:
                condition = f"If they are ids among {used[-1] + 1:,} classes"
                readings.append(Reading(condition, drop_empty_classes=False))
            raise AmbiguousInput(
                f"The labels are {abbreviate(list(map(str, used)))}. As class ids, they would make "
                "more classes without an image than with one.",
                *readings,
                code="empty_classes",
            )
        if used[0]:
            raise AmbiguousInput(
                f"The class ids start at {used[0]}, so class 0 would have no image.",
                Reading("If there is no such class", first_id=used[0]),
                Reading("To keep the ids, and an empty class 0", first_id=0),
                code="ambiguous_first_id",
            )

    def _check_ends(self, given: NameFile, used: list[int]) -> None:
        """A class without images at either end of the list may show ids that are off by one."""
        first, last = given.names[0], len(given.names) - 1
        if used[0] and (used[0] == 1 or used[-1] < last) and not _BACKGROUND.fullmatch(first):
            raise AmbiguousInput(
                "No image has the label 0, so the labels may count from 0 or from 1. The first "
                f"class name is {first!r}.",
                Reading(f"If the label {used[0]} is {given.names[used[0] - 1]!r}", first_id=1),
                Reading(f"If it is {given.names[used[0]]!r}", first_id=0),
                code="ambiguous_first_id",
            )
        if given.is_text and not used[0] and used[-1] < last:
            raise AmbiguousInput(
                f"No image is of the last class, {given.names[last]!r}. Either that class is "
                f"empty, or the first line of {given.path} is a header, which would shift every "
                "name by one.",
                Reading(f"If {first!r} is class 0", first_id=0),
                Reading("If it is a header", class_names_column=first),
                code="ambiguous_header",
            )

    def _check_shifted(self, given: NameFile, classes: Classes) -> None:
        """Refuses if each id starts or ends a line, as in a table, but not its own line."""
        ends = list(map(end_numbers, classes.names))
        is_keyed = given.is_text and set(self._numbers.values()) <= set().union(*ends)
        if is_keyed and any(n not in ends[classes.ids[x]] for x, n in self._numbers.items()):
            label = min(self._numbers)
            raise AmbiguousInput(
                f"Counting the lines of {given.path} makes the label {label} "
                f"{classes.names[classes.ids[label]]!r}. If it is a table of ids and names, delete "
                "the lines that are not its header or its rows.",
                Reading("If each line is a name", first_id=0),
                code="ambiguous_class_names",
            )

    def _check_keys(self, given: NameFile, names: NameTable) -> None:
        """Some label is no key of the table. The labels may yet count its rows."""
        keys = {_plain(key) for column in names.keys for key in column}
        unnamed = [label for label in self._origins if _plain(label) not in keys]
        if not unnamed:
            return
        cause = f"{self._origins[unnamed[0]]}: {given.path} has no name for the label {unnamed[0]}."
        least = min(self._numbers.values(), default=-1)
        span = max(self._numbers.values(), default=0) - least
        if names.first_id is not None and least in (0, 1) and span < len(names.names):
            if names.is_spaced and least == 0:
                return  # Such as `1 person`, `2 people`. Each label gets its line either way.
            raise AmbiguousInput(
                f"{cause} The ids in that file start at {names.first_id}.",
                Reading(f"If the label {least} means the file's first class", first_id=least),
                code="ambiguous_first_id",
            )
        if len(unnamed) < len(self._origins) and (names.is_sure or not self._numbers):
            raise UserError(f"{cause} Add it there.", code="missing_class_name")

    def _check_word_among_ids(self) -> None:
        """One stray word would turn every id into a name, and renumber the classes."""
        uses: collections.Counter[str] = collections.Counter()
        for packed, count in table.counts(table.kept(self._listing.table, "labels")).items():
            uses.update(dict.fromkeys(table.unpack(packed), count))
        words = self._words
        if all(uses[word] == 1 for word in words) and 3 * len(words) < uses.total():
            raise UserError(
                f"{self._origins[words[0]]}: the label {words[0]!r} is not a number, but most "
                "labels are class ids. "
                "Correct it, or list all the labels in --class_names if they are names.",
                code="mixed_ids_and_names",
            )

    def _check_spellings(self) -> None:
        by_appearance: dict[str, str] = {}
        for label, origin in self._origins.items():
            visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label)))
            first = by_appearance.setdefault(visible.casefold().rstrip("."), label)
            if first != label:
                raise UserError(
                    f"{label!r} ({origin}) and {first!r} ({self._origins[first]}) differ only in "
                    "case, width, a full stop or an invisible character. Spell them alike, or list "
                    "both in --class_names if they are two classes.",
                    code="similar_class_names",
                )
