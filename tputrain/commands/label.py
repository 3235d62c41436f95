"""`tputrain label`: a page on which a person labels images, and reviews their labels."""

import contextlib
import dataclasses
import logging
import posixpath
import shlex
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from hparams import resolve
from hparams.errors import UserError, printable
from tpu_utils import access, devices, guards, storage
from tputrain.api.base import as_list
from tputrain.api.requests import Convert, Label, OnDevice, Train
from tputrain.api.results import Labelling, NextStep
from tputrain.commands.common import early_checks, settings, sockets
from tputrain.commands.common.flag_checks import required, warn_unused

if TYPE_CHECKING:
    from tputrain.data.label.session import Session

_log = logging.getLogger(__name__)


class _StoppedError(Exception):
    """The person has finished before every image was embedded."""


def run(request: Label) -> Labelling:
    folder = storage.absolute(required(request, "data_dir"))
    required(request, "init_from")
    if not storage.is_folder(folder):
        raise UserError(f"There is no folder {folder}. Check --data_dir.", code="no_such_file")
    placement = settings.place(request.copy_as(OnDevice))
    choices = resolve.Choices(user=settings.user_overrides(request))
    early_checks.check_weights(choices.user["train.ft_init_ckpt"])

    from tputrain.data.convert.corrections import FILE_NAME
    from tputrain.data.label import server

    own_path = storage.join(folder, FILE_NAME)
    path = storage.absolute(request.corrections or own_path)
    steps = _next_steps(request, is_in_folder=path == own_path)
    if request.next:
        warn_unused(request, "port")
        session = _open_session(request, choices, path)
        _embed(session, choices, placement, check=lambda: None)
        files = [session.photos.files[image] for image in session.next_images(request.next)]
        return dataclasses.replace(_result(session, path, steps), files=files)

    from tputrain.data.label.tabs import Tabs

    _check_writable(path)
    with sockets.listen(server.ADDRESS, request.port) as listener:
        session = _open_session(request, choices, path)
        tabs = Tabs(session, path, [step.command for step in steps])
        with (
            guards.stop_requests() as stop,
            server.serving(listener, session.photos, tabs, stop) as url,
        ):
            _log.info("Label the images at %s. Ctrl-C stops; each answer is saved at once.", url)
            server.show(url)
            with contextlib.suppress(_StoppedError):
                _embed(session, choices, placement, check=lambda: _raise_if_set(stop))
            stop.wait()
    with session.lock:
        return _result(session, path, steps)


def _check_writable(path: str) -> None:
    advice = "Name a local file for the answers with --corrections=FILE."
    if storage.is_remote(path) or storage.is_folder(path):
        raise UserError(f"Answers cannot be kept in {path}. {advice}", code="not_writable")
    try:
        access.check(path.rpartition("/")[0] or "/", write=True)
    except UserError as error:
        raise UserError(f"{path} cannot be written. {advice}", code=error.code) from error


def _open_session(request: Label, choices: resolve.Choices, path: str) -> "Session":
    from tputrain.data.convert.photo_folder import as_flag
    from tputrain.data.label import photos
    from tputrain.data.label.answers import AnswersFile
    from tputrain.data.label.session import Session

    data = resolve.data_config(choices).data
    reading = Convert(
        input=str(data.data_dir),
        corrections=path if storage.exists(path) else None,
        encoding=data.encoding,
        pixel_range=as_flag(data.pixel_range),
        bands=as_flag(data.bands),
    )
    names = [name for text in as_list(request.classes) for name in text.split(",") if name.strip()]
    found = photos.read(reading, names)
    return Session(found, AnswersFile(path, found, data.encoding), request.multi_label)


def _embed(
    session: "Session",
    choices: resolve.Choices,
    placement: devices.Placement,
    check: Callable[[], None],
) -> None:
    device = settings.connect(placement)
    from tputrain.data.label import embedding  # This loads TensorFlow.

    embedding.fill(session, choices, device, check)


def _raise_if_set(stop: threading.Event) -> None:
    if stop.is_set():
        raise _StoppedError


def _next_steps(request: Label, is_in_folder: bool) -> list[NextStep]:
    """The folders that they write are named after the images', so no other run is replaced."""
    name = posixpath.basename(storage.absolute(request.data_dir).rstrip("/"))
    training = request.copy_as(
        Train, dataset_cfg="probe", model_dir=f"{name}-run", export_dir=f"{name}-export"
    )
    requests: dict[str, Convert | Train] = {"Train on the answers": training}
    if not is_in_folder:
        data_dir = f"{name}-data"
        requests = {
            "Convert the images with their answers": request.copy_as(
                Convert, input=request.data_dir, data_dir=data_dir, multi_label=None
            ),
            "Train on them": dataclasses.replace(training, data_dir=data_dir),
        }
    return [
        NextStep(description=description, command=shlex.join(["tputrain", *each.command_line()]))
        for description, each in requests.items()
    ]


def _result(session: "Session", path: str, steps: list[NextStep]) -> Labelling:
    score = session.score()
    return Labelling(
        corrections=path,
        classes=session.counts(),
        num_decided=session.num_decided_now,
        num_labelled=session.num_labelled,
        num_unlabelled=session.num_unlabelled,
        num_scored=score.num_images,
        accuracy=score.accuracy,
        accuracy_interval=score.interval,
        next_steps=steps,
    )


def describe(result: Labelling) -> str:
    if result.files is not None:
        return "\n".join(map(printable, result.files))
    counts = ", ".join(f"{printable(name)} {count:,}" for name, count in result.classes.items())
    lines = [
        f"Saved {result.num_decided:,} answer(s) in {result.corrections}.",
        f"Labelled: {result.num_labelled:,} ({counts}). Unlabelled: {result.num_unlabelled:,}.",
    ]
    if result.accuracy is not None and result.accuracy_interval:
        low, high = result.accuracy_interval
        lines.append(
            f"Accuracy: {result.accuracy:.0%} (95% interval {low:.0%} to {high:.0%}), on "
            f"{result.num_scored:,} random images."
        )
    if result.num_labelled:
        for step in result.next_steps:
            lines += [f"{step.description}:", f"  {step.command}"]
    return "\n".join(lines)
