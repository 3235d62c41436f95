"""What each column of a sheet is for: as the flags say, or else as its header does."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow.compute as pc

from hparams.errors import UserError, abbreviate, unknown
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.convert import table
from tputrain.data.convert.classes import as_number
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import split_cells
from tputrain.data.convert.labels.file_index import FileIndex
from tputrain.data.convert.labels.sheet import Sheet, is_answer, letters, role
from tputrain.data.images import has_image_name

_OPTIONAL_ROLES = ("split", "group", "weight", "presence")
_SAMPLE_ROWS = 2000
_MAX_READINGS = 3
_TRUTH = {"true": 1, "yes": 1, "false": 0, "no": 0}
_SELDOM_LABELS = re.compile(r"b?box(es)?|encodedpixels|rle|segmentation|caption|width|height|url")
_PRESENCE = re.compile("confidence|(is)?presen(t|ce)")
_ABSENCE = re.compile("(is)?absen(t|ce)")
_COUNT = re.compile("count|abundance|quantity")
_PRESENCE_WORDS = {"present": True, "absent": False}
_ANSWERS = {"y": True, "n": False, "positive": True, "negative": False}
_ID_WORD = "(id|uid|no|nr|num|number|name|code)?"
_PERSON = re.compile(
    f"(patient|subject|person|participant|individual|writer|speaker){_ID_WORD}|pid"
)
_SUBJECT = re.compile(
    f"{_PERSON.pattern}|(lesion|case|study|series|slide|specimen|video|clip|sequence|seq|session)"
    f"{_ID_WORD}"
)
_OTHER_ID = re.compile(r".*([\W_](?i:u?id)|[a-z]U?I[dD])")


@dataclasses.dataclass(frozen=True)
class Columns:
    labels: list[int]
    one_hot: list[str] | None  # The classes, if each label column says whether the image has one.
    optional: dict[str, int]  # The split, group, weight and presence columns that the sheet has.
    unused: list[int]


def is_subject(header: str) -> bool:
    """Whether it names a patient, a video or the like, of which there may be many images."""
    return bool(_SUBJECT.fullmatch(letters(header.rpartition(".")[2])))


def _is_person(header: str) -> bool:
    return bool(_PERSON.fullmatch(letters(header.rpartition(".")[2])))


@functools.lru_cache(4096)
def one_hot_value(cell: str) -> int | None:
    """Returns 1, 0 or -1, or None for any other cell."""
    signed = re.sub(r"^\((.+)\)$|^(.+)-$", r"-\1\2", cell)  # As accountants write -1.
    try:
        number = float(re.sub("^[\N{MINUS SIGN}\N{EN DASH}]", "-", signed))
    except ValueError:
        return _TRUTH.get(cell.lower())
    return int(number) if number in (-1, 0, 1) else None


def is_present(header: str, cell: str) -> bool | None:
    """Whether a cell of a presence column says that the image has the row's label."""
    if cell.lower() in _PRESENCE_WORDS:
        return _PRESENCE_WORDS[cell.lower()]
    number = as_number(cell) if one_hot_value(cell) is None else one_hot_value(cell)
    is_yes = _ANSWERS.get(cell.lower()) if number is None else number > 0
    if is_yes is not None and _ABSENCE.fullmatch(letters(header)):
        return not is_yes
    return is_yes


def file_evidence(rows: Iterable[Sequence[str]], index: FileIndex) -> dict[int, tuple]:
    """For each column that names any image, returns a score that is highest for the file column."""
    names = collections.defaultdict(set)
    header_scores = {}
    is_image = functools.lru_cache(4096)(index.has)
    for cells in rows:
        for column, cell in enumerate(cells):
            if is_image(cell):
                names[column].add(cell)
            elif role(cell) == "file":
                header_scores[column] = 1 if cell.lower() == "id" else 2
    # With images called 1.jpg, 2.jpg and so on, row numbers and class ids fit too.
    return {
        column: (sum(map(has_image_name, cells)), header_scores.get(column, 0), len(cells))
        for column, cells in names.items()
    }


