"""What the label cells of a sheet mean: one label, several, or a 0 or 1 for each class."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import UserError, abbreviate
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.class_names import tidy
from tputrain.data.convert import table
from tputrain.data.convert.classes import as_number
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels.columns import Columns, one_hot_value
from tputrain.data.convert.labels.sheet import Sheet, is_answer

Labels = list[str] | None  # None if they are not known. An empty list is an image of no class.

_PLURAL_HEADERS = ("labels", "tags", "classes", "categories", "targets")
_SEPARATORS = {"space": r"\s", ",": ",", "+": r"\+", "/": "/", "&": "&"}
_SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
_MAYBE_MISSING = {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "-"}
_WORD = r"[^\W\d][\w-]*"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_BETWEEN_CELLS = "\x1e"


def labels(sheet: Sheet, used: Columns, request: Convert, names: Collection[str]) -> pa.Array:
    """Returns each row's packed labels. `names` are those of --class_names."""
    # Rows with the same cells have the same labels, so each combination is read only once.
    joined = pc.binary_join_element_wise(*(sheet.columns[c] for c in used.labels), _BETWEEN_CELLS)
    combinations, positions = table.encode(joined)
    rows = [text.split(_BETWEEN_CELLS) for text in combinations]
    if used.one_hot:
        found = _from_one_hot(rows, used.one_hot, sheet, request)
    else:
        found = _CellReader(sheet, used, request, names).read(rows)

    own_names = class_names(sheet, used)
    no_label = as_list(request.no_label)
    packed = []
    for row in found:
        if row and own_names:
            row = _named(row, own_names, is_renamed=bool(names))
        packed.append(None if row is None else table.pack(set(row).difference(no_label)))
    return pa.array(packed, pa.string()).take(positions)


def class_names(sheet: Sheet, used: Columns) -> list[str] | None:
    """Returns the names that the format gives to the ids in the label column."""
    for column in used.labels:
        if sheet.class_names.get(sheet.headers[column]):
            return list(map(tidy, sheet.class_names[sheet.headers[column]]))
    return None


def is_plural(sheet: Sheet, used: Columns) -> bool:
    return bool(used.one_hot) or sheet.headers[used.labels[0]].lower() in _PLURAL_HEADERS


def compiled(pattern: str, flag: str) -> re.Pattern:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise UserError(
            f"{flag}={pattern} is not a regular expression ({error}).", code="bad_flag_value"
        ) from None


