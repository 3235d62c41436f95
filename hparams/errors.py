"""The ways in which a command ends early on purpose."""

import codecs
import difflib
import re
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can mend. The message gives the cause and the fix; exit code 2."""


class OtherClasses(UserError):
    """The data's classes are not those of `data.class_names`, which the user or a run has set."""

    def __init__(self, difference: str) -> None:
        super().__init__(
            f"{difference} in data.class_names. Use data with the same classes in the same order "
            "(`tputrain convert --class_names` sets the order), or leave out --class_names."
        )
        self._difference = difference

    def of_run(self) -> UserError:
        return UserError(
            f"{self._difference} in the data that the run was trained on. Give a --data_dir with "
            "the run's classes in the same order, or train on these classes in a new --model_dir "
            "(--init_from starts from this run's weights)."
        )


class GateFailed(Exception):
    """A gate that the user asked for was not passed. The message gives the figures; exit code 3."""


class Interrupted(Exception):
    """The work stopped with its progress saved, and goes on when run again; exit code 75."""


class Failure(Exception):
    """A fault that is understood but is not the user's. No traceback; exit code 1."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`: suggests the nearest, else lists them."""
    names = list(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.6)
    advice = f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."
    return UserError(f"Unknown {kind} {name!r}. {advice}")


def not_utf8(what: str, path: str) -> UserError:
    return UserError(
        f"{what}{printable(path)} is not UTF-8, and TensorFlow takes no other paths or names. "
        "Rename it, or reach it through a link whose name is UTF-8."
    )


def from_graph(message: str) -> UserError | None:
    """The error that one of our checks raised inside TensorFlow, which escapes its text."""
    marked = re.search(r"<tputrain>(.*?)</tputrain>", message, re.DOTALL)
    if marked is None:
        return None
    raw = codecs.decode(marked[1].encode(), "unicode_escape").encode("latin-1", "replace")
    return UserError(raw.decode(errors="replace"))


def abbreviate(names: list[str], most: int = 5) -> str:
    """A list short enough for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def printable(name: str) -> str:
    """A file's name with any bytes that are not UTF-8 written as escapes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
