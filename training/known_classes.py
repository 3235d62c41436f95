"""The classes of the data that the starting weights already know, and their classifier rows."""

from __future__ import annotations

import collections
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from hparams import Config
from models.parts import CLASSIFIER_BIAS
from models.weights.pretrained import Pretrained


def rows(config: Config, weights: Pretrained) -> dict[int, int]:
    """From our classes' indexes to theirs. Unnamed classes are ours if there are as many."""
    count = config.model.num_classes
    if weights.class_names is None:
        return {index: index for index in range(count) if weights.num_classes == count}
    return matches(config.data.class_names or (), weights.class_names)


def matches(ours: Sequence[str], theirs: Sequence[str]) -> dict[int, int]:
    """By the name as written, else in any case and spacing, else as one of a class's synonyms.

    A name that fits several of their classes matches none.
    """
    if tuple(ours) == tuple(theirs):  # Even with a name twice, as ImageNet has "crane".
        return {index: index for index in range(len(ours))}
    readings: list[Callable[[str], list[str]]] = [
        lambda name: [name],
        lambda name: [_plain(name)],
        lambda name: [_plain(synonym) for synonym in name.split(",")],
    ]
    found: dict[int, set[int]] = {}
    for read in readings:
        owners = collections.defaultdict(set)
        for index, name in enumerate(theirs):
            for key in read(name):
                owners[key].add(index)
        for index, name in enumerate(ours):
            if len(keys := read(name)) == 1 and keys[0] in owners:
                found.setdefault(index, owners[keys[0]])
    return {index: min(fits) for index, fits in sorted(found.items()) if len(fits) == 1}


def filled(new: np.ndarray, weights: Pretrained, name: str, rows: dict[int, int]) -> np.ndarray:
    """A new classifier's kernel or bias, with the known classes' values."""
    known, result = weights.weights[name][..., list(rows.values())], new.copy()
    if name == CLASSIFIER_BIAS:  # Trained biases may all be far below a new one's zero.
        result[:] = known.mean()
    result[..., list(rows)] = known
    return result


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
