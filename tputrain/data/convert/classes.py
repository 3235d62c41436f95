"""Numbers the classes: one map for all splits."""

from __future__ import annotations

import collections
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from hparams.errors import UserError, printable, unknown
from input_pipeline.limits import MAX_CLASSES
from tputrain.api.requests import Convert
from tputrain.data.class_names import TITLE_ADVICE, NameFile, NameTable, end_numbers
from tputrain.data.convert import advice
from tputrain.data.convert.listing import Examples, Listing

Origins = dict[str, str]  # Where each label is first written.

_BACKGROUND = re.compile(r"(?i)_*background_*")  # Detection sets' class 0, which labels no image.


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


def are_all_different(examples: Examples) -> bool:
    """Whether nearly every image is its own class. Ids may be, as in a sample of ImageNet."""
    labels = examples.label_sets
    is_worded = any(len(each) == 1 and as_number(each[0]) is None for each in labels)
    return (
        is_worded
        and all(len(each) == 1 for each in labels)
        and len(labels) > max(0.8 * len(examples), 5)
    )


def number(
    listing: Listing,
    given: NameFile | None,
    request: Convert = Convert(),  # noqa: B008
    known: Sequence[str] = (),
) -> Classes:
    """`known` are classes that keep their ids. Others follow them."""
    origins: Origins = {}
    num_labels = len(listing.examples.labels)
    for example in itertools.takewhile(lambda _: len(origins) < num_labels, listing.examples):
        for label in example.labels:
            if label not in origins:
                origins[label] = example.origin or printable(example.file.name)
    numbers = {label: n for label in origins if (n := as_number(label)) is not None}
    if len(numbers) < len(origins):
        if listing.numbers_are_ids and not (given or listing.class_names or known):
            _refuse_slip_among_ids(listing, origins, numbers)
        numbers = {}
    are_ids = bool(numbers) and listing.numbers_are_ids and min(numbers.values()) >= 0
    if given:
        classes = _of_given(given, origins, numbers, request)
    elif names := listing.class_names:
        classes = _among(names, origins, numbers, request, "the input's own list of class names")
    elif are_ids:
        classes = _of_ids(origins, numbers, request, known)
    else:
        _refuse_twins(origins)
        names = sorted(origins, key=lambda label: (numbers.get(label, 0), label))
        classes = Classes(names, {name: class_id for class_id, name in enumerate(names)})
    if request.drop_empty_classes:
        classes = _reordered(classes, [], classes.of(origins))
    if known and classes.names[: len(known)] != list(known):
        # Ids that start at 1 bring an empty class 0.
        first = min(classes.of(origins), default=0) if are_ids and not given else 0
        classes = _reordered(classes, known, range(first, len(classes.names)))
    if len(classes.names) > MAX_CLASSES:
        raise UserError(
            f"{len(classes.names):,} classes is over the limit of {MAX_CLASSES:,}.",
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


def key_column(table: NameTable, labels: Collection[str]) -> dict[str, int] | None:
    """Each label's class, if one of the table's columns has them all."""
    for keys in table.keys:
        ids = {_plain(key): class_id for class_id, key in enumerate(keys)}
        if all(_plain(label) in ids for label in labels):
            return {label: ids[_plain(label)] for label in labels}
    return None


def _plain(key: str) -> str | int:
    return key if (n := as_number(key)) is None else n


def _reordered(classes: Classes, first: Sequence[str], kept: Iterable[int]) -> Classes:
    names, places = list(first), {name: at for at, name in enumerate(first)}
    moved = {}
    for class_id in kept:
        moved[class_id] = places.get(classes.names[class_id], len(names))
        names += [classes.names[class_id]] * (moved[class_id] == len(names))
    return Classes(names, {label: moved[i] for label, i in classes.ids.items() if i in moved})


def _of_ids(
    origins: Origins, numbers: dict[str, int], request: Convert, known: Sequence[str]
) -> Classes:
    first, label = request.first_id or 0, max(numbers, key=numbers.__getitem__)
    if numbers[label] - first >= MAX_CLASSES:
        raise UserError(
            f"{origins[label]}: the class id {label} is over the limit of {MAX_CLASSES:,} "
            "classes. If the labels are codes, list them in a file for --class_names.",
            code="too_many_classes",
        )
    names = [str(n) for n in range(first, numbers[label] + 1)]
    least = min(numbers.values())
    if least < first:
        cause = f"The class ids start at {least}, which is below --first_id. Give that:"
        raise advice.Mendable(cause, code="label_out_of_range", first_id=least)
    if None in map(as_number, known):
        names[: len(known)] = known
    elif not (known or request.drop_empty_classes) and request.first_id is None and least:
        advice.doubt(
            f"The class ids start at {least}, so class 0 has no image. If there is no such class:",
            code="ambiguous_first_id",
            first_id=least,
        )
    return Classes(names, {label: n - first for label, n in numbers.items()})


def _of_given(
    given: NameFile, origins: Origins, numbers: dict[str, int], request: Convert
) -> Classes:
    table, names = given.table, given.names
    if table and not origins.keys() <= set(names):
        if request.first_id is None and (ids := key_column(table, origins)) is not None:
            if table.is_spaced and numbers and _count_lines(names, numbers):
                advice.doubt(
                    f"Taking each whole line of {given.path} as a name, such as {names[-1]!r}. If "
                    f"that is an id and the name {table.names[-1]!r}:",
                    code="ambiguous_class_names",
                    class_names_column="2" if names[-1].endswith(table.names[-1]) else "1",
                )
                return Classes(names, numbers)
            if not request.drop_empty_classes and len(table.names) > max(1000, 2 * len(ids)):
                advice.doubt(
                    f"{given.path} has {len(table.names):,} classes, and the images only "
                    f"{len(ids):,} of them. To number just those:",
                    code="empty_classes",
                    drop_empty_classes=True,
                )
            return Classes(table.names, ids)
        is_counted = request.first_id is not None and (table.is_sure or table.first_id is not None)
        if is_counted or origins.keys() <= set(table.names):
            return _among(table.names, origins, numbers, request, "--class_names")
        _check_keys(given, table, origins, numbers)
    if given.seems_titled and names[0] not in origins:
        _check_title(given, numbers)
    classes = _among(names, origins, numbers, request, "--class_names")
    if given.is_text and _are_shifted(classes, numbers):
        advice.doubt(
            f"Taking each line of {given.path} as a name, so the label {min(numbers)} is "
            f"{names[classes.ids[min(numbers)]]!r}. If it is a table of ids and names, delete the "
            "lines that are not its header or its rows.",
            code="ambiguous_class_names",
        )
    elif numbers and not origins.keys() <= set(names) and request.first_id is None:
        _doubt_start(given, classes.of(origins))
    return classes


def _doubt_start(given: NameFile, used: list[int]) -> None:
    """An unused class at either end may be the sign of ids that are off by one."""
    first, last = given.names[0], len(given.names) - 1
    if used[0] and (used[0] == 1 or used[-1] < last) and not _BACKGROUND.fullmatch(first):
        advice.doubt(
            f"No image is of class 0, {first!r}, and the label {used[0]} is taken as "
            f"{given.names[used[0]]!r}. If the labels count from 1:",
            code="ambiguous_first_id",
            first_id=1,
        )
    elif given.is_text and not used[0] and used[-1] < last:
        advice.doubt(
            f"The first line of {given.path} makes {first!r} class 0, and no image is of class "
            f"{last}. If that line is a title:",
            code="ambiguous_header",
            class_names_column=first,
        )


def _count_lines(lines: list[str], numbers: dict[str, int]) -> bool:
    """Whether each id is the number of the line that has it, so that both readings agree on it."""
    return all(0 <= n < len(lines) and n in end_numbers(lines[n]) for n in numbers.values())


def _are_shifted(classes: Classes, numbers: dict[str, int]) -> bool:
    """Whether each id starts or ends a name, as in a table, but not the name that it gets."""
    ends = list(map(end_numbers, classes.names))
    is_keyed = set(numbers.values()) <= set().union(*ends)
    return is_keyed and any(n not in ends[classes.ids[label]] for label, n in numbers.items())


def _check_keys(
    given: NameFile, table: NameTable, origins: Origins, numbers: dict[str, int]
) -> None:
    """Some label is no key of the table. Ids may yet count its rows, or its lines be the names."""
    keys = {_plain(key) for column in table.keys for key in column}
    if not (strangers := [label for label in origins if _plain(label) not in keys]):
        return
    cause = f"{origins[strangers[0]]}: {given.path} has no name for the label {strangers[0]}."
    least, most = min(numbers.values(), default=-1), max(numbers.values(), default=0)
    if table.first_id is not None and least in (0, 1) and most - least < len(table.names):
        cause += f" Its ids start at {table.first_id}. If the labels count its rows from {least}:"
        if table.is_sure or least:
            raise advice.Mendable(cause, code="ambiguous_first_id", first_id=least)
        advice.doubt(
            f"Taking each whole line as a name. {cause}", code="ambiguous_first_id", first_id=least
        )
    elif len(strangers) < len(origins) and (table.is_sure or not numbers):
        raise UserError(f"{cause} Add it there.", code="missing_class_name")


def _check_title(file: NameFile, numbers: dict[str, int]) -> None:
    """A title above the names would give each id the name of the one before."""
    if not {0, len(file.names) - 1} <= set(numbers.values()):
        raise advice.Mendable(
            f"The first line of {file.path} makes {file.names[0]!r} class 0, which the labels do "
            f"not bear out. {TITLE_ADVICE} Or name it as the title:",
            code="ambiguous_header",
            class_names_column=file.names[0],
        )


def _among(
    names: list[str], origins: Origins, numbers: dict[str, int], request: Convert, source: str
) -> Classes:
    ids = {name: class_id for class_id, name in enumerate(names)}
    if numbers and not (origins.keys() <= ids.keys() and request.first_id is None):
        first, least = request.first_id or 0, min(numbers.values())
        for label, n in numbers.items():
            if not 0 <= n - first < len(names):
                cause = (
                    f"{origins[label]}: the label {label} is out of range. The {len(names)} class "
                    f"names have the ids {first} to {first + len(names) - 1}."
                )
                if least >= 0 and max(numbers.values()) - least < len(names):
                    start = 1 if least > 1 and max(numbers.values()) <= len(names) else least
                    raise advice.Mendable(
                        f"{cause} If they count from {start}:",
                        code="label_out_of_range",
                        first_id=start,
                    )
                raise UserError(cause, code="label_out_of_range")
        return Classes(names, {label: n - first for label, n in numbers.items()})
    times = collections.Counter(names)
    for label, origin in origins.items():
        if label not in ids:
            fix = unknown("class", label, names) if len(names) <= 20 else f"No class {label!r}."
            raise UserError(
                f"{origin}: {fix} Every label must be in {source}.", code="unknown_class"
            )
        if times[label] > 1:
            raise UserError(
                f"{label!r} is twice in {source}. Give each class its own name.",
                code="duplicate_class_name",
            )
    return Classes(names, ids)


def _refuse_slip_among_ids(
    listing: Listing, origins: dict[str, str], numbers: dict[str, int]
) -> None:
    """One stray word would turn every id into a name, and renumber the classes."""
    uses = collections.Counter(label for example in listing.examples for label in example.labels)
    words = [label for label in uses if label not in numbers]
    if all(uses[word] == 1 for word in words) and 2 * len(words) < uses.total() - len(words):
        raise UserError(
            f"{origins[words[0]]}: the label {words[0]!r} stands among class ids. Correct it, or "
            "list all the labels in --class_names if they are names.",
            code="mixed_ids_and_names",
        )


def _refuse_twins(origins: dict[str, str]) -> None:
    spellings: dict[str, str] = {}
    for label, origin in origins.items():
        visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label)))
        if (first := spellings.setdefault(visible.casefold().rstrip("."), label)) != label:
            raise UserError(
                f"{label!r} ({origin}) and {first!r} ({origins[first]}) differ only in case, "
                "width, a full stop or an invisible character. Spell them alike, or list both in "
                "--class_names if they are two classes.",
                code="similar_class_names",
            )
