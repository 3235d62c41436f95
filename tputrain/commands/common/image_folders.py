"""Lets a use case take a folder of images as its --data_dir. Importing this loads TensorFlow.

Each block gets the settings that it came with, or, for such a folder, those of its shards."""

import contextlib
import dataclasses
import logging
import posixpath
import re
import tempfile
from collections.abc import Iterator
from typing import Any, cast

from hparams import Config, overrides, resolve
from hparams.errors import UserError
from hparams.overrides import Overrides
from hparams.resolve import Choices
from input_pipeline import manifest
from input_pipeline.pixel_range import PixelRange
from input_pipeline.sources.catalog import CONFIGURABLE, EVAL_SPLITS
from input_pipeline.split_names import split_named
from tpu_utils import access, checkpoints, storage
from tpu_utils.claim import claimed
from tpu_utils.runtime import Device
from tputrain.data.convert import photo_folder
from tputrain.data.convert.photo_folder import PhotoFolder
from training import dry_checks, engines, initial, planning
from training.run import finished
from training.run.folder import SHARDS, Run

_log = logging.getLogger(__name__)
_STAMP = re.compile(r"[0-9a-f]{12}")  # Names a conversion's folder.
_LATEST = "latest.json"  # Tells the other workers which of them the chief made.
_POOLED = "pooled"


@contextlib.contextmanager
def for_training(choices: Choices, device: Device, run: Run) -> Iterator[Choices]:
    """The shards stay with the run, so that later commands need no --data_dir."""
    access.probe(run.folder, write=False)
    resumes = run.exists() and run.has_trained()
    config = _of_run(run, choices.user) if resumes else resolve.data_config(choices)
    stored_classes = config.data.class_names if run.holds_probe() else None
    if stored_classes:  # A probe is fitted again, to whichever classes the folder has now.
        config = overrides.apply(config, {"data.class_names": choices.user.get("data.class_names")})
    if not (photos := _read(config, choices.user, run.folder)):
        yield choices
        return
    home = storage.join(run.folder, SHARDS)
    if photos.path == run.folder or f"{photos.path}/".startswith(f"{home}/"):
        raise UserError(
            f"The run would write among the images in {photos.path}. Choose another --model_dir."
        )
    device.check_reachable(model_dir=run.folder)
    planning.check_without_data(choices, run)
    origin = None if resumes else _origin(config)
    earlier_classes = origin.data.class_names if origin else stored_classes
    if earlier_classes and not config.data.class_names:
        photos = photos.numbered_after(earlier_classes)
    latest = storage.join(home, _LATEST)
    before = None
    if device.is_chief:
        access.probe(run.folder, write=True)
        with claimed(run.folder):
            before = storage.read_json(latest) if storage.exists(latest) else None
            may_extend = not resumes or _will_train(choices, run)
            _keep_with_run(photos, _scale(config), run, origin, may_extend)
    if device.hosts > 1:
        engines.for_device(device, cast(Any, None)).barrier()  # Waiting takes no data.
    if not storage.exists(latest):
        raise UserError(
            f"This worker does not see the chief's shards in {home}. Give all workers one "
            "--model_dir, in a bucket or on a shared disk."
        )
    shards = storage.join(home, storage.read_json(latest)["shards"])
    try:
        yield _with_data(choices, shards)
    except finished.FinishedRun:
        if before:  # The run stays as it was, so the new shards are the stale ones.
            storage.write_json(latest, before)
            shards = storage.join(home, before["shards"])
        raise
    finally:
        # Whatever is in the way, the next conversion clears up too.
        with contextlib.suppress(UserError):
            if device.is_chief and _stale(run, shards):
                with claimed(run.folder):
                    _remove_stale(run, shards)


@contextlib.contextmanager
def for_scoring(user: Overrides, run: Run, device: Device | None = None) -> Iterator[Overrides]:
    """Every image, labelled as the run's classes are, in shards that last as long as the block."""
    config = _of_run(run, user)
    if config.data.ds_name == "null" and "data.ds_name" not in user:
        config = overrides.apply(config, {"data.ds_name": "auto"})
    if not (photos := _read(config, user, run.folder)):
        yield user
        return
    split = _split_to_score(photos, user.get("eval.split"))
    # What the run's own data was, and which of its files it took, does not apply to these.
    reset: dict[str, Any] = {
        f"data.splits.{name}.{key}": None for name in CONFIGURABLE for key in ("files", "slice")
    }
    reset |= {"data.ds_name": config.data.ds_name}
    own = run.read().config
    user = {**user, **{key: x for key, x in reset.items() if x != overrides.get(own, key)}}
    with tempfile.TemporaryDirectory(prefix="tputrain-shards-") as shards:
        try:
            if device:
                device.check_reachable(data_dir=shards)
        except UserError:
            raise _needs_shards(photos.path, "a TPU's hosts read") from None
        chosen = photos if split == _POOLED else photos.only(split)
        chosen.convert(shards, _scale(config), split)
        yield {**user, "data.data_dir": shards, "eval.split": split}


@contextlib.contextmanager
def for_a_look(choices: Choices) -> Iterator[Choices]:
    """The shards that training would have, for as long as the block lasts."""
    config = resolve.data_config(choices)
    if not (photos := _read(config, choices.user)):
        yield choices
        return
    with tempfile.TemporaryDirectory(prefix="tputrain-shards-") as shards:
        _log.info("Converting %s as `train` would, into a temporary folder.", photos.path)
        photos.convert(shards, _scale(config))
        yield _with_data(choices, shards)


