"""An image that is listed several times becomes one example, with all of its labels."""

from __future__ import annotations

import array
import itertools
from collections.abc import Iterator

import numpy as np

from hparams.errors import UserError
from tputrain.data.convert import lookup
from tputrain.data.convert.listing import Example, Examples
from tputrain.data.spool import Selection


class ByImage:
    """Gathers the examples of a table's rows. Images and rows go by their positions."""

    def __init__(self, num_images: int) -> None:
        self._latest = array.array("i", [-1]) * num_images
        # An entry to each `add`: the example so far, its row, and the image's entry before that.
        self._examples, self._rows, self._previous = Examples(), array.array("i"), array.array("i")

    def add(self, image: int, row: int, example: Example) -> None:
        previous, self._latest[image] = self._latest[image], len(self._rows)
        self._examples.append(merged(self._examples[previous] if previous >= 0 else None, example))
        self._rows.append(row)
        self._previous.append(previous)

    def rows(self, image: int) -> Iterator[int]:
        """The last first."""
        entry = self._latest[image]
        while entry >= 0:
            yield self._rows[entry]
            entry = self._previous[entry]

    def items(self) -> Iterator[tuple[int, Example]]:
        return ((at, self._examples[x]) for at, x in enumerate(self._latest) if x >= 0)

    def examples(self) -> Examples:
        entries = np.array(self._latest)
        if np.array_equal(entries := entries[entries >= 0], np.arange(len(self._rows))):
            return self._examples
        return Examples(Selection(self._examples, entries))


def merged(first: Example | None, again: Example) -> Example:
    if first and first[2:5] != again[2:5]:
        raise UserError(
            f"{again.origin}: this image is also on {first.origin}, with another weight, group "
            "or split. Make the rows agree.",
            code="conflicting_rows",
        )
    first = first or again
    labels = tuple(sorted({*first.labels, *again.labels}))
    return first if labels == first.labels else first._replace(labels=labels)


def without_repeats(examples: Examples) -> Examples:
    """Each stays where it first stood."""
    if lookup.count_distinct(example.file.name for example in examples) == len(examples):
        return examples
    by_name, gathered = examples.by_name(), ByImage(len(examples))
    for at, example in enumerate(examples):
        gathered.add(next(by_name.entries(example.file.name))[0], at, example)
    return gathered.examples()


def in_name_order(examples: Examples) -> Examples:
    if all(a <= b for a, b in itertools.pairwise(example.file.name for example in examples)):
        return examples
    names = np.fromiter((example.file.name for example in examples), object, len(examples))
    return Examples(Selection(examples, np.argsort(names, kind="stable")))