def file_column(sheet: Sheet, index: FileIndex, asked: str | None = None) -> int:
    if asked:
        column = named(sheet, "--file_column", asked)
        if not any(map(index.has, table.values(sheet.columns[column]))):
            raise AmbiguousInput(
                f"The column {sheet.name(column)} of {sheet.path} names no image of --input.",
                Reading("To have the column of files found", file_column=None),
                code="no_matching_images",
            )
        return column
    if sheet.file_column is not None:
        return sheet.file_column
    for num_rows in (_SAMPLE_ROWS, None):
        rows = itertools.islice(zip(*map(table.values, sheet.columns), strict=True), num_rows)
        evidence = file_evidence(itertools.chain([sheet.headers], rows), index)
        if evidence:
            return max(evidence, key=evidence.__getitem__)
    raise UserError(
        f"{sheet.path} names no image of --input, in any of its columns "
        f"({abbreviate(sheet.headers, 12)}). Give the folder that holds its images.",
        code="no_matching_images",
    )


def named(sheet: Sheet, flag: str, given: str) -> int:
    """Returns the column that a flag names, by its header or its number."""
    for normalise in (str, str.casefold, letters):
        headers = list(map(normalise, sheet.headers))
        if normalise(given) and normalise(given) in headers:
            return headers.index(normalise(given))
    if given.isdecimal() and 1 <= int(given) <= len(sheet.headers):
        return int(given) - 1
    choices = [sheet.name(column) for column in range(len(sheet.headers))]
    raise UserError(
        f"{flag} does not fit {sheet.path}. {unknown('column', given, choices)}",
        code="unknown_column",
    )