def refuse(choices: Choices) -> None:
    data = resolve.data_config(choices).data
    if photo_folder.find(data):
        raise _needs_shards(str(data.data_dir), "`preflight` and `job` take")


def _needs_shards(folder: str, who: str) -> UserError:
    return UserError(
        f"{folder} is a folder of images, and {who} shards. Run "
        f"{photo_folder.command(folder, 'gs://BUCKET/FOLDER')}, and give that --data_dir."
    )


def _of_run(run: Run, user: Overrides) -> Config:
    of_data = {name: value for name, value in user.items() if name.startswith("data.")}
    return overrides.apply(run.read().config, of_data)


def _read(config: Config, user: Overrides, model_dir: str = "") -> PhotoFolder | None:
    data = config.data
    if not (user.get("data.data_dir") and (found := photo_folder.find(data, model_dir))):
        return None
    return PhotoFolder.read(data, found, user.get("data.class_names") or ())


def _scale(config: Config) -> PixelRange | None:
    return cast(PixelRange | None, config.data.pixel_range)


def _with_data(choices: Choices, shards: str) -> Choices:
    return dataclasses.replace(choices, user={**choices.user, "data.data_dir": shards})


def _split_to_score(photos: PhotoFolder, asked: str | None) -> str:
    """By default every image, but never a `train` folder beside one for evaluation."""
    if asked in ("all", _POOLED):
        return _POOLED
    wants_usual = asked == "eval" or (asked is None and "train" in photos.splits)
    meant = EVAL_SPLITS if wants_usual else [split_named(asked or "")]
    for name in meant:
        if name in photos.splits:
            return name
    if asked is None:
        return _POOLED
    offered = ", or ".join(f"--split={name}" for name in [*sorted(photos.splits), "all"])
    raise UserError(f"{photos.path} has no {asked} folder. Give {offered} for every image.")


def _will_train(choices: Choices, run: Run) -> bool:
    """Whether a run that has begun takes new images. One that refuses them keeps its shards."""
    saved, step = run.read(), max(checkpoints.steps(run.folder))
    config = dry_checks.training_config(choices, run)
    if config.train.max_steps and config.train.max_steps <= step:
        return False
    return run.holds_probe() or finished.may_train_further(saved, config, step)


def _keep_with_run(
    photos: PhotoFolder, scale: PixelRange | None, run: Run, origin: Config | None, may_extend: bool
) -> None:
    home, stamp = storage.join(run.folder, SHARDS), photos.stamp[:12]
    path = storage.join(home, _LATEST)
    latest = storage.read_json(path) if storage.exists(path) else {"shards": stamp}
    shards = storage.join(home, name := latest["shards"])
    _remove_stale(run, shards)
    if latest.get("stamp", name) == stamp and photos.is_in(shards, scale):
        _log.info("The images in %s are unchanged. Using their shards in %s.", photos.path, shards)
    else:
        # Until this is over, the shards may be ahead of the stamp.
        storage.write_json(path, {"shards": name, "stamp": None})
        if not (may_extend and photos.extend(shards, scale)):
            if earlier := run.read().config if run.exists() else origin:
                with contextlib.suppress(UserError):  # They may have been anyone's records.
                    photos = photos.split_as(earlier.data.data_dir or "")
            # The run's shards must outlive a kill, though the images are again as at first.
            name = photos.stamp[12:24] if earlier and _uses(earlier, stamp) else stamp
            shards = storage.join(home, name)
            _log.info(
                "Converting the images in %s. Their shards are kept in %s.", photos.path, shards
            )
            storage.remove(shards)
            photos.convert(shards, scale)
    storage.write_json(path, {"shards": name, "stamp": stamp})


def _uses(config: Config, name: str) -> bool:
    return (config.data.data_dir or "").endswith(f"/{SHARDS}/{name}")


def _origin(config: Config) -> Config | None:
    """That of the run which this one starts from, if it drew its split from a folder of images."""
    with contextlib.suppress(UserError):  # Loading the weights reports it.
        if found := config.train.ft_init_ckpt and initial.run_at(config.train.ft_init_ckpt):
            origin = found[0].read().config
            shards = storage.join(
                found[0].folder, SHARDS, posixpath.basename(origin.data.data_dir or "")
            )
            written = manifest.read(shards)
            if written and (not written.settings or written.settings.shares):
                return overrides.apply(origin, {"data.data_dir": shards})
    return None


def _stale(run: Run, shards: str) -> list[str]:
    """The conversions that are neither this one nor the one that the run's config names."""
    home = storage.join(run.folder, SHARDS)
    # By name, since the run's folder may have moved, or be reached through a link.
    used = f"{shards} {run.read().config.data.data_dir if run.exists() else ''}"
    names = filter(_STAMP.fullmatch, storage.names_in(home))
    return [storage.join(home, name) for name in names if name not in used]


def _remove_stale(run: Run, shards: str) -> None:
    for folder in _stale(run, shards):
        _log.info("Removing %s, the shards of an earlier state of the images.", folder)
        storage.remove(folder)
