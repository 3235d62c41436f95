"""The steps of a search that need TensorFlow, other than its commands. `Worker.call` runs them.

The search's own process imports this module to name them, so each imports TensorFlow itself.
"""

from __future__ import annotations

import dataclasses
import shutil
from typing import TYPE_CHECKING

from hparams import Config, architectures, overrides, resolve
from hparams.errors import UserError
from hparams.resolve import Choices
from input_pipeline import manifest, sources
from input_pipeline.source import Source, Split
from input_pipeline.sources import digests, identity, locate
from input_pipeline.sources.catalog import EVAL_SPLITS
from tpu_utils import checkpoints, devices, storage
from tputrain.data import files
from tputrain.model_search.candidates import Backbone, Data, Speed, Unlabelled
from training.probe.out_of_fold import OutOfFold
from training.run.folder import Run

if TYPE_CHECKING:
    from tpu_utils.runtime import Device

_CONVOLUTION_STRIDE = 32  # Of the usual networks for photos.
_SMALL_IMAGE_STRIDE = 8


def check_weights(location: str) -> None:
    """Downloads the weights, and raises if they cannot be read."""
    from training import initial

    initial.load(location)


def describe_data(choices: Choices) -> Data:
    config = resolve.data_config(choices)
    source = sources.open_source(config, eval=False)
    assert source.train is not None
    eval_splits = _eval_splits(config)
    contents = [digests.fingerprint(source, split) for split in [source.train, *eval_splits]]
    description = repr((contents, source.class_names))
    final_split = eval_splits[-1] if eval_splits else None
    return Data(
        id=identity.short_hash([description.encode()]),
        num_images=source.train.num_examples,
        image_side=source.image_side,
        is_multi_label=source.format.max_labels > 1 or bool(config.data.multiclass),
        final_split=final_split.name if final_split else None,
        num_final_images=final_split.num_examples if final_split else 0,
    )


def describe_unlabelled(folder: str) -> Unlabelled:
    written = manifest.read(folder)
    if written:
        return Unlabelled(written.shards_id, sum(shard.count for shard in written.shards))
    versions = [repr((file.name, file.size, file.modified)).encode() for file in files.walk(folder)]
    if not versions:
        raise UserError(
            f"--unlabelled_dir={folder} has no images. Name a folder of images, or leave it out.",
            code="no_images",
        )
    return Unlabelled(identity.short_hash(versions), len(versions))


def describe_backbone(choices: Choices, engine: str) -> Backbone:
    """Plans the run that `choices` ask for, and measures its model."""
    device = _connect(engine)

    from tputrain.model_search import speed
    from tputrain.serving import footprint
    from training import planning
    from training.probe import workload

    plan = planning.make(choices, device)
    config = plan.config
    _check_backbone_is_unbiased(config, plan.source)
    model_name = config.model.model_name
    is_small = config.eval_shape.short_side < 3 * _CONVOLUTION_STRIDE
    stride = _SMALL_IMAGE_STRIDE if is_small else _CONVOLUTION_STRIDE
    return Backbone(
        id=plan.weights_id or model_name,
        init_from=config.train.ft_init_ckpt,
        model_name="custom" if architectures.model_file(model_name) else model_name,
        shape=config.eval_shape,
        size_multiple=config.model.patch_size or stride,
        num_bytes=footprint.num_bytes(config),
        inference=speed.of_inference(config, device),
        input_seconds_per_image=speed.of_input(config, plan.source),
        attention_flops=workload.attention_flops(plan, device),
    )


def planned_config(choices: Choices, engine: str) -> Config:
    device = _connect(engine)

    from training import config_checks, planning

    with config_checks.without_warnings():
        return planning.make(choices, device).config


def training_speed(choices: Choices, engine: str) -> Speed:
    device = _connect(engine)

    from tputrain.model_search import speed
    from training import config_checks, planning

    with config_checks.without_warnings():
        return speed.of_training(planning.make(choices, device), device)


def size_and_latency(config: Config) -> tuple[int, float | None]:
    from tputrain.serving import footprint

    measured = footprint.measure(config)
    return measured.num_bytes, measured.latency_ms


def write_holdout(choices: Choices, folder: str) -> None:
    from tputrain.model_search import holdout

    config = resolve.data_config(choices)
    source = sources.open_source(config, eval=False)
    holdout.write(source, _eval_splits(config), config.train.seed, folder)


def predict_held_out(run: Run) -> OutOfFold:
    """Returns a holdout run's predictions for the training images that it has not seen."""
    from tputrain.model_search import holdout

    config = run.read().config
    source = sources.open_source(config, train=False)
    return holdout.predict(config, source, run.checkpoint())


def copy_winner(winner: Run, run: Run, settings: overrides.Overrides) -> None:
    """Makes `run` a copy of `winner`, with these changes to its config."""
    from training.distillation.stored import Stored

    is_same_run = run.exists() and run.read().run_id == winner.read().run_id
    if not (is_same_run and run.has_trained()):
        Stored(run).clear()
        if storage.exists(Stored(winner).folder):
            shutil.copytree(Stored(winner).folder, Stored(run).folder, dirs_exist_ok=True)
        run.replace_with(winner)
        run.write_metrics(winner.read_metrics())
    saved = run.read()
    unlabelled_dir = saved.config.data.unlabelled_dir
    if unlabelled_dir:  # If the winner converted them, their shards have been copied too.
        moved = unlabelled_dir.replace(Stored(winner).folder, Stored(run).folder)
        settings = {**settings, "data.unlabelled_dir": moved}
    run.write(dataclasses.replace(saved, config=overrides.apply(saved.config, settings)))


def remove_earlier_checkpoints(run: Run) -> None:
    """Frees the disk of all but a finished run's last checkpoint, which is its model."""
    for step in checkpoints.steps(run.folder)[:-1]:
        checkpoints.remove(run.folder, step)
    storage.remove_partial_files(run.folder)


def _connect(engine: str) -> Device:
    placement = devices.stay_off_tpu(engine)

    from tpu_utils import runtime

    return runtime.connect(placement)


def _eval_splits(config: Config) -> list[Split]:
    """Returns the split that `train` evaluates on, and then the test split if that is another."""
    splits = {}
    default = sources.open_source(config).eval
    if default:
        splits[default.name] = default
    stored = locate.find_catalog(config.data, download=False).stored_splits()
    for name in EVAL_SPLITS:
        if name in stored and name not in splits:
            of_split = overrides.apply(config, {"eval.split": name})
            split = sources.open_source(of_split, train=False).eval
            assert split is not None
            splits[name] = split
    return sorted(splits.values(), key=lambda split: split.name == "test")


def _check_backbone_is_unbiased(config: Config, source: Source) -> None:
    """Refuses a run that was trained on these images. It would win any comparison on them."""
    from training import initial

    location = config.train.ft_init_ckpt
    trained_on = initial.inherited_history(location)
    if not trained_on.changes:
        return
    assert source.train is not None
    images = digests.of_split(source, source.train)
    num_seen = 0 if images is None else int(trained_on.matches(images).sum())
    if num_seen:
        raise UserError(
            f"--init_from={location} was trained on {num_seen:,} of these training images, so it "
            "cannot be compared fairly on them. Name the weights that it started from instead.",
            code="backbone_saw_images",
        )
