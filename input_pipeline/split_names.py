"""The words by which folders, files and tables name a split."""

import functools
import re

SPLITS = ("train", "validation", "test")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "validation"),
    **dict.fromkeys(("eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


@functools.lru_cache(4096)
def split_named(name: str) -> str | None:
    """The split that a name such as `Valid`, `seg_train` or `x_test` stands for."""
    splits = set(splits_mentioned(name))
    return splits.pop() if len(splits) == 1 else None


def splits_mentioned(name: str) -> list[str]:
    words = re.findall(r"t10k|[^\W\d_]+", name.lower())
    return [_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS]
