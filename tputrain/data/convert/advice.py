"""Refusals and doubts that end with the corrected command."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
import logging
import os
import shlex
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from hparams import urls
from hparams.errors import UserError, warn
from tpu_utils import access, storage
from tputrain.api.base import as_list
from tputrain.api.requests import Convert

T = TypeVar("T")

_ADDED_TO = ("exclude", "no_label")  # A change gives more values of these, and replaces the others.
_MOST_TRIALS = 8
_UNDO = "\n(If images are added now, take that extension back first, or they stay as they are.)"


class Mendable(UserError):
    """A refusal that other flags would mend. `changes` are fields of `Convert`; None drops one."""

    def __init__(self, cause: str, *, code: str, **changes: Any) -> None:
        super().__init__(urls.redact_text(cause), code=code)
        self.changes = changes


class RefusalWithCommand(UserError):
    """A refusal whose message ends with the corrected command."""


@dataclasses.dataclass
class _Offer:
    request: Convert  # With every change so far.
    note: str = ""
    is_changed: bool = False
    held: list[Mendable] | None = None  # Doubts that are not to be told yet.

    def change(self, changes: dict[str, Any]) -> None:
        self.request = _changed(self.request, changes)
        self.is_changed |= bool(changes)


_offer: contextvars.ContextVar[_Offer] = contextvars.ContextVar("offer")


@contextlib.contextmanager
def offering(request: Convert, note: str = "") -> Iterator[None]:
    """Within it, doubts and `Mendable` refusals end with `request`, as all so far correct it. Where
    that is not the user's own command, a `note` above it explains."""
    token = _offer.set(offer := _Offer(request, f"\n{note}" if note else ""))
    try:
        yield
    except Mendable as refusal:
        offer.change(refusal.changes)
        if not offer.is_changed:
            raise UserError(str(refusal), code=refusal.code) from refusal
        corrected = offer.request
        if corrected.overwrite:
            corrected = _into_new_folder(corrected, is_taken=False)
        message = f"{refusal}{offer.note}\n{_ready_to_run(corrected)}"
        raise RefusalWithCommand(message, code=refusal.code) from refusal
    except UserError as error:
        error.args = (urls.redact_text(str(error)),)  # It may quote a cell of a label file.
        raise
    finally:
        _offer.reset(token)


def doubt(cause: str, *, code: str, **changes: Any) -> None:
    """Warns of a reading that may be wrong. `changes` give the other reading."""
    offer, cause = _offer.get(None), urls.redact_text(cause)
    if offer and offer.held is not None:
        offer.held.append(Mendable(cause, code=code, **changes))
    elif offer and changes:
        offer.change(changes)
        asked = offer.request
        # By the time that anyone reads this, --data_dir holds the doubted reading.
        is_written = not (asked.dry_run or asked.extend or offer.note)
        corrected = asked
        if is_written or asked.overwrite:
            corrected = _into_new_folder(asked, is_taken=is_written)
        undo = _UNDO * (asked.extend and not asked.dry_run)
        warn(f"{cause}{undo}{offer.note}\n{_ready_to_run(corrected)}", code=code)
    else:
        warn(cause, code=code)


def in_one_step(read: Callable[[Convert], T], request: Convert) -> T:
    """Gives `read(request)`. Before it offers a command it tries it, and corrects that too."""
    result, found = _held(read, request)
    corrections = list(_corrections(read, request, found))
    changes: dict[str, Any] = {}
    for name, value in (change for one in corrections for change in one.changes.items()):
        changes[name] = _joined(name, changes.get(name), value)
    notes = [(str(one), one.code) for one in found if not one.changes]
    if len(corrections) > 1:
        for one in corrections:
            notes.append((" ".join([str(one), *_flags(Convert(**one.changes))]), one.code))
        ending = "\nAll of this in one command:"
    else:
        notes += [(str(one), one.code) for one in corrections]
        ending = ""
    if isinstance(result, Mendable):
        cause = "\n".join(text for text, _ in notes) + ending
        raise Mendable(cause, code=result.code, **changes)
    # Each doubt is a warning with its own code. The one command comes after the last of them.
    for text, code in notes[:-1]:
        doubt(text, code=code)
    if notes:
        text, code = notes[-1]
        doubt(text + ending, code=code, **changes)
    return result


