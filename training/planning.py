"""Settles a run's config and data before anything is written, so that a mistake costs nothing."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np

from hparams import Config, architectures, overrides, resolve, validate
from hparams.config import PROBE_STEP
from hparams.errors import UserError
from hparams.facts import Facts
from hparams.overrides import Overrides
from hparams.resolve import Choices
from input_pipeline import manifest, sources
from input_pipeline.source import Source
from models import registry, user_trial
from models.weights.pretrained import Pretrained
from tpu_utils import access, checkpoints
from tpu_utils.runtime import Device
from training import data_checks, device_settings, dry_checks, initial
from training.plan import Plan, Work, weights_id
from training.run import finished, resuming
from training.run.folder import Run, Saved

_log = logging.getLogger(__name__)


def make(choices: Choices, device: Device, run: Run | None = None, download: bool = True) -> Plan:
    """The plan of a new run, or of `run` if that has begun."""
    if run:
        access.probe(run.folder, write=False)
    if run and run.holds_probe():
        return _probe_again(choices, device, run, download)
    if run and run.has_trained():
        return _resumed(choices, device, run, download)
    if run and run.exists():
        run.read()  # Refuses another program's config.yaml.
        if checkpoints.steps(run.archive.folder):  # They would pass for the new run's.
            raise UserError(
                f"{run.folder} has lost its checkpoints, but for the best ones in archive/. Choose "
                f"a new --model_dir; --init_from={run.folder} starts from this run's model.",
                code="lost_checkpoints",
            )
    return _new(choices, device, download)


def check_without_data(choices: Choices, run: Run) -> None:
    """Finds those of `make`'s mistakes that need no data. `make` will say all else."""
    train = dry_checks.training_config(choices, run).train
    if train.ft_init_ckpt and not run.has_trained():
        with dry_checks.without_warnings():
            initial.load(train.ft_init_ckpt, train.ft_init_ema)


def _new(choices: Choices, device: Device, download: bool) -> Plan:
    data_config = resolve.data_config(choices)
    source = sources.open_source(data_config, download=download)
    weights = _starting_weights(data_config)
    if weights:
        choices = dataclasses.replace(choices, pretrained=_brought_by(weights, choices.user))
    config = resolve.resolve(choices, _facts(source, device, weights))
    if architectures.model_file(config.model.model_name):
        config = _suited_to_users_model(config, choices)
    plan = Plan(config, source, choices.recipe, weights)
    data_checks.check(plan, device.hosts)
    return plan


def _brought_by(weights: Pretrained, user: Overrides) -> Overrides:
    """A user's model file takes the place of the one that the weights were trained with, so that
    it can freeze other layers, say. The weights must still fit."""
    asked = user.get("model.model_name", "")
    theirs = weights.overrides["model.model_name"]
    if architectures.model_file(asked) and architectures.model_file(theirs):
        return {**weights.overrides, "model.model_name": asked}
    return weights.overrides


def _suited_to_users_model(config: Config, choices: Choices) -> Config:
    name = config.model.model_name
    with dry_checks.without_warnings():
        model = registry.build_model(device_settings.portable(config).model, config.eval.isize)
    adding = user_trial.layers_that_add_losses(model) if config.train.probe != "only" else []
    if adding:
        raise UserError(
            f"{name} adds a term to the loss in its {adding[0]} layer, and tputrain would train "
            "without that term. Remove the add_loss call or the weight's regularizer; "
            "train.weight_decay penalises large weights.",
            code="model_adds_loss",
        )
    is_settled = "model.normalization" in {**choices.pretrained, **choices.user}
    if is_settled or not user_trial.takes_grey_levels(model):
        return config
    _log.info("%s scales its own input, so it gets 0 to 255: model.normalization=none.", name)
    return overrides.apply(config, {"model.normalization": "none"})


def _resumed(choices: Choices, device: Device, run: Run, download: bool) -> Plan:
    saved, config = run.read(), resuming.resumed(run, choices).config
    source = sources.open_source(config, download=download)
    config = validate.checked(config, _facts(source, device), choices.user)
    plan = Plan(config, source, saved.recipe)
    with dry_checks.without_warnings():  # The trainer names any damaged checkpoints.
        step = checkpoints.step_of(run.checkpoint("last"))
    if step < plan.last_step and finished.may_train_further(saved, config, step):
        _log_changes(saved.config, config, choices)
        return plan
    plan = dataclasses.replace(plan, weights=_weights_to_compare(choices, saved))
    differences = finished.differences(run, saved, plan, step)
    if step < plan.last_step and not differences:
        differences = ["the number of training images"]
    if differences:
        raise finished.FinishedRun(
            f"{run.folder} is at step {step:,}, where this command's training would end, so it "
            f"would learn nothing of what has changed: {'; '.join(differences)}. Raise --epochs to "
            "train it further, or go on from it in a new --model_dir, with --init_from.",
            code="finished_run",
        )
    if finished.may_have_other_labels(run, saved, plan, step):
        raise finished.FinishedRun(
            f"{run.folder} has finished, and an earlier release kept no record of its labels, so "
            "they may have changed. `tputrain eval` and `tputrain export` take it as it is. To "
            "train on, raise --epochs, or go on from it in a new --model_dir, with --init_from.",
            code="finished_run_unknown_labels",
        )
    return dataclasses.replace(plan, work=Work.NOTHING)


