"""Lets a command take a folder of images as its --data_dir. Importing this loads TensorFlow.

Each context manager yields the settings that it was given. If they name a folder of images, it
converts that first, and the settings that it yields name the shards instead.
"""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Iterator
from typing import Any, cast

from hparams import Config, overrides, resolve
from hparams.errors import UserError
from hparams.overrides import Overrides
from hparams.resolve import Choices
from input_pipeline.sources.catalog import CONFIGURABLE, EVAL_SPLITS
from input_pipeline.split_names import split_named
from tpu_utils import access, checkpoints, storage
from tpu_utils.claim import claimed
from tpu_utils.runtime import Device
from tputrain.commands.common.run_shards import RunShards, ShardsState
from tputrain.data.convert import photo_folder
from tputrain.data.convert.photo_folder import PhotoFolder
from training import config_checks, engines, planning
from training.run import finished
from training.run.folder import Run, run_at

_log = logging.getLogger(__name__)
_POOLED = "pooled"  # The name of the split that has every image of a folder.


@contextlib.contextmanager
def for_training(choices: Choices, device: Device, run: Run) -> Iterator[Choices]:
    """Converts into the run's folder, so that later commands need no --data_dir."""
    access.check(run.folder, write=False)
    resumes = run.exists() and run.has_trained()
    if resumes:
        config = _with_data_overrides(run.read().config, choices.user)
    else:
        config = resolve.data_config(choices)
    earlier_classes = None
    if run.holds_probe():  # It is fitted again, to whichever classes the folder has now.
        earlier_classes = config.data.class_names
        config = overrides.apply(config, {"data.class_names": choices.user.get("data.class_names")})
    photos = _read_images(config, choices.user, run.folder)
    if photos is None:
        yield choices
        return

    shards = RunShards(run)
    _check_apart(photos, run)
    device.check_reachable(model_dir=run.folder)
    planning.check_without_data(choices, run)
    parent = None if resumes else _parent_config(config)
    if parent:
        earlier_classes = parent.data.class_names
    if earlier_classes and not config.data.class_names:
        photos = photos.numbered_after(earlier_classes)

    before = None
    if device.is_chief:
        access.check(run.folder, write=True)
        with claimed(run.folder):
            before = shards.state() if resumes else None
            may_extend = not resumes or _will_train(choices, run)
            shards.update(photos, _earlier_data_dir(run, parent), may_extend)
    state_to_restore = None
    try:
        yield _with_data_dir(choices, _wait_for_chief(shards, device))
    except UserError:
        state_to_restore = before  # A refusal leaves the run as it was.
        raise
    finally:
        if device.is_chief:
            _clean_up(run, shards, state_to_restore)


def for_search(user: Overrides, run: Run) -> Overrides:
    """Converts into the run's folder, once for all candidates. The caller holds the run's lock."""
    photos = _read_images(resolve.data_config(Choices(user=user)), user, run.folder)
    if photos is None:
        return user
    _check_apart(photos, run)
    shards = RunShards(run)
    shards.update(photos, _earlier_data_dir(run, parent=None), may_extend=True)
    latest = shards.read_latest()
    assert latest is not None
    return {**user, "data.data_dir": storage.join(shards.folder, latest["shards"])}


def for_scoring(
    user: Overrides, run: Run, device: Device | None = None
) -> contextlib.AbstractContextManager[Overrides]:
    """Converts the images to score into a temporary folder, with the run's class ids."""
    return for_model(user, run.read().config, run.folder, device)


@contextlib.contextmanager
def for_model(
    user: Overrides, stored: Config, model_dir: str, device: Device | None = None
) -> Iterator[Overrides]:
    """Like `for_scoring`, for a model's config. Images inside `model_dir` are left out."""
    config = _with_data_overrides(stored, user)
    if config.data.ds_name == "null" and "data.ds_name" not in user:
        config = overrides.apply(config, {"data.ds_name": "auto"})
    photos = _read_images(config, user, model_dir, is_scored=True)
    if photos is None:
        yield user
        return

    split = _split_to_score(photos, user.get("eval.split"))
    with tempfile.TemporaryDirectory(prefix="tputrain-shards-") as shards:
        if device:
            try:
                device.check_reachable(data_dir=shards)
            except UserError:
                raise _needs_shards(photos.path, "a TPU's hosts read") from None
        photos.write_for_scoring(shards, split, only_its_folder=split != _POOLED)
        of_shards = {"data.data_dir": shards, "eval.split": split}
        yield {**user, **_without_file_selection(stored, config), **of_shards}


@contextlib.contextmanager
def for_inspection(choices: Choices) -> Iterator[Choices]:
    """Converts as `train` would, but into a temporary folder."""
    config = resolve.data_config(choices)
    photos = _read_images(config, choices.user)
    if photos is None:
        yield choices
        return
    with tempfile.TemporaryDirectory(prefix="tputrain-shards-") as shards:
        _log.info("Converting %s as `train` would, into a temporary folder.", photos.path)
        photos.write(photos.plan(), shards)
        yield _with_data_dir(choices, shards)


