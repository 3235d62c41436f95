"""Rules for a label file whose rows do not lead to the images that they mean."""

from __future__ import annotations

import collections
import posixpath
import re

from hparams.errors import abbreviate
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.convert import table
from tputrain.data.convert.checks.hints import Hints
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.inputs import Inputs, with_split
from tputrain.data.convert.readers import label_list, workbook
from tputrain.data.convert.readers.sources import text_of


def check_ids(opened: Inputs, request: Convert) -> None:
    """Rows may start with ids, for which another file has the images."""
    if request.file_ids or request.file_template:
        return
    path = with_split(as_list(request.labels)[0])[1]
    file_ids = Hints(opened, request).file_ids(opened.images["file"], opened.file(path))
    if file_ids:
        raise AmbiguousInput(
            f"The rows of {path} start with ids, for which {file_ids} has the files.",
            Reading("To join the two", file_ids=file_ids),
            Reading("If the ids are the files' own names", file_template="{}"),
            code="needs_file_ids",
        )


def check_partial_names(opened: Inputs, request: Convert) -> None:
    """For rows that name no image. They may give a part of the names, as `ab` of `ab_green.png`."""
    path = with_split(as_list(request.labels)[0])[1]
    file = opened.file(path)
    is_text = file.name.lower().endswith((".csv", ".tsv", ".txt", *workbook.SUFFIXES))
    if request.file_template or not is_text:
        return
    text = text_of(file, path, request.encoding).strip()
    # In a file of one label a line, `cat` is no name for cat_1.jpg.
    if not all(re.search(label_list.GAP, line.strip()) for line in text.rsplit("\n", 2)[-2:]):
        return
    words = set(re.split(label_list.GAP, text))
    counts: collections.Counter[str] = collections.Counter()
    for name in map(posixpath.basename, table.values(opened.images["file"])):
        with_ending = re.fullmatch(r"(.+)([-_.][^-_.]+\.\w+)", name)
        with_start = re.fullmatch(r"(\D+)(.+)(\.\w+)", name)
        if with_ending and with_ending[1] in words:
            counts["{}" + with_ending[2]] += 1
        elif with_start and with_start[2] in words:
            counts[with_start[1] + "{}" + with_start[3]] += 1
    templates = [x for x, count in counts.items() if count > max(1, max(counts.values()) / 2)]
    if not templates:
        return
    cause = f"The rows of {path} give only a part of the files' names."
    if len(templates) > 1:
        cause = (
            f"Each row of {path} stands for several files ({abbreviate(templates)}), as if one to "
            "a channel, and an example is one file. Merge them first, or take one of them."
        )
    templates.sort(key=lambda template: "green" not in template)  # It shows the protein.
    readings = [Reading(f"To read each name as {x}", file_template=x) for x in templates]
    raise AmbiguousInput(cause, *readings, code="partial_file_names")