class _CellReader:
    """Reads the cells in which labels are written out."""

    def __init__(
        self, sheet: Sheet, used: Columns, request: Convert, names: Collection[str]
    ) -> None:
        self._sheet = sheet
        self._used = used
        self._request = request
        self._names = set(names)
        self._whole_labels = {*names, *as_list(request.no_label)}  # These are never divided.
        self._is_plural = is_plural(sheet, used)

    def read(self, rows: list[list[str]]) -> list[Labels]:
        request = self._request
        cells = {cell for row in rows for cell in row}
        meanings: dict[str, Labels] = {cell: [cell] for cell in cells & self._whole_labels}
        meanings |= dict.fromkeys(self._missing(cells - self._whole_labels))
        texts = set()
        for cell in sorted(cells - meanings.keys()):
            listed = None if request.label_pattern else self._list_in(cell)
            if listed is None:
                texts.add(cell)
            else:
                meanings[cell] = listed
        divided = self._divide(texts, cells)
        meanings |= divided

        found: list[Labels] = []
        for row in rows:
            known = [parts for parts in map(meanings.__getitem__, row) if parts is not None]
            found.append([label for parts in known for label in parts] if known else None)
        if self._are_one_hot_vectors(found):
            ids = [str(number) for number in range(max(len(row or ()) for row in found))]
            return _from_one_hot([row or [] for row in found], ids, self._sheet, request)
        if not request.label_pattern and not request.label_separator:
            self._check_boxes(texts, found)
            self._check_decimal_commas(divided)
            self._check_separators(divided)
        return found

    def _place(self, cell: str) -> str:
        columns = self._sheet.columns
        column = next(c for c in self._used.labels if table.equals(columns[c], cell).any())
        return self._sheet.place_of(column, cell)

    def _missing(self, cells: set[str]) -> set[str]:
        """Returns the cells that say that the label is not known."""
        stated = as_list(self._request.missing_values)
        missing = {"", *_SPREADSHEET_ERRORS}
        if stated:
            return missing if stated == ["none"] else missing | set(stated)
        doubtful = sorted(cells & _MAYBE_MISSING)
        others = cells - missing - _MAYBE_MISSING
        # Beside class ids, or outside a list of the classes, such a word cannot be a class.
        are_ids = not any(re.search(r"[^\W\deE]", cell) for cell in others)
        if doubtful and not are_ids and not self._names:
            raise AmbiguousInput(
                f"{self._place(doubtful[0])}: {doubtful[0]!r} may be a class, or mean that the "
                "label is not known.",
                Reading("If it is a class", missing_values="none"),
                Reading("To leave those images out", missing_values=doubtful),
                code="ambiguous_missing_value",
            )
        return missing | set(doubtful)

    def _list_in(self, cell: str) -> Labels:
        """Returns the labels of a list, or of Label Studio's {"choices": [...]}. Else None."""
        try:
            if re.fullmatch(rf"\[({_QUOTED}|[^\[\]{{'\"])*\]", cell):
                return _list_items(cell[1:-1])
            if not re.match(r"""\[?\s*\{\s*["'}]|\[\s*\[""", cell):
                return None
            match json.loads(cell):
                case {"choices": [*choices]} if all(isinstance(x, str) for x in choices):
                    return list(map(tidy, choices))
        except (ValueError, SyntaxError, RecursionError):
            if cell.startswith("[") and not re.match(r"\[\s*[\[{]", cell):
                return None
        prefix = f"{self._sheet.name(self._used.labels[0])}."
        keys = [header for header in self._sheet.headers if header.startswith(prefix)]
        keys = list(filter(is_answer, keys)) or keys
        raise AmbiguousInput(
            f"{self._place(cell)}: {cell[:60]!r} is a nested value, and not a label. Name another "
            "column or a nested key with --label_column, or pick the labels out with "
            "--label_pattern.",
            *(Reading(f"If the labels are in {key}", label_column=key) for key in keys[-8:]),
            code="nested_label",
        )

    def _divide(self, texts: set[str], cells: set[str]) -> Mapping[str, Labels]:
        request = self._request
        if request.label_pattern:
            pattern = compiled(request.label_pattern, "--label_pattern")
            group = min(pattern.groups, 1)
            matches = {text: [x[group] for x in pattern.finditer(text)] for text in texts}
            return {text: list(filter(None, found)) or None for text, found in matches.items()}
        if request.label_separator == "none":
            return {text: [text] for text in texts}
        if request.label_separator:
            separator = _SEPARATORS.get(request.label_separator, re.escape(request.label_separator))
            return {text: _split(separator, text) for text in texts}
        if all(re.fullmatch(r"\d+,0+", text) for text in texts):  # Ids with a decimal comma.
            return {text: [text.partition(",")[0]] for text in texts}
        return {text: self._parts(text, cells) for text in texts}

    def _parts(self, cell: str, cells: set[str]) -> list[str]:
        """`|` and `;` always separate labels. Commas and spaces occur inside names too, so they
        separate labels only if each part is known to be one."""
        if re.search("[|;]", cell):
            return _split("[|;]", cell)
        by_comma = _split(",", cell)
        if len(by_comma) > 1 and (self._is_plural or _are_labels(by_comma, self._names or cells)):
            return by_comma
        by_space = _split(r"\s", cell)
        return by_space if _are_labels(by_space, self._names) else [cell]

    def _are_one_hot_vectors(self, rows: list[Labels]) -> bool:
        """Such as `0 0 1` or `[1, 0, 0]` in every row."""
        lengths = {len(row) for row in rows if row}
        numbers = {as_number(label) for row in rows for label in row or ()}
        is_uniform = len(lengths) == 1 and min(lengths) > 1
        return is_uniform and numbers <= {-1, 0, 1} and not class_names(self._sheet, self._used)

    def _check_boxes(self, texts: set[str], rows: list[Labels]) -> None:
        """Refuses `dog 48 240 195 371`, and `[48, 240, 195, 371]` in every row."""
        pattern = _pattern_without_boxes(texts) if texts else None
        if pattern:
            are_numbers = all(as_number(x) is not None for text in texts for x in text.split())
            as_they_are = "space" if are_numbers else "none"
            raise AmbiguousInput(
                f"{self._place(min(texts))}: {min(texts)[:60]!r} looks like a label with the "
                "numbers of a box.",
                Reading("To take only the labels", label_pattern=pattern),
                Reading("If the numbers are no box", label_separator=as_they_are),
                code="boxes_as_labels",
            )
        filled = list(filter(None, rows))
        are_numbers = all(re.fullmatch(r"-?[\d.]+", label) for row in filled for label in row)
        are_fours = len(filled) > 3 and all(len(row) % 4 == 0 for row in filled)
        if are_numbers and are_fours and not self._request.label_column:
            names = [self._sheet.name(column) for column in self._used.labels]
            raise AmbiguousInput(
                f"{self._sheet.path}: such numbers as {abbreviate(filled[0], 4)} in the column "
                f"{names[0]} look like a box. Name the labels' column with --label_column.",
                Reading("If they are class ids", label_column=names),
                code="boxes_as_labels",
            )

    def _check_decimal_commas(self, divided: Mapping[str, Labels]) -> None:
        """`0,5` is how half the world writes 0.5. A cell such as `1,2,3` settles it."""
        with_commas = [x for x, parts in divided.items() if "," in x and len(parts or ()) > 1]
        if self._is_plural or not with_commas:
            return
        if all(re.fullmatch(r"[-+]?\d+,\d+", cell) for cell in with_commas):
            cell = min(with_commas)
            raise AmbiguousInput(
                f"{self._place(cell)}: the label {cell} may be one number or two.",
                Reading(f"If it is two classes, as {cell.replace(',', '|')}", label_separator=","),
                Reading(f"If it is one class, as {cell.replace(',', '.')}", label_separator="none"),
                code="ambiguous_separator",
            )

    def _check_separators(self, divided: Mapping[str, Labels]) -> None:
        """A few words in many combinations are tags. Longer names seldom share so many."""
        classes = {x for parts in divided.values() for x in parts or ()} - self._whole_labels
        for name, separator in _SEPARATORS.items():
            parts = {label: _split(separator, label) for label in classes}
            words = [word for each_label in parts.values() for word in each_label]
            compounds = [label for label in classes if len(parts[label]) > 1]
            if self._is_plural:
                max_different = len(words) - 1
            else:  # A lone `hot dog` beside `dog` is no sign.
                max_different = len(classes) if len(compounds) > 1 else len(classes) - 1
            if compounds and len(set(words)) <= max_different:
                label = min(compounds)
                # With `none`, cells such as `a b|c` would no longer be divided at the bar.
                in_use = [x for x in "|;" if any(x in cell for cell in divided)]
                raise AmbiguousInput(
                    f"{self._sheet.path}: {label!r} may be one class or several.",
                    Reading(f"If it is {abbreviate(parts[label])}", label_separator=name),
                    Reading("If it is one", label_separator=in_use[0] if in_use else "none"),
                    code="ambiguous_separator",
                )


