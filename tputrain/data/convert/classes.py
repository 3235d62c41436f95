"""Numbers the classes: one map for all splits."""

from __future__ import annotations

import collections
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple

from hparams.errors import UserError, printable, unknown
from input_pipeline.limits import MAX_CLASSES
from tputrain.data.class_names import TITLE_ADVICE, NameFile
from tputrain.data.convert.listing import Listing

_log = logging.getLogger(__name__)


class Classes(NamedTuple):
    names: list[str]
    ids: dict[str, int]  # By label, as the user wrote it.

    def of(self, labels: Iterable[str]) -> list[int]:
        return sorted({self.ids[label] for label in labels})


def as_number(label: str) -> int | None:
    """Spreadsheets and pandas write 3 as 3.0, and numpy.savetxt as 3.000e+00."""
    if not re.fullmatch(r"[-+]?\d{1,15}(\.\d+([eE]\+?0\d)?)?", label):
        return None
    return int(float(label)) if float(label).is_integer() else None


def number(listing: Listing, given: NameFile | None) -> Classes:
    origins: dict[str, str] = {}
    for example in listing.examples:
        for label in example.labels:
            if label not in origins:
                origins[label] = example.origin or printable(example.file.name)
    numbers = {label: n for label in origins if (n := as_number(label)) is not None}
    names = given.names if given else listing.class_names
    if len(numbers) < len(origins):
        if listing.numbers_are_ids and not names:
            _refuse_slip_among_ids(listing, origins, numbers)
        numbers = {}
    if names:
        source = "--class_names" if given else "the input's own list of class names"
        classes = Classes(names, _ids_among(names, origins, numbers, source))
        if given and given.is_text:
            _check_first_line(given, classes, origins)
    elif numbers and listing.numbers_are_ids and min(numbers.values()) >= 0:
        label = max(numbers, key=numbers.__getitem__)
        if numbers[label] >= MAX_CLASSES:
            raise UserError(
                f"{origins[label]}: the class id {label} is over the limit of {MAX_CLASSES:,} "
                "classes. If the labels are codes, list them in a file for --class_names."
            )
        classes = Classes([str(n) for n in range(numbers[label] + 1)], numbers)
    else:
        _refuse_twins(origins)
        names = sorted(origins, key=lambda label: (numbers.get(label, 0), label))
        classes = Classes(names, {name: class_id for class_id, name in enumerate(names)})
    if len(classes.names) > MAX_CLASSES:
        raise UserError(f"{len(classes.names):,} classes is over the limit of {MAX_CLASSES:,}.")
    if len(classes.names) < 2:
        raise UserError(
            f"The input has one class, {classes.names[0]!r}, and a classifier needs two. Give "
            "the folder above the class folders, or name all the classes with --class_names."
        )
    return classes


def _ids_among(
    names: list[str], origins: dict[str, str], numbers: dict[str, int], source: str
) -> dict[str, int]:
    ids = {name: class_id for class_id, name in enumerate(names)}
    if numbers and not origins.keys() <= ids.keys():
        for label, class_id in numbers.items():
            if not 0 <= class_id < len(names):
                raise UserError(
                    f"{origins[label]}: the label {label} is out of range. The {len(names)} class "
                    f"names have the ids 0 to {len(names) - 1}; ids count from 0."
                )
        return numbers
    times = collections.Counter(names)
    for label, origin in origins.items():
        if label not in ids:
            advice = unknown("class", label, names) if len(names) <= 20 else f"No class {label!r}."
            raise UserError(f"{origin}: {advice} Every label must be in {source}.")
        if times[label] > 1:
            raise UserError(f"{label!r} is twice in {source}. Give each class its own name.")
    return ids


def _check_first_line(file: NameFile, classes: Classes, labels: Collection[str]) -> None:
    """A title above the names would give each id the name of the one before."""
    used, first, last = classes.of(labels), file.names[0], len(file.names) - 1
    may_be_shifted = last not in used and not set(labels) <= set(file.names)
    doubt = (
        f"The first line of {file.path} makes {first!r} class 0, and no image is of class "
        f"{last if may_be_shifted else 0}. {TITLE_ADVICE}"
    )
    if file.seems_titled and (may_be_shifted or 0 not in used):
        raise UserError(doubt)
    if may_be_shifted:
        _log.warning(doubt)


def _refuse_slip_among_ids(
    listing: Listing, origins: dict[str, str], numbers: dict[str, int]
) -> None:
    """One stray word would turn every id into a name, and renumber the classes."""
    uses = collections.Counter(label for example in listing.examples for label in example.labels)
    words = [label for label in uses if label not in numbers]
    if all(uses[word] == 1 for word in words) and 2 * len(words) < uses.total() - len(words):
        raise UserError(
            f"{origins[words[0]]}: the label {words[0]!r} stands among class ids. Correct it, or "
            "list all the labels in --class_names if they are names."
        )


def _refuse_twins(origins: dict[str, str]) -> None:
    spellings: dict[str, str] = {}
    for label, origin in origins.items():
        first = spellings.setdefault(
            unicodedata.normalize("NFKC", label).casefold().rstrip("."), label
        )
        if first != label:
            raise UserError(
                f"{label!r} ({origin}) and {first!r} ({origins[first]}) differ only in case, "
                "width or a full stop. Spell them alike, or list both in --class_names if they "
                "are two classes."
            )
