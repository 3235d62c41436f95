"""Runs `convert` as a user does who takes the advice in its messages."""

import shlex
import shutil
from typing import NamedTuple

from tests.conftest import tputrain


class Followed(NamedTuple):
    outcomes: list  # Of the first command, and of each that was offered.
    offers: list[str]


def offered(outcome):
    return [line for line in outcome.err.splitlines() if line.startswith("tputrain convert ")]


def follow(*arguments):
    """Until a command offers no other. The last result is then moved to the first --data_dir."""
    outcomes, offers = [tputrain("convert", *arguments)], []
    while commands := offered(outcomes[-1]):
        assert len(offers) < 3, offers
        assert "--overwrite" not in commands[-1]
        offers.append(commands[-1])
        outcomes.append(tputrain(*shlex.split(commands[-1])[1:]))
    first = _data_dir(arguments)
    last = _data_dir(shlex.split(offers[-1])) if offers else first
    if last != first and outcomes[-1].code == 0:
        shutil.rmtree(first, ignore_errors=True)
        shutil.move(last, first)
    return Followed(outcomes, offers)


def _data_dir(words):
    [folder] = [word.partition("=")[2] for word in words if word.startswith("--data_dir=")]
    return folder
