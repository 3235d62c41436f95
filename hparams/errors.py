"""Errors and warnings.

Each has a `code`, which names its cause in snake_case. Scripts and tests rely on it, so a code
never changes, while a message may be reworded. This module is in the lowest package, since every
other one uses it.
"""

import codecs
import copyreg
import difflib
import logging
import re
from collections.abc import Iterable
from typing import Any

from hparams import urls

WARNINGS = logging.getLogger("hparams.warnings")


class Error(Exception):
    """Ends a command on purpose, with one message and no traceback."""

    def __init__(self, message: str, *, code: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles without calling `__init__`, whose arguments differ from subclass to subclass."""
        return vars(copyreg)["__newobj__"], (type(self), *self.args), vars(self)


class UserError(Error):
    """A mistake that the user can fix. The message gives the cause and the fix; exit code 2."""


class OtherClasses(UserError):
    """The data's classes are not those of `data.class_names`, which the user or a run has set."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"{difference} in data.class_names. Use data with the same classes in the same order "
            "(`tputrain convert --class_names` sets the order), or leave out --class_names.",
            code="other_classes",
        )
        self._difference = difference

    def of_run(self) -> UserError:
        """The same error, worded for class names that come from a run."""
        return UserError(
            f"{self._difference} in the data that the run was trained on. Give a --data_dir with "
            "the run's classes in the same order, or train on these classes in a new --model_dir "
            "(--init_from starts from this run's weights).",
            code=self.code,
        )


class GateFailed(Error):
    """A gate that the user asked for was not passed. The message gives the figures; exit code 3."""


class Interrupted(Error):
    """The work stopped with its progress saved, and goes on when run again; exit code 75."""


class Failure(Error):
    """A fault that is understood but is not the user's. No traceback; exit code 1."""


def warn(message: str, *, code: str) -> None:
    """Prints a warning, and adds it to the command's result."""
    WARNINGS.warning("%s", urls.redact_text(message), extra={"code": code})


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`: suggests the nearest, else lists them."""
    names = list(known)
    by_lower_case = {each.lower(): each for each in names}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.6)
    if nearest:
        advice = f"Did you mean {by_lower_case[nearest[0]]}?"
    else:
        advice = f"Choose from: {', '.join(names)}."
    return UserError(f"Unknown {kind} {name!r}. {advice}", code="unknown_name")


def not_utf8(what: str, path: str) -> UserError:
    return UserError(
        f"{what}{printable(path)} is not UTF-8, and TensorFlow accepts only UTF-8 paths and names. "
        "Rename it, or reach it through a link whose name is UTF-8.",
        code="not_utf8",
    )


def graph_tags(code: str) -> tuple[str, str]:
    """What a TensorFlow assertion puts before and after its message, for `from_graph` to find."""
    return f"<tputrain:{code}>", "</tputrain>"


def from_graph(message: str) -> UserError | None:
    """The error that one of our assertions raised inside a TensorFlow graph, if it is one."""
    # The SavedModels of formats 1 to 3 have no code in their tags. They only check images.
    tagged = re.search(r"<tputrain(?::(\w+))?>(.*?)</tputrain>", message, re.DOTALL)
    if tagged is None:
        return None
    # TensorFlow writes the message's bytes with C escapes.
    raw = codecs.decode(tagged[2].encode(), "unicode_escape").encode("latin-1", "replace")
    return UserError(raw.decode(errors="replace"), code=tagged[1] or "damaged_image")


def abbreviate(names: list[str], most: int = 5) -> str:
    """A list short enough for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def printable(name: str) -> str:
    """A file's name with any bytes that are not UTF-8 written as escapes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
