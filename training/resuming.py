"""What a command may change of a run that has begun."""

from __future__ import annotations

import dataclasses
import logging
import os

from hparams import Config, overrides, resolve
from hparams.errors import UserError
from hparams.overrides import Overrides
from hparams.resolve import Choices
from tpu_utils import checkpoints
from training.runs import Run, Saved

_log = logging.getLogger(__name__)

# Model keys that leave the variables, and what they mean, as they are.
_FREE_MODEL_KEYS = (
    *("model.dropout_rate", "model.conv_dropout", "model.survival_prob", "model.bn_momentum"),
    *("model.bn_group_size", "model.data_format", "model.num_classes"),
)
# Keys that give a checkpoint's optimizer state and step their meaning.
_FIXED_TRAIN_KEYS = ("train.optimizer", "train.batch_size", "train.varsexp", "train.probe")
# What a probe was fitted with. Where nothing follows it, a change would go into no weight.
_FIXED_PROBE_KEYS = (
    *("train.class_weights", "train.loss_type", "train.seed", "train.probe_mb", "eval.isize"),
    *("data.whole_image", "data.preprocessing", "data.crop_pct", "data.interpolation"),
    "data.antialias",
    "data.crop_mode",
)


def resumed(run: Run, choices: Choices) -> Saved:
    """The run's record, with the settings that it goes on with."""
    if not run.exists():
        raise UserError(
            f"{run.folder} holds checkpoints of another program (step "
            f"{checkpoints.steps(run.folder)[-1]}). Choose a new --model_dir; --init_from starts "
            "from their weights."
        )
    saved = run.read()
    if choices.recipe not in ("auto", saved.recipe):
        raise another_run(run, "--dataset_cfg", saved.recipe, choices.recipe)
    began_from, is_probe = saved.config.train.ft_init_ckpt, saved.config.train.probe == "only"
    if (asked := choices.user.get("train.ft_init_ckpt")) and not _is_same(asked, began_from):
        if is_probe:
            raise another_run(run, "--init_from", began_from, asked)
        _log.warning(
            "--init_from=%s has no effect: %s goes on from its own checkpoint. To start from those "
            "weights, give a new --model_dir.",
            *(asked, run.folder),
        )
    # A limit on the steps holds for the command that gives it, and a checkpoint wins over the
    # weights that the run began with.
    user = {"train.max_steps": None, **choices.user, "train.ft_init_ckpt": began_from}
    config = overridden(run, saved, user, _FIXED_TRAIN_KEYS + _FIXED_PROBE_KEYS * is_probe)
    if bool(config.train.ema_decay) != bool(saved.config.train.ema_decay):
        before, after = saved.config.train.ema_decay, config.train.ema_decay
        raise another_run(run, "train.ema_decay", before, after)
    config = resolve.with_peak_rate(config, choices)
    for name in sorted({*choices.user, "train.lr_base"} - {"train.max_steps"}):
        before, after = overrides.get(saved.config, name), overrides.get(config, name)
        if before != after:
            _log.info("Changing %s from %s to %s.", name, before, after)
    return dataclasses.replace(saved, config=config)


def overridden(run: Run, saved: Saved, user: Overrides, fixed: tuple[str, ...]) -> Config:
    """A run's config with the user's overrides, none of which may make it another model."""
    for name, value in sorted(user.items(), key=lambda item: item[0] != "model.model_name"):
        is_fixed = name in fixed or name.startswith("model.") and name not in _FREE_MODEL_KEYS
        before = overrides.get(saved.config, name)
        # A model's file may move, as a job's does into its bucket. The weights must still fit.
        if name == "model.model_name" and os.path.basename(value) == os.path.basename(before):
            continue
        if (is_fixed or name == "data.class_names") and value != before:
            raise another_run(run, name, before, value)
    classes = {"model.num_classes": saved.config.model.num_classes}
    return overrides.apply(saved.config, user, classes)


def _is_same(weights: str, stored: str | None) -> bool:
    """A job's run has stored the address of their copy in its bucket, which has their name."""
    if stored and stored.startswith("gs://"):
        return os.path.basename(weights) == os.path.basename(stored)
    return weights == stored


def another_run(run: Run, name: str, before: object, after: object) -> UserError:
    return UserError(
        f"{run.folder} holds a run with {name}={before}, not {after}. Leave that setting out to "
        "use this run, or choose a new --model_dir (--init_from starts from this run's weights)."
    )
