"""Runs `convert` as a user does who takes the commands that its refusals offer."""

import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from tests.conftest import tputrain
from tests.tputrain.data.converting import contents, records

MAX_REFUSALS = 5


class Followed(NamedTuple):
    outcomes: list  # Of the first command, and of each that was offered.
    offers: list[str]


def offered(outcome):
    return [line for line in outcome.err.splitlines() if line.startswith("tputrain convert ")]


def run(command):
    return tputrain(*shlex.split(command)[1:])


def follow(*arguments, choices=()):
    """Takes the first reading of each refusal, or those in `choices`, until none is offered.

    The last result is then moved to the first --data_dir.
    """
    outcomes, offers = [tputrain("convert", *arguments)], []
    remaining = iter(choices)
    while offered(outcomes[-1]):
        assert outcomes[-1].code == 2, "A command was offered after the images were written."
        assert len(offers) < MAX_REFUSALS, offers
        command = offered(outcomes[-1])[next(remaining, 0)]
        assert "--overwrite" not in command
        offers.append(command)
        outcomes.append(run(command))
    first = _data_dir(arguments)
    last = _data_dir(shlex.split(offers[-1])) if offers else first
    if last != first and outcomes[-1].code == 0:
        shutil.rmtree(first, ignore_errors=True)
        shutil.move(last, first)
    return Followed(outcomes, offers)


def each_reading(code, *arguments):
    """Expects a refusal that writes nothing. Returns the records of each command that it offers."""
    folder = _data_dir(arguments)
    before = _files(folder)
    outcome = tputrain("convert", *arguments)
    assert outcome.refusal == code, outcome.err
    assert _files(folder) == before
    found = []
    for command in offered(outcome):
        words = shlex.split(command)[2:]
        written = follow(*words).outcomes[-1].json["data_dir"]
        found.append(records(written))
        shutil.rmtree(written)
        if before is not None and _data_dir(words) == folder:
            Path(folder).mkdir()
            for name, content in before.items():
                Path(folder, name).write_bytes(content)
    return found


def _files(folder):
    return contents(folder) if Path(folder).exists() else None


def _data_dir(words):
    [folder] = [word.partition("=")[2] for word in words if word.startswith("--data_dir=")]
    return folder
