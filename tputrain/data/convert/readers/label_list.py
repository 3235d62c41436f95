"""Labels in lines of text, .npy or .mat. Without file names, they follow the images' name order."""

from __future__ import annotations

import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from hparams.errors import UserError, abbreviate
from input_pipeline.text import decode_text
from tputrain.data.convert import table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import sheet
from tputrain.data.convert.labels.sheet import Sheet, role
from tputrain.data.convert.readers import arrays, delimited
from tputrain.data.convert.readers.sources import LabelFile
from tputrain.data.images import has_image_name

ARRAY_SUFFIXES = (".npy", ".mat")
GAP = r'[\s,;|"]+'


def read_lines(source: LabelFile) -> Sheet:
    """For a text that is no table of the images. If it is no list either, says what is wrong."""
    path, images = source.path, source.images
    lines = list(delimited.single_column(source.text))
    fix = f"Write rows such as: {images.name(0)},LABEL"
    if not lines:
        raise UserError(f"{path} is empty. {fix}", code="empty_label_file")
    below_first = {cells[0] for _, cells in lines[1:]}
    are_different = len(below_first) == len(lines) - 1 > 2
    are_numbers = all(map(str.isdecimal, below_first))
    if are_different and not are_numbers and all(map(images.has, below_first)):
        raise UserError(
            f"{path} lists images, but no labels. If it lists the images of one split, give it as "
            "--split_list. Otherwise add a label to each line.",
            code="no_labels",
        )

    words = {cells[0]: re.split(GAP, cells[0]) for _, cells in lines}
    is_delimited = all(re.search("[,;\t]", text) for text in words)
    # `17 3` is an image's id and its class's, if no two lines start alike.
    ids = {each[0] for each in words.values() if len(each) > 1 and re.search(r"\d", each[0])}
    has_columns = is_delimited or len(ids) == len(lines) > 3
    for line, [text] in lines:
        is_header = any(map(role, words[text]))
        if any(map(has_image_name, words[text])) or (has_columns and not is_header):
            raise UserError(
                f"{path}, line {line}: {text!r} is not an image of --input with its label, and nor "
                f"is any other row. {fix}",
                code="no_matching_images",
            )
    first_text = lines[0].cells[0]
    if role(first_text) == "label" and first_text not in below_first:
        lines = lines[1:]
    return _in_name_order(source, [(line, cells[0]) for line, cells in lines], "line")


def read_array(source: LabelFile) -> Sheet | None:
    if not source.has_suffix(*ARRAY_SUFFIXES):
        return None
    variables = _load(source)
    for value in variables.values():
        if isinstance(value, list) and value and isinstance(value[0], dict):  # MATLAB's structs.
            records = ({key: _plain(x) for key, x in record.items()} for record in value)
            return sheet.of_records(source.path, records, unit="entry")

    variables = dict(_columns(variables, source))
    for value in variables.values():
        if _names_images(value, source):  # Its order need not be that of the names.
            columns = {k: x for k, x in variables.items() if np.shape(x)[:1] == np.shape(value)}
            rows = zip(*(map(_plain, column) for column in columns.values()), strict=True)
            records = (dict(zip(columns, row, strict=True)) for row in rows)
            return sheet.of_records(source.path, records, unit="entry")

    chosen = _chosen(variables, source)
    values = np.asarray(variables.pop(chosen))
    if values.ndim == 2 and len(values) != len(source.images):
        values = values.T
    if values.dtype == object:  # MATLAB's cell array of names.
        values = values.astype(str)
    names = _class_names(variables)
    are_ids = values.ndim == 1 and values.dtype.kind in "iuf"
    if names and are_ids and not source.request.class_names:
        values = values.astype(float) - _first_id(values, names, source)
    else:
        names = []
    labels = arrays.labels(np.atleast_1d(values), source.path, source.request.encoding)
    found = _in_name_order(source, enumerate(map(repr, labels), 1), "entry")
    return dataclasses.replace(found, class_names={found.headers[1]: names})