class Chooser:
    """Chooses the columns of one sheet.

    It looks only at the rows in `is_data`, which name an image. A row of units or totals says
    nothing about what a column holds.
    """

    def __init__(self, sheet: Sheet, is_data: np.ndarray, request: Convert) -> None:
        self._sheet = sheet
        self._request = request
        self._is_data = is_data
        self._num_rows = int(is_data.sum())
        self._values: dict[int, set[str]] = {}
        self._file: int | None = None

    def choose(self, file: int | None, index: FileIndex) -> Columns:
        sheet = self._sheet
        self._file = file
        asked = {name: getattr(self._request, f"{name}_column") for name in _OPTIONAL_ROLES}
        optional = {
            name: named(sheet, f"--{name}_column", given)
            for name, given in asked.items()
            if given and given != "none"
        }
        labels, one_hot = self._stated_labels()
        free = [
            column
            for column in range(len(sheet.headers))
            if column not in (file, *labels, *optional.values()) and self._says_something(column)
        ]
        if len(free) == 1 and not labels and role(sheet.headers[free[0]]) != "split":
            self._check_only_splits(free[0], index)
        split = self._column_of_split_names(free, has_labels=bool(labels))
        if split is not None:
            free.remove(split)
            if not asked["split"]:
                optional["split"] = split
        if not labels:
            labels, one_hot = self._find_labels(free)

        for column in free:
            name = role(sheet.headers[column]) or ""
            if column not in labels and name in asked and not asked[name]:
                optional[name] = column
        if "weight" in optional and not asked["weight"]:
            self._check_weights(optional["weight"])
        unused = [column for column in free if column not in (*labels, *optional.values())]
        if file is not None and not self._request.file_column:
            self._check_other_numbers(file, unused, index)
        if not asked["presence"]:
            self._check_presence(unused, labels)
        if "group" not in optional and not asked["group"] and not self._request.group_from:
            subject = self._subject_column(unused)
            if subject is not None:  # Safe, even if it was not meant as a group.
                optional["group"] = subject
                unused.remove(subject)
        return Columns(labels, one_hot, optional, unused)

    def check_unused(self, used: Columns) -> None:
        """For a split that is drawn at random: refuses a column that may decide it instead."""
        sheet = self._sheet
        if "split" not in used.optional and not (
            self._request.split_column or self._request.resplit
        ):
            for column in used.unused:
                values = self.values(column)
                if len(values) > 1 and split_cells.seem_splits(sheet.headers[column], values):
                    raise AmbiguousInput(
                        f"The column {sheet.name(column)} of {sheet.path} may give the splits.",
                        Reading("To keep those", split_column=sheet.name(column), split=None),
                        Reading("To split at random", split_column="none"),
                        code="unused_splits",
                    )
        if self._request.group_column or self._request.group_from:
            return
        if "group" in used.optional:
            self._check_other_subject(used.optional["group"], used.unused)
            return
        for column in used.unused:
            header = sheet.headers[column]
            is_id = _OTHER_ID.fullmatch(header) and not role(header) and self._is_per_image(column)
            # `species_id` beside `species` is another name for the label.
            if is_id and self._repeats(column) and not self._agree([column, *used.labels]):
                raise AmbiguousInput(
                    f"Several images of {sheet.path} share each {header}. If they are alike, as "
                    "those of one patient are, a random split would flatter the scores.",
                    Reading("To keep them together", group_column=sheet.name(column)),
                    Reading("To split them freely", group_column="none"),
                    code="unused_groups",
                )

    def label_readings(self, candidates: list[int]) -> list[Reading]:
        """Returns the likeliest choices of label columns."""
        sheet = self._sheet
        fit = [c for c in candidates if role(sheet.headers[c]) not in ("split", "weight")]
        answers = [c for c in fit if is_answer(sheet.headers[c])]
        answers = [c for c in answers if len(self.values(c)) > 1] or answers
        if answers:
            names = list(map(sheet.name, answers))
            return [Reading(f"If the labels are in {x}", label_column=x) for x in names]
        ranked = sorted(fit, key=self._rank_as_labels, reverse=True)
        # Beyond the best, only a column whose values recur can be meant.
        choices = [[c] for c in ranked if c == ranked[0] or self._repeats(c)]
        one_hot = [
            column
            for column in self._one_hot_columns(candidates)
            if not (is_subject(sheet.headers[column]) or _OTHER_ID.fullmatch(sheet.headers[column]))
        ]
        # The keys of one object are VIA's ticked boxes. Other columns are not among them.
        parents = [sheet.headers[column].rpartition(".")[0] for column in one_hot]
        parent = next((x for x in parents if x and self._ticked_boxes(x)), None)
        if parent:
            one_hot = self._ticked_boxes(parent)
        if len(one_hot) > 1 and any(len(self.values(column)) > 1 for column in one_hot):
            choices = [choice for choice in choices if choice[0] not in one_hot]
            is_likeliest = len(one_hot) > 2 or ranked[0] in one_hot
            is_outranked = role(sheet.headers[ranked[0]]) == "label"
            choices.insert(0 if is_likeliest and not is_outranked else 1, one_hot)
        readings = []
        for choice in choices[:_MAX_READINGS]:
            names = [parent] if parent and choice is one_hot else list(map(sheet.name, choice))
            readings.append(
                Reading(f"If the labels are in {abbreviate(names)}", label_column=names)
            )
        return readings

    def values(self, column: int) -> set[str]:
        """Returns a column's different cells."""
        if column not in self._values:
            self._values[column] = set(table.distinct(self._cells(column)))
        return self._values[column]

    def _cells(self, column: int) -> table.Column:
        return self._sheet.columns[column].filter(self._is_data)

    def _filled(self, column: int) -> set[str]:
        return self.values(column) - {""}

    def _repeats(self, column: int) -> bool:
        """Whether the column has several values, and some stand in several rows."""
        cells = self._cells(column)
        filled = cells.filter(pc.not_equal(cells, ""))
        return 1 < pc.count_distinct(filled).as_py() < len(filled)

    def _agree(self, columns: list[int]) -> bool:
        """Whether the columns sort the rows in the same way."""
        num_combinations = self._num_combinations(columns)
        return all(len(self.values(column)) == num_combinations for column in columns)

    def _num_combinations(self, columns: list[int]) -> int:
        codes = [table.encode(self._cells(column))[1] for column in columns]
        return np.unique(codes, axis=1).shape[1]

    def _is_per_image(self, column: int) -> bool:
        """Whether all the rows of an image have the same cell, as a region's id does not."""
        if self._file is None:
            return True
        num_images = pc.count_distinct(self._cells(self._file)).as_py()
        if num_images == self._num_rows:
            return True
        return self._num_combinations([self._file, column]) == num_images

    def _says_something(self, column: int) -> bool:
        """False for an empty column, and for the index that pandas writes."""
        if not any(table.values(self._cells(column))):
            return False
        if self._sheet.headers[column] or not any(self._sheet.headers):
            return True
        values = self.values(column)
        return not (len(values) == self._num_rows and all(map(str.isdecimal, values)))

    def _stated_labels(self) -> tuple[list[int], list[str] | None]:
        sheet = self._sheet
        given = as_list(self._request.label_column) or list(sheet.label_headers)
        below = self._ticked_boxes(given[0]) if len(given) == 1 else []
        if below:
            return below, [sheet.headers[column].removeprefix(f"{given[0]}.") for column in below]
        labels = [named(sheet, "--label_column", name) for name in given]
        self._check_one_hot(labels)
        cells = set().union(*map(self._filled, labels))
        if len(labels) > 1 and None not in map(one_hot_value, cells):
            return labels, [sheet.headers[c] or str(number) for number, c in enumerate(labels)]
        return labels, None

    def _ticked_boxes(self, parent: str) -> list[int]:
        """Returns the columns of an object's keys, if all its values are true or false."""
        headers = self._sheet.headers
        below = [c for c, header in enumerate(headers) if header.startswith(f"{parent}.")]
        return below if self._one_hot_columns(below) == below else []

    def _column_of_split_names(self, free: list[int], has_labels: bool) -> int | None:
        """Finds split names in a column whose header is missing, or is one for labels."""
        if len(free) == 1 and not has_labels:
            return None
        for column in free:
            header = self._sheet.headers[column]
            is_candidate = role(header) == "label" or not any(self._sheet.headers)
            if not is_candidate or not split_cells.are_splits(self.values(column)):
                continue
            # Under a header for labels, `train` alone is a class.
            if not header or len(set(map(split_cells.split_in, self.values(column)))) > 1:
                return column
        return None

    def _check_only_splits(self, column: int, index: FileIndex) -> None:
        """`train` and `test tube` are classes, but `train` and `test` seldom are."""
        values = self._filled(column)
        if len(values) >= 20:
            return
        words = [re.sub(r"(?i)[\W_]?(set|data|split)$", "", value) for value in values]
        splits = [split_cells.split_in(word) if word.isalpha() else None for word in words]
        # One other word, such as `unused`, may stand for the rest.
        if len(set(splits) - {None}) < 2 or splits.count(None) > 1:
            return
        path = self._sheet.path
        readings = [Reading("If they are classes", label_column=self._sheet.name(column))]
        folders = {name.rpartition("/")[0] for name in table.values(index.names)}
        is_only_file = as_list(self._request.labels) == [path] and not self._request.split_list
        if len(folders) > 1 and is_only_file:
            as_splits = Reading(
                "If they are splits, and the folders give the classes", labels=None, split_list=path
            )
            readings.insert(0, as_splits)
        raise AmbiguousInput(
            f"{path} gives the images only {abbreviate(sorted(values))}. If these are their "
            "splits, pass it as --split_list.",
            *readings,
            code="ambiguous_label_column",
        )

    def _find_labels(self, free: list[int]) -> tuple[list[int], list[str] | None]:
        sheet = self._sheet
        labels = self._labels_by_header(free)
        if labels and not _SELDOM_LABELS.fullmatch(letters(sheet.headers[labels[0]])):
            return labels, None
        plain = [column for column in free if not role(sheet.headers[column])]
        if len(plain) > 1 and self._one_hot_columns(free) == plain:
            return plain, [sheet.headers[column] for column in plain]
        self._check_one_hot([column for column in plain if sheet.headers[column]])

        place = sheet.place(self._is_data.argmax())
        signs = set().union(*map(self._filled, plain))
        are_signs = len(signs) < 3 and all(len(sign) < 3 for sign in signs)
        if (
            len(plain) > 1
            and any(sheet.headers)
            and are_signs
            and None in map(one_hot_value, signs)
        ):
            raise UserError(
                f"{place}: {abbreviate([sheet.name(c) for c in plain])} seem to be classes, marked "
                f"with {abbreviate(sorted(signs))}. Write 1 if the image shows the class, and else "
                "0. If one of these columns holds the labels, name it with --label_column.",
                code="bad_one_hot_value",
            )
        readings = self.label_readings(free)
        if not readings:
            raise UserError(
                f"{place}: no column holds labels. Add one called `label`. If the file gives only "
                "the images' splits, pass it as --split_list.",
                code="missing_column",
            )
        examples = [
            f"{sheet.name(c)} ({abbreviate([x[:20] for x in sorted(self._filled(c))], 3)})"
            for c in free
        ]
        raise AmbiguousInput(
            f"{place}: cannot tell which column holds the labels: {abbreviate(examples, 12)}.",
            *readings,
            code="ambiguous_label_column",
        )

    def _labels_by_header(self, free: list[int]) -> list[int]:
        headers = self._sheet.headers
        labels = [column for column in free if role(headers[column]) == "label"]
        if len(labels) == 1 or (labels and all(headers[c][-1].isdigit() for c in labels)):
            return labels
        if labels:
            plain = [column for column in labels if headers[column].lower() in ("label", "labels")]
            if len(plain) == 1:
                return plain
            # Of `class_id` and `class_name`, the names, if the two say the same.
            worded = [column for column in labels if None in map(as_number, self.values(column))]
            return worded if len(worded) == 1 and self._agree(labels) else []
        # A label column that was left empty must not hand its part to another.
        for column, header in enumerate(headers):
            if role(header) == "label" and not self._filled(column):
                return [column]
        others = [column for column in free if not role(headers[column])]
        if len(free) == 1:  # Such as `group`, which may well be a class.
            others = [c for c in free if role(headers[c]) not in ("split", "weight")]
        return others if len(others) == 1 else []

    def _rank_as_labels(self, column: int) -> tuple:
        values = self._filled(column)
        header = self._sheet.headers[column]
        is_worded = not all(re.fullmatch(r"[-+\d.,eE]+", value) for value in values)
        is_discrete = is_worded or None not in map(as_number, values)
        is_nested = any(value.startswith(("{", "[{")) for value in values)
        has_other_use = bool(role(header) or is_subject(header) or _OTHER_ID.fullmatch(header))
        has_other_use = has_other_use or is_nested or split_cells.seem_splits(header, values)
        is_label = role(header.rpartition(".")[2]) == "label" and len(values) > 1
        is_free = not has_other_use and len(self.values(column)) > 1
        return is_label, is_free, is_discrete, self._repeats(column), is_worded, -column

    def _one_hot_columns(self, candidates: list[int]) -> list[int]:
        found = []
        for column in candidates:
            header = self._sheet.headers[column]
            values = self._filled(column)
            # `train` may be a class, but `is_valid` is none.
            is_split = letters(header).startswith("is") and split_cells.seem_splits(header, values)
            if (
                header
                and not role(header)
                and not is_split
                and None not in map(one_hot_value, values)
            ):
                found.append(column)
        return found

    def _check_one_hot(self, columns: list[int]) -> None:
        """One stray cell would turn one-hot columns into columns of labels called 0 and 1."""
        if len(columns) < 2:
            return
        strays = []
        for column in columns:
            counts = table.counts(self._cells(column))
            odd = [x for x in counts if x and one_hot_value(x) is None and as_number(x) is None]
            num_one_hot = sum(n for cell, n in counts.items() if one_hot_value(cell) is not None)
            if num_one_hot <= 2 * sum(counts[cell] for cell in odd):
                return
            strays += [(column, cell) for cell in odd]
        if strays:
            column, cell = strays[0]
            raise UserError(
                f"{self._sheet.place_of(column, cell)}: {cell!r} stands in the one-hot column "
                f"{self._sheet.name(column)}. Write 1 if the image shows that class, and else 0.",
                code="bad_one_hot_value",
            )

    def _check_other_numbers(self, file: int, unused: list[int], index: FileIndex) -> None:
        """Where images are called by numbers, `id` may only count the rows."""
        sheet = self._sheet
        header = sheet.headers[file]
        first_cell = sheet.cell(self._is_data.argmax(), file)
        if as_number(first_cell) is None or (role(header) == "file" and header.lower() != "id"):
            return
        for column in unused:
            if is_subject(sheet.headers[column]) or self._cells(column).equals(self._cells(file)):
                continue
            values = self.values(column)
            if len(values) == len(self.values(file)) > 1 and all(map(index.has, values)):
                names = [sheet.name(file), sheet.name(column)]
                raise AmbiguousInput(
                    f"Both {names[0]} and {names[1]} of {sheet.path} fit the images' names.",
                    *(Reading(f"If {x} names the files", file_column=x) for x in names),
                    code="ambiguous_file_column",
                )

    def _check_weights(self, column: int) -> None:
        if not letters(self._sheet.headers[column]).startswith("sample"):
            name = self._sheet.name(column)
            raise AmbiguousInput(
                f"The column {name} of {self._sheet.path} may hold sample weights, or a "
                "measurement such as kilograms.",
                Reading("To multiply each image's loss by it", weight_column=name),
                Reading("To ignore it", weight_column="none"),
                code="ambiguous_weights",
            )

    def _check_presence(self, unused: list[int], labels: list[int]) -> None:
        for column in unused:
            name = self._sheet.name(column)
            first_cell = self._sheet.cell(self._is_data.argmax(), column)
            if is_present(name, first_cell) is None:  # Spares a look at all of a column's cells.
                continue
            cells = self.values(column)
            if {is_present(name, cell) for cell in cells} != {True, False}:
                continue
            # Other numbers, such as a box's corner, are 0 at times too.
            has_counts = any((as_number(cell) or 0) > 1 for cell in cells)
            if has_counts and not _COUNT.fullmatch(letters(name)):
                continue
            is_named = _PRESENCE.fullmatch(letters(name)) or _ABSENCE.fullmatch(letters(name))
            if is_named or self._is_about_labels(column, labels):
                raise AmbiguousInput(
                    f"Some rows of {self._sheet.path} say no in the column {name}.",
                    Reading("If their labels are absent from the image", presence_column=name),
                    Reading("If every row gives a label", presence_column="none"),
                    code="unused_presence_column",
                )

    def _is_about_labels(self, column: int, labels: list[int]) -> bool:
        """Whether each row is one label of an image, and the column differs among an image's."""
        if self._file is None or self._is_per_image(column):
            return False
        return self._num_combinations([self._file, *labels]) == self._num_rows

    def _subject_column(self, unused: list[int]) -> int | None:
        """A person comes first, as a session's number may recur for each. Then the largest groups.

        A person with one image is a group too, since an extension may bring another.
        """
        headers = self._sheet.headers
        people = [c for c in unused if _is_person(headers[c])]
        repeated = [c for c in unused if is_subject(headers[c]) and self._repeats(c)]
        others = [c for c in people if self._request.extend or len(self._filled(c)) > 1]
        subjects = [c for c in people if c in repeated] or repeated or others
        return min(subjects, key=lambda c: pc.count_distinct(self._cells(c)).as_py(), default=None)

    def _check_other_subject(self, group: int, unused: list[int]) -> None:
        """Beside `patient_id`, a column `group` may well be the arm of a trial."""
        sheet = self._sheet
        if is_subject(sheet.headers[group]):
            return
        for column in unused:
            is_person = _is_person(sheet.headers[column])
            if is_person and self._repeats(column) and not self._agree([column, group]):
                names = [sheet.name(column), sheet.name(group)]
                raise AmbiguousInput(
                    f"The columns {names[0]} and {names[1]} of {sheet.path} give different groups.",
                    *(Reading(f"To keep each {x} in one split", group_column=x) for x in names),
                    code="unused_groups",
                )
