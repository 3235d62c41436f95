"""Settles a run's config and data before anything is written, so that a mistake costs nothing."""

from __future__ import annotations

import dataclasses
import logging
import os
from dataclasses import dataclass

from hparams import Config, overrides, resolve, validate
from hparams.errors import UserError
from hparams.facts import Facts
from hparams.overrides import Overrides
from hparams.resolve import Request
from input_pipeline import sources
from input_pipeline.source import Source
from models.pretrained import Pretrained
from tpu_utils import access, checkpoints
from tpu_utils.runtime import Device
from training import initial, stages
from training.runs import Run, Saved

_log = logging.getLogger(__name__)

# Model keys that leave the variables, and what they mean, as they are.
_FREE_MODEL_KEYS = (
    *("model.dropout_rate", "model.conv_dropout", "model.survival_prob", "model.bn_momentum"),
    *("model.bn_group_size", "model.data_format", "model.num_classes"),
)
# Keys that give a checkpoint's optimizer state and step their meaning.
_FIXED_TRAIN_KEYS = ("train.optimizer", "train.batch_size", "train.varsexp")


@dataclass(frozen=True)
class Plan:
    config: Config
    source: Source
    recipe: str
    weights: Pretrained | None = None

    @property
    def num_images(self) -> int:
        assert self.source.train is not None
        return self.source.train.num_examples

    @property
    def num_eval_images(self) -> int:
        return self.source.eval.num_examples if self.source.eval else 0

    @property
    def last_step(self) -> int:
        return self.config.last_step(self.num_images)

    @property
    def evaluates(self) -> bool:
        return self.source.eval is not None and self.config.eval.every_steps != 0

    @property
    def image_sizes(self) -> set[int]:
        """All at which the run builds its model."""
        sizes = {stage.config.train_size for stage in stages.stages(self.config, self.num_images)}
        return sizes | {self.config.eval.isize} if self.evaluates else sizes


def make(request: Request, device: Device, run: Run | None = None, download: bool = True) -> Plan:
    """The plan of a new run, or of `run` if that has begun."""
    if run:
        access.probe(run.folder, write=False)
    if run and run.has_trained():
        return _resumed(request, device, run, download)
    if run and run.exists():
        run.read()  # Refuses another program's config.yaml.
    data_config = resolve.data_config(request)
    source = sources.open_source(data_config, download=download)
    weights = None
    if location := data_config.train.ft_init_ckpt:
        weights = initial.load(location, data_config.train.ft_init_ema)
        request = dataclasses.replace(request, pretrained=weights.overrides)
    return Plan(resolve.resolve(request, _facts(source, device)), source, request.recipe, weights)


def _resumed(request: Request, device: Device, run: Run, download: bool) -> Plan:
    if not run.exists():
        raise UserError(
            f"{run.folder} holds checkpoints of another program (step "
            f"{checkpoints.steps(run.folder)[-1]}). Choose a new --model_dir; --init_from starts "
            "from their weights."
        )
    saved = run.read()
    if request.recipe not in ("auto", saved.recipe):
        raise _another_run(run, "--dataset_cfg", saved.recipe, request.recipe)
    # A limit on the steps holds for the command that gives it, and a checkpoint wins over the
    # weights that the run began with.
    user = {**request.user, "train.ft_init_ckpt": saved.config.train.ft_init_ckpt}
    config = _overridden(run, saved, {"train.max_steps": None, **user}, _FIXED_TRAIN_KEYS)
    if bool(config.train.ema_decay) != bool(saved.config.train.ema_decay):
        before, after = saved.config.train.ema_decay, config.train.ema_decay
        raise _another_run(run, "train.ema_decay", before, after)
    source = sources.open_source(config, download=download)
    config = validate.checked(config, _facts(source, device), request.user)
    for name in request.user.keys() - {"train.max_steps"}:
        before, after = overrides.get(saved.config, name), overrides.get(config, name)
        if before != after:
            _log.info("Changing %s from %s to %s.", name, before, after)
    return Plan(config, source, saved.recipe)


def for_inference(run: Run, saved: Saved, user: Overrides) -> Config:
    """A run's config for evaluation. `train.ema_decay=0` asks for the weights as trained."""
    config = _overridden(run, saved, user, fixed=("train.loss_type",))
    if config.train.ema_decay and not saved.config.train.ema_decay:
        raise _another_run(run, "train.ema_decay", 0, config.train.ema_decay)
    for name, value in user.items():
        trains = name.startswith("train.") and name != "train.ema_decay"
        if trains and value != overrides.get(saved.config, name):
            _log.warning("%s has no effect: nothing is being trained.", name)
    validate.check_settings(config, {k: v for k, v in user.items() if not k.startswith("train.")})
    return config