def _pattern_without_boxes(texts: set[str]) -> str | None:
    """If every cell has labels with boxes, returns the --label_pattern that finds the labels."""
    for count in (4, 5):
        box = rf"[^\s;|]+(?: +-?[\d.]+){{{count}}}"
        if all(re.fullmatch(rf"{box}(?: +{box})*", text) for text in texts):
            return rf"(\S+)(?: +\S+){{{count}}}"
    if all(0 < 5 * len(re.findall(_WORD, x)) <= len(_split(r"[\s,:;|]", x)) for x in texts):
        return _WORD
    return None


def _from_one_hot(
    rows: list[list[str]], classes: list[str], sheet: Sheet, request: Convert
) -> list[Labels]:
    values = {one_hot_value(cell) for row in rows for cell in row}
    if {-1, 0} <= values and -1 not in map(one_hot_value, as_list(request.no_label)):
        raise AmbiguousInput(
            f"{sheet.path} marks classes with 1, 0 and -1, which often means uncertain.",
            Reading("To take only 1 as a label", no_label="-1"),
            code="uncertain_labels",
        )
    found: list[Labels] = []
    for row in rows:
        present = [x for x, cell in zip(classes, row, strict=False) if one_hot_value(cell) == 1]
        found.append(present if any(row) else None)
    return found


def _named(ids: list[str], names: Sequence[str], is_renamed: bool) -> Labels:
    """Replaces ids by their names, or a name that is a number would later pass for an id."""
    if ids == ["-1"]:  # The Hub's mark for a label that is not published.
        return None
    if is_renamed:
        return ids
    numbers = map(as_number, ids)
    return [
        names[number] if number is not None and 0 <= number < len(names) else label
        for label, number in zip(ids, numbers, strict=True)
    ]


def _list_items(inside: str) -> list[str]:
    """Reads a list as Python or NumPy prints one, or as people type one."""
    inside = re.sub(rf"np\.\w+\(({_QUOTED}|[^)]*)\)", r"\1", inside)
    if re.fullmatch(r"[-+\d.,\s]*", inside):
        return [number.removesuffix(".") for number in _split(r"[,\s]", inside)]
    items = re.findall(rf"{_QUOTED}|[^,\s][^,]*", inside)
    return [tidy(ast.literal_eval(item) if item[0] in "'\"" else item) for item in items]


def _are_labels(parts: list[str], known: Collection[str]) -> bool:
    return all(part in known or as_number(part) is not None for part in parts)


def _split(separator: str, text: str) -> list[str]:
    return [part.strip() for part in re.split(separator, text) if part.strip()]
