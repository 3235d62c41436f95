"""What a command may change of a run that has begun."""

from __future__ import annotations

import dataclasses
import os

from hparams import Config, architectures, errors, overrides, resolve
from hparams.errors import UserError
from hparams.keys import Affects
from hparams.overrides import Overrides
from hparams.resolve import Choices
from tpu_utils import checkpoints, model_code
from training.run.folder import Run, Saved


def resumed(run: Run, choices: Choices) -> Saved:
    """The run's record, with the settings that it goes on with."""
    if not run.exists():
        raise UserError(
            f"{run.folder} holds checkpoints of another program (step "
            f"{checkpoints.steps(run.folder)[-1]}). Choose a new --model_dir; --init_from starts "
            "from their weights.",
            code="foreign_checkpoints",
        )
    saved = run.read()
    if choices.recipe not in ("auto", saved.recipe):
        raise another_run(run, "--dataset_cfg", saved.recipe, choices.recipe)
    if run.holds_probe():  # It is fitted again if need be, so any of its settings may change.
        config = overrides.apply(saved.config, choices.user)
        if config.train.probe != "only":
            raise another_run(run, "train.probe", "only", config.train.probe)
        if _looks_like_tuning(choices):
            raise UserError(
                f"{run.folder} holds a probe, and this command would fine-tune. Give it a new "
                "--model_dir, or add --dataset_cfg=probe to fit the probe again.",
                code="run_is_probe",
            )
        return dataclasses.replace(saved, config=resolve.with_peak_rate(config, choices))
    if names_other_weights(choices, saved):
        errors.warn(
            (
                "--init_from=%s has no effect: %s goes on from its own checkpoint. To start from those "
                "weights, give a new --model_dir."
            )
            % (
                choices.user["train.ft_init_ckpt"],
                run.folder,
            ),
            code="init_from_ignored",
        )
    # A limit on the steps holds for the command that gives it, and a checkpoint wins over the
    # weights that the run began with.
    began_from = saved.config.train.ft_init_ckpt
    user = {"train.max_steps": None, **choices.user, "train.ft_init_ckpt": began_from}
    config = overridden(run, saved, user, overrides.keys_affecting(Affects.OPTIMIZER_STATE))
    if bool(config.train.ema_decay) != bool(saved.config.train.ema_decay):
        before, after = saved.config.train.ema_decay, config.train.ema_decay
        raise another_run(run, "train.ema_decay", before, after)
    return dataclasses.replace(saved, config=resolve.with_peak_rate(config, choices))


def _looks_like_tuning(choices: Choices) -> bool:
    if choices.recipe == "probe" or choices.user.get("train.probe") == "only":
        return False
    names_tuning = choices.user.keys() & {"train.ft_init_ckpt", "train.epochs"}
    return bool(names_tuning) or choices.peak_rate is not None


def names_other_weights(choices: Choices, saved: Saved) -> bool:
    asked, stored = choices.user.get("train.ft_init_ckpt"), saved.config.train.ft_init_ckpt
    if not asked:
        return False
    # A job's run has stored the address of their copy in its bucket, which has their name.
    if stored and stored.startswith("gs://"):
        return os.path.basename(asked) != os.path.basename(stored)
    return asked != stored


def overridden(run: Run, saved: Saved, user: Overrides, fixed: list[str]) -> Config:
    """A run's config with the user's overrides, none of which may make it another model, or
    change one of the keys in `fixed`."""
    fixed = fixed + overrides.keys_affecting(Affects.VARIABLES)
    for name, value in sorted(user.items(), key=lambda item: item[0] != "model.model_name"):
        before = overrides.get(saved.config, name)
        if name == "model.model_name" and names_other_code(run, saved, user):
            raise UserError(
                f"{run.folder} was trained with other code than {value} and the files that it "
                f"imports. Leave out --model_name to use the run's own copy, {before}. To train "
                "the new code, choose a new --model_dir (--init_from starts from this run's "
                "weights).",
                code="model_code_changed",
            )
        if name == "model.model_name" and _is_moved_file(run, saved, value):
            continue
        if name in fixed and value != before:
            raise another_run(run, name, before, value)
    classes = {"model.num_classes": saved.config.model.num_classes}
    return overrides.apply(saved.config, user, classes)


def names_other_code(run: Run, saved: Saved, user: Overrides) -> bool:
    """Whether the user's model file differs from the run's copy."""
    asked = user.get("model.model_name", "")
    if not (architectures.model_file(asked) and run.has_model_code(saved.config)):
        return False
    return model_code.read(asked) != model_code.read(saved.config.model.model_name)


def _is_moved_file(run: Run, saved: Saved, model_name: str) -> bool:
    """A model's file may move, as a job's does into its bucket."""
    if run.has_model_code(saved.config):
        return bool(architectures.model_file(model_name))
    # An older run has no copy to compare it with. The weights must still fit.
    return os.path.basename(model_name) == os.path.basename(saved.config.model.model_name)


def another_run(run: Run, name: str, before: object, after: object) -> UserError:
    return UserError(
        f"{run.folder} holds a run with {name}={before}, not {after}. Leave that setting out to "
        "use this run, or choose a new --model_dir (--init_from starts from this run's weights).",
        code="conflicts_with_run",
    )
