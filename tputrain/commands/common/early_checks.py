"""Mistakes that show without TensorFlow, and so are refused before the seconds of its import and
the minutes of a TPU's start.

These only bring forward what the work itself would refuse, in its words. They pass over paths in a
bucket, which only TensorFlow's client can judge.
"""

import contextlib
import os

from hparams import Config, architectures, resolve
from hparams.errors import UserError
from hparams.overrides import Overrides
from hparams.resolve import Choices
from input_pipeline.sources import locate
from models import user_file
from tpu_utils import access, checkpoints, hub, storage
from tputrain.serving import versions
from tputrain.serving.formats import single_file
from training import dry_checks
from training.run import inference
from training.run.folder import Run


def check_training(choices: Choices, model_dir: str | os.PathLike = "") -> None:
    """Of a new run, or of the one in `model_dir` if that has begun."""
    run = Run(model_dir) if model_dir else None
    if run and not _is_local(run.folder):
        check_data(choices)
        return
    config = dry_checks.training_config(choices, run)
    _check_data_folder(config)
    _check_model_file(config)
    if not (run and run.has_trained()):
        check_weights(config.train.ft_init_ckpt)
    if run:
        access.probe(run.folder, write=True)


def check_data(choices: Choices) -> None:
    """Only of a folder that the user names: a run that has begun knows its own."""
    config = None
    with contextlib.suppress(UserError):  # Such a run may also supply what the recipe lacks.
        config = resolve.data_config(choices)
    if config and config.data.data_dir:
        _check_data_folder(config)


def check_run(
    model_dir: str | os.PathLike, user: Overrides, which: str | int | None, needs_data: bool
) -> None:
    """For scoring or exporting a checkpoint. A folder that the user names is always checked."""
    run = Run(model_dir)
    if not _is_local(run.folder):
        check_data(Choices(user=user))
        return
    with dry_checks.without_warnings():
        config = inference.for_inference(run, run.read(), user)
    if needs_data or "data.data_dir" in user:
        _check_data_folder(config)
    run.named_step(which)


def check_weights(location: str | None) -> None:
    if not (location and _is_local(location)):
        return
    # A checkpoint has no file of its own name, and a run that lacks one lists those that it has.
    is_checkpoint = location.endswith("/archive") or "/model.ckpt-" in location
    if not (is_checkpoint or storage.exists(location) or storage.exists(f"{location}.index")):
        raise hub.no_weights(location)


def check_export(export_dir: str) -> None:
    """Of one to be read."""
    checkpoints.check_folder_name("export_dir", export_dir)
    if _is_local(export_dir):
        versions.description(versions.newest(export_dir))


def check_destination(export_dir: str | os.PathLike, file_format: str) -> None:
    single_file.check_writable(file_format)
    if _is_local(folder := storage.absolute(export_dir)):
        versions.check_writable(folder, file_format)


def _check_data_folder(config: Config) -> None:
    if _is_local(config.data.data_dir or ""):
        locate.check_folder(config.data)


def _check_model_file(config: Config) -> None:
    if architectures.model_file(name := config.model.model_name) and _is_local(name):
        user_file.find(name)


def _is_local(path: str) -> bool:
    return not storage.is_remote(path)
