"""Refuses an input that can be read in several ways, and gives the command for each reading."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import shlex
from collections.abc import Iterator
from typing import Any

from hparams import urls
from hparams.errors import UserError
from tpu_utils import access, storage
from tputrain.api.base import as_list
from tputrain.api.requests import Convert

# A reading gives more values of these flags. It replaces the values of all others.
_CUMULATIVE_FLAGS = ("exclude", "no_label")


class Reading:
    """One way to read the input: a condition such as "If it is a class", and the flags for it."""

    def __init__(self, condition: str, **flags: Any) -> None:
        self.condition = condition
        self.flags = flags  # Fields of `Convert`. None drops a flag.

    def applied_to(self, request: Convert) -> Convert:
        flags = dict(self.flags)
        for name in flags.keys() & _CUMULATIVE_FLAGS:
            flags[name] = list(
                dict.fromkeys(as_list(getattr(request, name)) + as_list(flags[name]))
            )
        return dataclasses.replace(request, **flags)


class AmbiguousInput(UserError):
    """A refusal that flags can settle. The likeliest reading comes first."""

    def __init__(self, cause: str, *readings: Reading, code: str) -> None:
        super().__init__(cause, code=code)
        self.readings = readings


@contextlib.contextmanager
def offering_commands(request: Convert, note: str = "") -> Iterator[None]:
    """Adds the readings' commands to a refusal. `note` goes above them."""
    try:
        yield
    except UserError as error:
        message = str(error)
        if isinstance(error, AmbiguousInput) and error.readings:
            message = _with_commands(error, request, note)
        # The message may quote a cell of a label file, which may be a signed URL.
        error.args = (urls.redact_text(message),)
        raise


def _with_commands(error: AmbiguousInput, request: Convert, note: str) -> str:
    lines = [str(error)]
    if note:
        lines.append(note)
    if any(urls.has_secret(value) for value in as_list(request.input)):
        lines.append(f"(Put the secret parts of --input back in place of {urls.PLACEHOLDER}.)")
    # A line break in a file's name must not start a line that passes for a command.
    lines = [line.replace("\n", " ") for line in lines]
    for reading in error.readings:
        offered = reading.applied_to(request)
        if offered.overwrite:  # An offered command must not destroy anything.
            offered = dataclasses.replace(
                offered, data_dir=_unused_folder(str(offered.data_dir)), overwrite=False
            )
        lines += [reading.condition.replace("\n", " ") + ":", command(offered)]
    return "\n".join(lines)


def command(request: Convert) -> str:
    """Returns one line that a shell reads back as `request`, less the secrets in its addresses."""
    request = dataclasses.replace(request, input=[urls.redact(x) for x in as_list(request.input)])
    order = {f"--{name}": position for position, name in enumerate(request.fields())}
    flags = [flag.partition("=") for flag in request.command_line()[1:]]
    flags.sort(key=lambda flag: order.get(flag[0], len(order)))
    words = [f"{name}={_quoted(value)}" if sign else name for name, sign, value in flags]
    return " ".join(["tputrain", request.command(), *words])


def _unused_folder(folder: str) -> str:
    if storage.is_remote(folder):
        bucket, inside = access.split_url(folder)
        # Beside a bucket's top is another bucket, which may be anyone's.
        return f"{folder.partition('://')[0]}://{bucket}/{inside or 'data'}-2"
    if not folder or not storage.exists(storage.absolute(folder)):
        return folder
    stem = os.path.normpath(folder)
    if os.path.basename(stem) in (".", "..", "~"):
        stem = storage.absolute(stem)
    names = (f"{stem}-{number}" for number in itertools.count(2))
    return next(name for name in names if not os.path.lexists(storage.absolute(name)))


def _quoted(value: str) -> str:
    if value.isprintable():
        return shlex.quote(value)
    # Plain quotes would put a line break or an escape code on the terminal as it is.
    characters = []
    for byte in os.fsencode(value):
        is_plain = 32 <= byte < 127 and byte not in b"'\\"
        characters.append(chr(byte) if is_plain else f"\\x{byte:02x}")
    return f"$'{''.join(characters)}'"