def _probe_again(choices: Choices, device: Device, run: Run, download: bool) -> Plan:
    """Settings that the command leaves out keep their stored values, unless it has new weights
    or a changed model file, whose architecture and preprocessing may be others."""
    saved, config = run.read(), resuming.resumed(run, choices).config
    weights = _weights_to_compare(choices, saved)
    if weights and saved.weights_id:
        has_other_weights = weights_id(weights) != saved.weights_id
    else:
        has_other_weights = resuming.names_other_weights(choices, saved)
    # The run of --init_from may have been trained again, from other code.
    brought = weights.overrides if weights else {}
    if has_other_weights or resuming.names_other_code(run, saved, {**brought, **choices.user}):
        user = {"data.data_dir": saved.config.data.data_dir, **choices.user}
        user.setdefault("train.ft_init_ckpt", saved.config.train.ft_init_ckpt)
        plan = _new(dataclasses.replace(choices, user=user), device, download)
        _log.info("Fitting the probe again, with other weights or another model file.")
        return dataclasses.replace(plan, work=Work.REPLACE_PROBE)

    config = _without_stored_classes(config, choices.user)
    source = sources.open_source(config, download=download)
    facts = _facts(source, device)
    config = validate.checked(_with_classes(config, facts, choices.user), facts, choices.user)
    plan = Plan(config, source, saved.recipe, weights)
    differences = finished.differences(run, saved, plan, PROBE_STEP)
    if differences:
        _log.info("Fitting the probe again, since these have changed: %s.", "; ".join(differences))
    elif saved.data_set_id_at(PROBE_STEP) is None:
        _log.info("Fitting the probe again, since it has no record of its labels.")
    elif architectures.model_file(config.model.model_name):
        _log.info("Fitting the probe again, since the model's file may bring other weights.")
    else:
        return dataclasses.replace(plan, work=Work.NOTHING)
    weights = weights or _starting_weights(config)
    return dataclasses.replace(plan, weights=weights, work=Work.REPLACE_PROBE)


def _starting_weights(config: Config) -> Pretrained | None:
    if not config.train.ft_init_ckpt:
        return None
    return initial.load(config.train.ft_init_ckpt, config.train.ft_init_ema)


def _weights_to_compare(choices: Choices, saved: Saved) -> Pretrained | None:
    """Those that the command names, to tell whether the run started from them."""
    location = choices.user.get("train.ft_init_ckpt")
    if not location:
        return None
    prefer_ema = choices.user.get("train.ft_init_ema", saved.config.train.ft_init_ema)
    try:
        return initial.load(location, prefer_ema)
    except UserError:
        if resuming.names_other_weights(choices, saved):
            raise
        return None  # A run outlives the weights that it started from.


def _without_stored_classes(config: Config, user: Overrides) -> Config:
    """A probe takes the data's classes anew, where the data names them."""
    written = manifest.read(config.data.data_dir) if config.data.data_dir else None
    numbers = [str(index) for index in range(config.model.num_classes)]
    unset = []
    if written and written.class_names != numbers:
        unset += ["data.class_names", "data.num_classes"]
    if not config.data.multiclass:  # True stays: it may have been chosen for single labels.
        unset.append("data.multiclass")
    return overrides.apply(config, {name: user.get(name) for name in unset})


def _with_classes(config: Config, facts: Facts, user: Overrides) -> Config:
    of_data = dict(resolve.of_data(facts, config))
    if facts.multi_label and not config.data.multiclass and "train.loss_type" not in user:
        of_data["train.loss_type"] = "custom"
    return overrides.apply(config, of_data)


def _log_changes(before: Config, after: Config, choices: Choices) -> None:
    for name in sorted({*choices.user, "train.lr_base"} - {"train.max_steps"}):
        old, new = overrides.get(before, name), overrides.get(after, name)
        if old != new:
            _log.info("Changing %s from %s to %s.", name, old, new)


def _facts(source: Source, device: Device, weights: Pretrained | None = None) -> Facts:
    assert source.train is not None
    kernels = [each for each in weights.weights.values() if each.ndim == 4] if weights else []
    return Facts(
        num_images=source.train.num_examples,
        image_side=source.image_side,
        class_names=source.class_names,
        multi_label=source.format.max_labels > 1,
        device=device.kind,
        replicas=device.replicas,
        num_eval_images=source.eval.num_examples if source.eval else 0,
        pixel_range=source.pixel_range,
        kernel_rms=float(np.median([np.sqrt(np.mean(each**2)) for each in kernels] or 0)),
        host_mb=device.host_mb,
    )