def open_for_scoring(config: Config, download: bool = True) -> Source:
    source = sources.open_source(config, train=False, download=download)
    ours, theirs = source.pixel_range, config.data.pixel_range
    if ours and theirs and ours != theirs:
        _log.warning(
            "%s was converted with --pixel_range=%g,%g, and the run's data with %g,%g. Convert it "
            "again with the run's, or the model sees these images brighter or darker.",
            *(source.folder, *ours, *theirs),
        )
    return source


def _overridden(run: Run, saved: Saved, user: Overrides, fixed: tuple[str, ...]) -> Config:
    """A run's config with the user's overrides, none of which may make it another model."""
    for name, value in sorted(user.items(), key=lambda item: item[0] != "model.model_name"):
        is_fixed = name in fixed or name.startswith("model.") and name not in _FREE_MODEL_KEYS
        before = overrides.get(saved.config, name)
        # A model's file may move, as a job's does into its bucket. The weights must still fit.
        if name == "model.model_name" and os.path.basename(value) == os.path.basename(before):
            continue
        if (is_fixed or name == "data.class_names") and value != before:
            raise _another_run(run, name, before, value)
    classes = {"model.num_classes": saved.config.model.num_classes}
    return overrides.apply(saved.config, user, classes)


def _another_run(run: Run, name: str, before: object, after: object) -> UserError:
    return UserError(
        f"{run.folder} holds a run with {name}={before}, not {after}. Leave that setting out to "
        "use this run, or choose a new --model_dir (--init_from starts from this run's weights)."
    )


def _facts(source: Source, device: Device) -> Facts:
    assert source.train is not None
    return Facts(
        num_images=source.train.num_examples,
        image_side=source.image_side,
        class_names=source.class_names,
        multi_label=source.format.max_labels > 1,
        device=device.kind,
        replicas=device.replicas,
        num_eval_images=source.eval.num_examples if source.eval else 0,
        pixel_range=source.pixel_range,
    )


def on_device(config: Config, device: Device) -> Config:
    """What follows from where the run is today, and so is not saved with it."""
    config = with_precision(config, on_tpu=device.kind == "tpu")
    if device.kind == "cpu":
        config = overrides.apply(config, {"model.data_format": "channels_last"})
    return validate.with_whole_eval_batch(config, device.replicas)


def with_precision(config: Config, on_tpu: bool) -> Config:
    if config.runtime.mixed_precision is not None:
        return config
    return overrides.apply(config, {"runtime.mixed_precision": on_tpu})


def portable(config: Config) -> Config:
    """For a model that must run on any device, as an export must."""
    changes = {"runtime.mixed_precision": False, "model.data_format": "channels_last"}
    return overrides.apply(config, changes)


def describe(plan: Plan) -> str:
    config, train, data = plan.config, plan.config.train, plan.config.data
    total = config.total_steps(plan.num_images)
    extras = [
        data.augname and data.augname + f" {data.ram:g}" * ("randaug" in data.augname),
        f"mixup {data.mixup_alpha:g}" if data.mixup_alpha else None,
        f"CutMix {data.cutmix_alpha:g}" if data.cutmix_alpha else None,
    ]
    rows = {
        "recipe": plan.recipe,
        "data": f"{plan.num_images:,} images of {config.model.num_classes:,} classes",
        "model": f"{config.model.model_name}, trained at {config.train_size} px"
        + f" (in {train.stages} stages)" * (train.stages > 1)
        + f", evaluated at {config.eval.isize} px",
        "length": f"{total:,} steps of {train.batch_size} images "
        f"({total * train.batch_size / plan.num_images:.3g} epochs)",
        "optimizer": f"{train.optimizer}, peak rate {train.lr_base * train.batch_size / 256:.3g}, "
        f"{train.lr_sched} after {train.lr_warmup_epoch:g} warm-up epochs, "
        f"weight decay {train.weight_decay:g}",
        "augmentation": ", ".join(filter(None, [f"{config.preprocessing} family", *extras])),
        "averages": f"batch norm {config.model.bn_momentum:g}, EMA {train.ema_decay or 'off'}",
    }
    return "\n".join(f"  {name:<13}{text}" for name, text in rows.items())