def _first_id(ids: np.ndarray, names: list[str], source: LabelFile) -> int:
    """Returns the id of the first name. MATLAB counts from 1, but Python writes these files too."""
    if source.request.first_id is not None:
        return source.request.first_id
    if 0 in ids:
        return 0
    if len(names) in ids:
        return 1
    raise AmbiguousInput(
        f"The labels in {source.path} may count its class names from 1 or from 0.",
        Reading(f"If the label 1 is {names[0]!r}", first_id=1),
        Reading(f"If the label 0 is {names[0]!r}", first_id=0),
        code="ambiguous_first_id",
    )


def _class_names(variables: dict[str, Any]) -> list[str]:
    """Returns the names that a variable such as `class_names` lists, if there is one."""
    for key in arrays.CLASS_NAME_KEYS:
        names = list(map(_plain, np.atleast_1d(variables.get(key, []))))
        if names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names):
            return names
    return []


def _load(source: LabelFile) -> dict[str, Any]:
    content = io.BytesIO(source.file.read())
    try:
        if source.has_suffix(".npy"):
            return {"labels": np.lib.format.read_array(content)}
        import scipy.io

        loaded = scipy.io.loadmat(content, simplify_cells=True)
    except Exception as error:  # The parsers' errors are of every kind.
        raise UserError(
            f"Cannot load {source.path} ({error}). Save it with numpy.save as numbers or strings, "
            "in MATLAB with -v7, or as a CSV file of file names and labels.",
            code="damaged_input",
        ) from None
    return {name: value for name, value in loaded.items() if not name.startswith("__")}


def _columns(variables: dict[str, Any], source: LabelFile) -> Iterator[tuple[str, Any]]:
    """Takes apart a struct, a structured array, and a matrix that has the files in a column."""
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _columns(value, source)
            continue
        array = np.asarray(value, object if isinstance(value, list) else None)
        if array.dtype.names:
            yield from ((field, array[field]) for field in array.dtype.names)
        elif array.ndim == 2 and any(_names_images(column, source) for column in array.T):
            yield from ((str(number), column) for number, column in enumerate(array.T, 1))
        else:
            yield name, array


def _names_images(array: np.ndarray, source: LabelFile) -> bool:
    first = _plain(array[0]) if array.ndim == 1 and len(array) else None
    if not isinstance(first, str) or first.isdecimal():
        return False
    return has_image_name(first.strip()) or source.images.has(first)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return decode_text(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _chosen(variables: dict[str, Any], source: LabelFile) -> str:
    if source.request.label_column in list(variables):
        return str(source.request.label_column)
    names = [name for name, x in variables.items() if len(source.images) in np.shape(x)]
    if len(names) == 1 or len(variables) == 1:
        return (names or list(variables))[0]
    raise AmbiguousInput(
        f"{len(names)} of the variables in {source.path} ({abbreviate(list(variables))}) have a "
        f"value for each of the {len(source.images):,} images.",
        *(Reading(f"If the labels are {name}", label_column=name) for name in names),
        code="ambiguous_label_column",
    )


def _in_name_order(source: LabelFile, labels: Iterable[tuple[int, str]], unit: str) -> Sheet:
    """`labels` has the number and the text of each line or entry."""
    path, names = source.path, source.images.names
    numbered = list(labels)
    if len(numbered) != len(names):
        raise UserError(
            f"{path} names none of the images, and its {len(numbered):,} labels are not one each "
            f"for the {len(names):,} images. Write rows such as: {source.images.name(0)},LABEL",
            code="no_matching_images",
        )
    padded = (re.sub(r"\d+", lambda number: number[0].zfill(20), x) for x in table.values(names))
    if any(first > second for first, second in itertools.pairwise(padded)):
        raise UserError(
            f"{path} has one label to each image, but the images' order is ambiguous: by name, 10 "
            "comes before 2. Pad the numbers with zeros, or put each file's name before its label.",
            code="ambiguous_image_order",
        )
    pairs = zip(numbered, table.values(names), strict=True)
    rows = ((number, [name, label]) for (number, label), name in pairs)
    header = str(source.request.label_column or "label")
    note = "Files: in name order"
    return sheet.of_rows(path, ["", header], rows, unit=unit, file_column=0, notes=[note])
