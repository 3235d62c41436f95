"""A text --labels: a table of files and their labels, or one label a line."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import posixpath
import re

from hparams.errors import UserError, abbreviate, printable
from tputrain.data.convert import advice, delimited, rows
from tputrain.data.convert.listing import Example, Examples, Listing
from tputrain.data.convert.source import Source
from tputrain.data.convert.table import role
from tputrain.data.images import has_image_name
from tputrain.data.spool import Spool

_GAP = r'[\s,;|"]+'


class NamesNoImage(UserError):
    """The file has rows, but they lead to none of the images."""


def read(source: Source) -> Listing:
    if table := delimited.find(source.text, source.path, source.images):
        folder = posixpath.dirname(source.files[0].name)
        return rows.listing(source, dataclasses.replace(table, folder=folder))
    return _from_lines(source)


def _from_lines(source: Source) -> Listing:
    path, images = source.path, source.images.files
    lines = Spool(delimited.numbered_lines(source.text))
    fix = f"Write rows such as: {printable(images[0].name)},LABEL"
    if not lines:
        raise UserError(f"{path} is empty. {fix}", code="empty_label_file")
    firsts: dict[str, int] = {}  # The line on which each different text first stands.
    for number, content in lines:
        firsts.setdefault(content, number)
    words = {content: re.split(_GAP, content) for content in firsts}
    below = {content for _, content in lines[1:]}
    if len(below) == len(lines) - 1 > 2 and all(map(source.images.has, below)):
        raise UserError(
            f"{path} lists images, but no labels. If it is a split's, give it as --split_list.",
            code="no_labels",
        )
    _check_channels(source, set().union(*words.values()))
    has_columns = all(re.search("[,;\t]", content) for content in firsts) or (
        # `17 3` is an image's id and its class's. No label is on one line alone, time after time.
        len({each[0] for each in words.values() if len(each) > 1 and re.search(r"\d", each[0])})
        == len(lines)
        > 3
    )
    for content, each in words.items():
        if any(map(has_image_name, each)) or (has_columns and not any(map(role, each))):
            raise NamesNoImage(
                f"{path}, line {firsts[content]}: {content!r} is not an image of --input with its "
                f"label, and nor is any other row. {fix}",
                code="no_matching_images",
            )
    labels = lines[1:] if role(lines[0][1]) == "label" and lines[0][1] not in below else lines
    if len(labels) != len(images):
        raise NamesNoImage(
            f"{path} names none of the images, and its {len(labels):,} lines are not one label "
            f"each for the {len(images):,} images. {fix}",
            code="no_matching_images",
        )
    padded = (re.sub(r"\d+", lambda n: n[0].zfill(20), image.name) for image in images)
    if any(first > second for first, second in itertools.pairwise(padded)):
        raise UserError(
            f"{path} has one label a line, but the images' order is ambiguous: by name, 10 comes "
            "before 2. Pad the numbers with zeros, or put each file's name before its label.",
            code="ambiguous_image_order",
        )
    examples = Examples(
        Example(image, (label,), source.split, origin=f"{path}, line {n}")
        for image, (n, label) in zip(images, labels, strict=True)
    )
    return Listing(examples, taken=[f"Labels: a line of {path} to each image, in name order"])


def _check_channels(source: Source, words: set[str]) -> None:
    """Rows may give only a part of the files' names, as `ab-1` does of `ab-1_green.png`."""
    templates: collections.Counter[str] = collections.Counter()
    for image in source.images.files:
        name = printable(posixpath.basename(image.name))
        if (ending := re.fullmatch(r"(.+)([-_.][^-_.]+\.\w+)", name)) and ending[1] in words:
            templates["{}" + ending[2]] += 1
        elif (start := re.fullmatch(r"(\D+)(.+)(\.\w+)", name)) and start[2] in words:
            templates[start[1] + "{}" + start[3]] += 1
    # In a file of one label a line, `cat` is no name for cat_1.jpg.
    is_table = all(
        re.search(_GAP, line.strip()) for line in source.text.strip().rsplit("\n", 2)[-2:]
    )
    common = [form for form, count in templates.items() if 2 * count > max(templates.values())]
    if not is_table or not common or templates[common[0]] < 2 or source.request.file_template:
        return
    cause = f"The rows of {source.path} give only a part of the files' names."
    if len(common) > 1:
        cause = (
            f"Each row of {source.path} stands for several files ({abbreviate(common)}), as if one "
            "to a channel, and an example is one file. Merge them first, or take one of them."
        )
    chosen = next((form for form in common if "green" in form), common[0])
    raise advice.Mendable(
        f"{cause} To read each name as {chosen}:", code="partial_file_names", file_template=chosen
    )