def refuse(choices: Choices, who_takes: str) -> None:
    """Raises if --data_dir is a folder of images, for commands that take only shards."""
    data = resolve.data_config(choices).data
    if photo_folder.is_one(data):
        raise _needs_shards(str(data.data_dir), who_takes)


def _needs_shards(folder: str, who_takes: str) -> UserError:
    return UserError(
        f"{folder} is a folder of images, and {who_takes} shards. Run "
        f"{photo_folder.command(folder, 'gs://BUCKET/FOLDER')}, and give that --data_dir.",
        code="needs_shards",
    )


def _check_apart(photos: PhotoFolder, run: Run) -> None:
    if photos.path == run.folder or RunShards(run).holds(f"{photos.path}/"):
        raise UserError(
            f"The run would write among the images in {photos.path}. Choose another --model_dir.",
            code="output_inside_input",
        )


def _read_images(
    config: Config, user: Overrides, model_dir: str = "", is_scored: bool = False
) -> PhotoFolder | None:
    """Returns the images in --data_dir, or None if that is not a folder of images."""
    if not user.get("data.data_dir") or not photo_folder.is_one(config.data, model_dir):
        return None
    return PhotoFolder.read(config.data, user.get("data.class_names") or (), model_dir, is_scored)


def _with_data_overrides(stored: Config, user: Overrides) -> Config:
    """Returns a run's config with the user's data overrides applied."""
    of_data = {name: value for name, value in user.items() if name.startswith("data.")}
    return overrides.apply(stored, of_data)


def _with_data_dir(choices: Choices, shards: str) -> Choices:
    return dataclasses.replace(choices, user={**choices.user, "data.data_dir": shards})


def _without_file_selection(stored: Config, config: Config) -> Overrides:
    """Returns overrides that clear the run's file selection, which would not fit other data."""
    wanted: dict[str, Any] = {"data.ds_name": config.data.ds_name}
    for split in CONFIGURABLE:
        wanted[f"data.splits.{split}.files"] = None
        wanted[f"data.splits.{split}.slice"] = None
    return {name: value for name, value in wanted.items() if value != overrides.get(stored, name)}


def _split_to_score(photos: PhotoFolder, asked: str | None) -> str:
    """By default every image is scored, unless there is a `train` folder beside a folder for
    validation or test. Then only that folder is."""
    if asked in ("all", _POOLED):
        return _POOLED
    wants_default = asked == "eval" or (asked is None and "train" in photos.splits)
    candidates = EVAL_SPLITS if wants_default else [split_named(asked or "")]
    for name in candidates:
        if name in photos.splits:
            return name
    if asked is None:
        return _POOLED
    offered = ", or ".join(f"--split={name}" for name in [*sorted(photos.splits), "all"])
    raise UserError(
        f"{photos.path} has no {asked} folder. Give {offered} for every image.",
        code="no_such_split",
    )


def _will_train(choices: Choices, run: Run) -> bool:
    """Whether a run that has begun will train on new images, rather than refuse them."""
    step = max(checkpoints.steps(run.folder))
    config = config_checks.training_config(choices, run)
    if config.train.max_steps and config.train.max_steps <= step:
        return False
    return run.holds_probe() or finished.may_train_further(run.read(), config, step)


def _wait_for_chief(shards: RunShards, device: Device) -> str:
    """Returns the folder of the conversion that the chief has made."""
    if device.hosts > 1:
        engines.for_device(device, cast(Any, None)).barrier()  # A barrier needs no data source.
    latest = shards.read_latest()
    if latest is None:
        raise UserError(
            f"This worker does not see the chief's shards in {shards.folder}. Give all workers one "
            "--model_dir, in a bucket or on a shared disk.",
            code="model_dir_not_shared",
        )
    return storage.join(shards.folder, latest["shards"])


def _clean_up(run: Run, shards: RunShards, state_to_restore: ShardsState | None) -> None:
    """Removes the conversions that the run does not need."""
    if state_to_restore is None and not shards.unused():
        return
    try:
        with claimed(run.folder):
            if state_to_restore:
                shards.restore(state_to_restore)
            shards.remove_unused()
    except UserError as error:
        # Another command has the run by now. It may need these shards, and cleans up in its turn.
        if error.code != "folder_in_use":
            raise


def _parent_config(config: Config) -> Config | None:
    """Returns the config of --init_from's run or else the teacher's, if it had an image folder."""
    for name in (config.train.ft_init_ckpt, config.train.teacher):
        location = run_at(name) if name else None
        if location is None:
            continue
        parent, _ = location
        parent_config = parent.read().config
        if RunShards(parent).holds(parent_config.data.data_dir):
            return parent_config
    return None


def _earlier_data_dir(run: Run, parent: Config | None) -> str | None:
    """Returns the data whose splits and decisions the run keeps.

    A new run takes over its parent's, so that it is not scored on the parent's training images.
    """
    if parent:
        return parent.data.data_dir
    return run.read().config.data.data_dir if run.exists() else None
