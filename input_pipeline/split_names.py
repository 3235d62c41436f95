"""Recognises train, validation and test in the names of folders, files and table columns."""

import functools
import re

SPLITS = ("train", "validation", "test")
_SPLIT_BY_WORD = {
    "train": "train",
    "training": "train",
    "trn": "train",
    "val": "validation",
    "valid": "validation",
    "validate": "validation",
    "validation": "validation",
    "dev": "validation",
    "eval": "validation",
    "evaluation": "validation",
    "test": "test",
    "testing": "test",
    "t10k": "test",  # MNIST's test files.
}


@functools.lru_cache(4096)
def split_named(name: str) -> str | None:
    """Returns the split that a name such as `Valid`, `seg_train` or `x_test` stands for.

    Returns None if the name mentions no split, or more than one.
    """
    splits = set(splits_mentioned(name))
    return splits.pop() if len(splits) == 1 else None


def splits_mentioned(name: str) -> list[str]:
    """Returns the split of each word in the name that stands for one, in order."""
    words = re.findall(r"t10k|[^\W\d_]+", name.lower())  # Runs of letters.
    return [_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD]