def _corrections(
    read: Callable[[Convert], object], request: Convert, found: list[Mendable]
) -> Iterator[Mendable]:
    """One at a time, since each may settle the doubts that follow it."""
    for _ in range(_MOST_TRIALS):
        if not (found := [one for one in found if _changed(request, one.changes) != request]):
            return
        yield found[0]
        request = _changed(request, found[0].changes)
        try:
            with quietly():
                found = _held(read, request)[1]
        except UserError:  # No flag mends it, and the corrected command will say so.
            yield from found[1:]
            return


@contextlib.contextmanager
def quietly() -> Iterator[list[Mendable]]:
    """For a reading that is only tried. Gives its doubts."""
    doubts: list[Mendable] = []
    level, token = logging.root.manager.disable, _offer.set(_Offer(Convert(), held=doubts))
    logging.disable(logging.WARNING)
    try:
        yield doubts
    finally:
        logging.disable(level)
        _offer.reset(token)


def _into_new_folder(request: Convert, is_taken: bool) -> Convert:
    """An offered command is a guess, so it must not replace what --data_dir holds."""
    folder = str(request.data_dir)
    if storage.is_remote(folder):
        bucket, inside = access.split_url(folder)
        # Beside a bucket's top is another bucket, which may be anyone's.
        folder = f"{folder.partition('://')[0]}://{bucket}/{inside or 'data'}-2"
    elif folder and (is_taken or storage.exists(storage.absolute(folder))):
        stem = os.path.normpath(folder)
        if os.path.basename(stem) in (".", "..", "~"):
            stem = storage.absolute(stem)
        names = (f"{stem}-{number}" for number in itertools.count(2))
        folder = next(name for name in names if not os.path.lexists(storage.absolute(name)))
    return dataclasses.replace(request, data_dir=folder, overwrite=False)


def _ready_to_run(request: Convert) -> str:
    """The command, under a line that explains its placeholders, if it has any."""
    if any(urls.has_secret(value) for value in as_list(request.input)):
        note = f"(Put the secret parts of --input back in place of {urls.PLACEHOLDER}.)"
        return f"{note}\n{command(request)}"
    return command(request)


def command(request: Convert) -> str:
    """One line that a shell reads back as `request`, whatever the names in it hold. Only
    the secrets in its addresses are left out."""
    request = dataclasses.replace(request, input=[urls.redact(x) for x in as_list(request.input)])
    return " ".join(["tputrain", request.command(), *_flags(request)])


def _flags(request: Convert) -> list[str]:
    order = {f"--{name}": at for at, name in enumerate(request.fields())}
    parts = [flag.partition("=") for flag in request.command_line()[1:]]
    parts.sort(key=lambda part: order.get(part[0], len(order)))
    return [flag + sign + _quoted(value) if sign else flag for flag, sign, value in parts]


def _held(read: Callable[[Convert], T], request: Convert) -> tuple[T | Mendable, list[Mendable]]:
    """Returns the reading or its refusal, and a list of the doubts and that refusal."""
    found: list[Mendable] = []
    token = _offer.set(_Offer(request, held=found))
    try:
        return read(request), found
    except Mendable as refusal:
        return refusal, [*found, refusal]
    except UserError as error:
        if not any(one.changes for one in found):
            raise
        # What was doubted is the likely cause.
        wrapped = Mendable(str(error), code=error.code)
        return wrapped, [wrapped, *found]
    finally:
        _offer.reset(token)


def _changed(request: Convert, changes: dict[str, Any]) -> Convert:
    values = {name: _joined(name, getattr(request, name), new) for name, new in changes.items()}
    return dataclasses.replace(request, **values)


def _joined(name: str, old: Any, new: Any) -> Any:
    return list(dict.fromkeys(as_list(old) + as_list(new))) if name in _ADDED_TO else new


def _quoted(value: str) -> str:
    if value.isprintable():
        return shlex.quote(value)
    # Plain quotes would put a line break or an escape code on the terminal as it is.
    kept = (
        chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(value)
    )
    return f"$'{''.join(kept)}'"
