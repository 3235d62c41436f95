"""Finds the mistakes that show without TensorFlow, before the seconds of its import and the
minutes of a TPU's start.

The work itself would refuse each of them later, with the same error. Paths in a bucket are skipped
here, since only TensorFlow's client can read them.
"""

import os

from hparams import Config, architectures, resolve
from hparams.errors import UserError
from hparams.overrides import Overrides
from hparams.resolve import Choices
from input_pipeline.sources import locate
from tpu_utils import access, checkpoints, hub, model_code, storage
from tputrain.serving import versions
from tputrain.serving.formats import single_file
from training import config_checks
from training.distillation.location import check_unlabelled_folder, find_teacher
from training.run import inference
from training.run.folder import Run, run_at


def check_training(choices: Choices, model_dir: str | os.PathLike = "") -> None:
    """Checks a new run's settings, or those of the run in `model_dir` if that has begun."""
    run = Run(model_dir) if model_dir else None
    if run and not _is_local(run.folder):
        check_data(choices)
        return
    config = config_checks.training_config(choices, run)
    if not config.data.is_unlabelled:
        _check_data_folder(config)
    _check_model_file(config)
    if not (run and run.has_trained()):
        check_weights(config.train.ft_init_ckpt)
    if not (run and run.exists()):  # A run that has begun may have outlived its teacher.
        _check_teacher(config.train.teacher)
    _check_unlabelled_folder(config.data.unlabelled_dir)
    if run:
        access.check(run.folder, write=True)


def check_data(choices: Choices) -> None:
    """Checks the data folder if the user names one. A run that has begun may know its own."""
    try:
        config = resolve.data_config(choices)
    except UserError:  # Such a run may also have the settings that the recipe lacks.
        return
    if config.data.data_dir:
        _check_data_folder(config)


def check_run(
    model_dir: str | os.PathLike, user: Overrides, which: str | int | None, needs_data: bool
) -> None:
    """Checks a run whose checkpoint `which` is to be scored or exported. Its own data is checked
    only if it `needs_data`, and a --data_dir of the user's always is."""
    run = Run(model_dir)
    if not _is_local(run.folder):
        check_data(Choices(user=user))
        return
    with config_checks.without_warnings():
        config = inference.for_inference(run, run.read(), user)
    if needs_data or "data.data_dir" in user:
        _check_data_folder(config)
    run.named_step(which)  # Refuses a step that the run does not have.


def check_weights(location: str | None) -> None:
    if not (location and _is_local(location)):
        return
    # A run's checkpoint is checked when it is loaded, where the error can list the others.
    is_checkpoint = location.endswith("/archive") or "/model.ckpt-" in location
    if not (is_checkpoint or storage.exists(location) or storage.exists(f"{location}.index")):
        raise hub.no_weights(location)
    if not run_at(location):
        hub.check_format(location)


def check_export(export_dir: str) -> None:
    """Checks an export that is to be read."""
    checkpoints.check_folder_name("export_dir", export_dir)
    if _is_local(export_dir):
        versions.description(versions.newest(export_dir))


def check_destination(export_dir: str | os.PathLike, file_format: str) -> None:
    """Checks that an export in this format can be written."""
    single_file.check_writable(file_format)
    folder = storage.absolute(export_dir)
    if _is_local(folder):
        versions.check_writable(folder, file_format)


def _check_data_folder(config: Config) -> None:
    if _is_local(config.data.data_dir or ""):
        locate.check_folder(config.data)


def _check_teacher(location: str | None) -> None:
    if location and (_is_local(location) or hub.is_hub(location)):
        find_teacher(location)


def _check_unlabelled_folder(folder: str | None) -> None:
    if folder and _is_local(folder):
        check_unlabelled_folder(folder)


def _check_model_file(config: Config) -> None:
    name = config.model.model_name
    if architectures.model_file(name) and _is_local(name):
        model_code.find(name)


def _is_local(path: str) -> bool:
    return not storage.is_remote(path)
