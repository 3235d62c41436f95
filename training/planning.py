"""Makes the plan of a new run, or of one that has begun.

The plan is made and checked before anything is written, so a mistake in a command costs nothing.
"""

from __future__ import annotations

import dataclasses
import logging

import numpy as np

from hparams import Config, architectures, auto, overrides, resolve, validate
from hparams.config import BASE_BATCH_SIZE
from hparams.errors import UserError
from hparams.facts import Facts
from hparams.overrides import Overrides
from hparams.resolve import Choices
from input_pipeline import manifest, sources
from input_pipeline.preprocessing import evaluation_crops
from input_pipeline.source import Source
from models import custom_checks, registry
from models.weights.pretrained import Pretrained
from tpu_utils import access, checkpoints
from tpu_utils.runtime import Device
from training import config_checks, data_checks, device_settings, image_facts, initial
from training.distillation import planning as distillation_planning
from training.distillation.unlabelled import FindOverlap, Unlabelled, source_without_labels
from training.plan import DataSize, Plan, Work
from training.run import earlier_shards, finished, resuming
from training.run.folder import Run, RunRecord

_log = logging.getLogger(__name__)


def make(
    choices: Choices,
    device: Device,
    run: Run | None = None,
    download: bool = True,
    find_overlap: FindOverlap | None = None,
) -> Plan:
    """Plans to resume `run` if it has trained already, and otherwise to start a new run.

    The plan has unlabelled images only with `find_overlap`, which keeps evaluation images out.
    """
    if run is None:
        return _plan_new_run(choices, device, download, find_overlap=find_overlap)
    access.check(run.folder, write=False)
    if run.holds_probe():
        return _plan_existing_probe(choices, device, run, download)
    if run.has_trained():
        return _plan_resume(choices, device, run, download, find_overlap)
    run.check_config_is_ours()
    # A new run would take the old archived checkpoints for its own.
    if run.exists() and checkpoints.steps(run.archive.folder):
        raise UserError(
            f"{run.folder} has lost its checkpoints, except for the best ones in archive/. Choose "
            f"a new --model_dir; --init_from={run.folder} starts from this run's model.",
            code="lost_checkpoints",
        )
    return _plan_new_run(choices, device, download, run, find_overlap)


def make_from_sample(
    choices: Choices, device: Device, num_images: int, find_overlap: FindOverlap
) -> Plan:
    """Plans a new run on `num_images` training images, of which the data is only a sample."""
    return _plan_new_run(
        choices, device, download=False, find_overlap=find_overlap, num_images=num_images
    )


def check_without_data(choices: Choices, run: Run) -> None:
    """Raises those errors of `make` that do not depend on the data. It gives no warnings."""
    config = config_checks.training_config(choices, run)
    with config_checks.without_warnings():
        if not run.has_trained():
            _load_initial_weights(config)
        elif not run.holds_probe():
            saved = run.read()
            if finished.may_train_further(saved, config, max(checkpoints.steps(run.folder))):
                _check_same_initial_weights(run, saved, choices)


# A new run.


def _plan_new_run(
    choices: Choices,
    device: Device,
    download: bool,
    run: Run | None = None,
    find_overlap: FindOverlap | None = None,
    num_images: int | None = None,
) -> Plan:
    # The full config depends on the data and the weights, so a partial one is used to open them.
    partial_config = resolve.data_config(choices)
    source = _open_source(partial_config, download)
    full_size = None if num_images is None else _full_size(source, num_images)
    weights = _load_initial_weights(partial_config)
    if weights:
        pretrained_settings = _pretrained_settings(weights, choices.user)
        choices = dataclasses.replace(choices, pretrained=pretrained_settings)
    unlabelled = distillation_planning.unlabelled_images(partial_config, source, run, find_overlap)
    facts = _collect_facts(source, device, weights, unlabelled, full_size)
    sampled = source
    if unlabelled and partial_config.data.is_unlabelled:
        sampled = dataclasses.replace(source, train=unlabelled.split)
    facts = image_facts.add(facts, choices, partial_config, sampled)
    config = resolve.resolve(choices, facts)
    if architectures.model_file(config.model.model_name):
        config = _adapt_to_custom_model(config, choices)
    distillation = distillation_planning.make(config, source, unlabelled, run, choices.user)
    if distillation:
        distillation.check_can_train()
    plan = Plan(
        config,
        source,
        choices.recipe,
        weights,
        mirror_loss=facts.mirror_loss,
        distillation=distillation,
        full_size=full_size,
    )
    data_checks.check(config, source, device.hosts)
    return plan


def _open_source(config: Config, download: bool) -> Source:
    if config.data.is_unlabelled:
        return source_without_labels(config)
    try:
        return sources.open_source(config, download=download)
    except UserError as error:
        if error.code != "no_data" or not config.train.teacher:
            raise
        raise UserError(
            f"{error}\nIf no image has a label, give their folder as --unlabelled_dir, with "
            "--class_names and no --data_dir.",
            code=error.code,
        ) from error


def _full_size(sample: Source, num_images: int) -> DataSize:
    """Scales both of a sample's splits by the factor that gives `num_images` training images."""
    size = DataSize.of(sample)
    if not size.train:
        raise UserError(
            "--num_images counts labelled images, and there is no --data_dir. Leave it out.",
            code="conflicting_flags",
        )
    if num_images < size.train:
        raise UserError(
            f"--num_images={num_images} is less than the {size.train:,} training images of its "
            "sample. Give the number of training images in the whole data set, or leave it out.",
            code="bad_flag_value",
        )
    return DataSize(num_images, round(size.eval * num_images / size.train))


def _load_initial_weights(config: Config) -> Pretrained | None:
    if not config.train.ft_init_ckpt:
        return None
    return initial.load(config.train.ft_init_ckpt, config.train.ft_init_ema)


def _pretrained_settings(weights: Pretrained, user: Overrides) -> Overrides:
    """Returns the settings that come with pretrained weights, such as their architecture.

    If the weights were trained with a model file, the user may name another file in its place, for
    example to freeze other layers. The weights must still fit it.
    """
    requested_model = user.get("model.model_name", "")
    pretrained_model = weights.overrides["model.model_name"]
    if architectures.model_file(requested_model) and architectures.model_file(pretrained_model):
        return {**weights.overrides, "model.model_name": requested_model}
    return weights.overrides


def _adapt_to_custom_model(config: Config, choices: Choices) -> Config:
    """Checks the model in a user's file, and turns normalisation off if it does its own."""
    name = config.model.model_name
    with config_checks.without_warnings():
        model = registry.build_model(device_settings.portable(config).model, config.eval.isize)
    if config.train.probe != "only":
        layers = custom_checks.layers_that_add_losses(model)
        if layers:
            raise UserError(
                f"{name} adds a term to the loss in its {layers[0]} layer, and tputrain would "
                "train without that term. Remove the add_loss call or the weight's regularizer; "
                "train.weight_decay penalises large weights.",
                code="model_adds_loss",
            )
    if "model.normalization" in choices.pretrained or "model.normalization" in choices.user:
        return config
    if not custom_checks.expects_raw_pixels(model):
        return config
    _log.info("%s scales its own input, so it gets 0 to 255: model.normalization=none.", name)
    return overrides.apply(config, {"model.normalization": "none"})


def _collect_facts(
    source: Source,
    device: Device,
    weights: Pretrained | None = None,
    unlabelled: Unlabelled | None = None,
    full_size: DataSize | None = None,
) -> Facts:
    """Gathers what the config's automatic settings depend on."""
    size = full_size or DataSize.of(source)
    return Facts(
        num_images=size.train + (unlabelled.num_used if unlabelled else 0),
        image_side=source.image_side,
        class_names=source.class_names,
        multi_label=source.format.max_labels > 1,
        device=device.kind,
        replicas=device.replicas,
        supports_channels_first=device.supports_channels_first,
        supports_full_float32=device.supports_full_float32,
        num_eval_images=size.eval,
        pixel_range=source.pixel_range,
        bands=source.bands,
        kernel_rms=_median_kernel_rms(weights) if weights else 0.0,
        host_mb=device.host_mb,
    )


def _median_kernel_rms(weights: Pretrained) -> float:
    """Returns the median root mean square of the convolution kernels, or 0 if there are none."""
    kernels = [weight for weight in weights.weights.values() if weight.ndim == 4]
    if not kernels:
        return 0.0
    return float(np.median([np.sqrt(np.mean(kernel**2)) for kernel in kernels]))


# A run that has trained already.


def _plan_resume(
    choices: Choices, device: Device, run: Run, download: bool, find_overlap: FindOverlap | None
) -> Plan:
    """Plans to train `run` further, or to do nothing if it is finished and up to date."""
    saved = run.read()
    config = resuming.resumed(run, choices).config
    with config_checks.without_warnings():  # The trainer will warn of damaged checkpoints.
        step = checkpoints.step_of(run.checkpoint("last"))
    source = earlier_shards.source_to_finish_on(run, saved, config, step)
    if source is None:
        source = _open_source(config, download)
    unlabelled = distillation_planning.unlabelled_images(config, source, run, find_overlap)
    facts = _collect_facts(source, device, unlabelled=unlabelled)
    config = validate.checked(config, facts, choices.user)
    distillation = distillation_planning.make(config, source, unlabelled, run, choices.user)
    plan = Plan(config, source, saved.recipe, distillation=distillation)
    if step < plan.last_step and finished.may_train_further(saved, config, step):
        _check_same_initial_weights(run, saved, choices)
        if distillation:
            distillation.check_can_train()
        _log_changed_settings(saved.config, config, choices)
        return plan
    weights = _load_requested_weights(choices, saved)
    plan = dataclasses.replace(plan, weights=weights, work=Work.NOTHING)
    finished.check_up_to_date(run, saved, plan, step)
    return plan


def _check_same_initial_weights(run: Run, saved: RunRecord, choices: Choices) -> None:
    """Refuses another --init_from. A resume would ignore it, and pass for a run of those weights.

    The weights are read only if their location has changed, so an ordinary resume loads none.
    """
    if not resuming.requests_other_weights(choices, saved):
        return
    weights = _load_requested_weights(choices, saved)
    if weights and initial.hash_weights(weights) == saved.weights_id:  # They have only moved.
        return
    start = saved.config.train.ft_init_ckpt or "random weights"
    raise UserError(
        f"{run.folder} started from {start}, so it cannot use "
        f"--init_from={choices.user['train.ft_init_ckpt']}. To resume the run, leave out "
        "--init_from. To start from those weights, give a new --model_dir.",
        code="other_initial_weights",
    )


def _log_changed_settings(before: Config, after: Config, choices: Choices) -> None:
    names = set(choices.user)
    names.add("train.lr_base")  # --lr changes it too.
    names.discard("train.max_steps")  # It applies to one command only.
    for name in sorted(names):
        old = overrides.get(before, name)
        new = overrides.get(after, name)
        if old != new:
            _log.info("Changing %s from %s to %s.", name, old, new)


def _plan_existing_probe(choices: Choices, device: Device, run: Run, download: bool) -> Plan:
    """Plans to fit the probe in `run` again, or to do nothing if it is up to date.

    Settings that the command leaves out keep their stored values. With other weights or another
    model file they are chosen anew, since the architecture and the preprocessing may differ.
    """
    saved = run.read()
    config = resuming.resumed(run, choices).config
    weights = _load_requested_weights(choices, saved)
    if _has_other_backbone(run, saved, choices, weights):
        user = {
            "data.data_dir": saved.config.data.data_dir,
            "train.ft_init_ckpt": saved.config.train.ft_init_ckpt,
            **choices.user,
        }
        plan = _plan_new_run(dataclasses.replace(choices, user=user), device, download)
        _log.info("Fitting the probe again, with other weights or another model file.")
        return dataclasses.replace(plan, work=Work.REPLACE_PROBE)

    if "model.pooling" in choices.user:
        config = overrides.apply(config, {"train.choose_pooling": False}, choices.user)
    config = _clear_stored_classes(config, choices.user)
    source = sources.open_source(config, download=download)
    facts = _collect_facts(source, device)
    config = _set_classes_from_data(config, facts, choices.user)
    config = validate.checked(config, facts, choices.user)
    plan = Plan(config, source, saved.recipe, weights)

    reason = finished.reason_to_refit_probe(run, saved, plan)
    if reason is None:
        return dataclasses.replace(plan, work=Work.NOTHING)
    _log.info("Fitting the probe again, since %s.", reason)
    if weights is None:
        weights = _load_initial_weights(config)
    if weights and saved.config.train.choose_pooling and "model.pooling" not in choices.user:
        # The stored pooling was the last fit's choice, and not the user's.
        pooling = auto.without_attention(initial.pooling_of(weights))
        config = overrides.apply(config, {"model.pooling": pooling})
    return Plan(config, source, saved.recipe, weights, Work.REPLACE_PROBE)


def _has_other_backbone(
    run: Run, saved: RunRecord, choices: Choices, weights: Pretrained | None
) -> bool:
    """Whether the command names other weights or other model code than the probe was fitted on."""
    if weights and saved.weights_id:
        has_other_weights = initial.hash_weights(weights) != saved.weights_id
    else:
        has_other_weights = resuming.requests_other_weights(choices, saved)
    if has_other_weights:
        return True
    # The run that --init_from names may have been trained again, from other code.
    pretrained_settings = weights.overrides if weights else {}
    return resuming.requests_other_code(run, saved, {**pretrained_settings, **choices.user})


def _load_requested_weights(choices: Choices, saved: RunRecord) -> Pretrained | None:
    """Loads this command's --init_from, to compare it with the weights that the run began with."""
    location = choices.user.get("train.ft_init_ckpt")
    if not location:
        return None
    prefer_ema = choices.user.get("train.ft_init_ema", saved.config.train.ft_init_ema)
    try:
        return initial.load(location, prefer_ema)
    except UserError:
        if resuming.requests_other_weights(choices, saved):
            raise
        return None  # The run stays usable after its initial weights have been deleted.


def _clear_stored_classes(config: Config, user: Overrides) -> Config:
    """Unsets a probe's stored classes, so that the data's current classes are used.

    They are kept if the data has no class names, since the user must have given those.
    """
    data_manifest = manifest.read(config.data.data_dir) if config.data.data_dir else None
    numbers = [str(index) for index in range(config.model.num_classes)]
    names_to_clear = []
    if data_manifest and data_manifest.class_names != numbers:
        names_to_clear += ["data.class_names", "data.num_classes"]
    if not config.data.multiclass:  # True is kept: the user may have set it for single labels.
        names_to_clear.append("data.multiclass")
    return overrides.apply(config, {name: user.get(name) for name in names_to_clear})


def _set_classes_from_data(config: Config, facts: Facts, user: Overrides) -> Config:
    """Sets the classes, and switches to a sigmoid loss if the data has become multi-label."""
    changes = dict(resolve.class_overrides(facts, config))
    if facts.multi_label and not config.data.multiclass and "train.loss_type" not in user:
        changes["train.loss_type"] = "custom"
    return overrides.apply(config, changes)


# A plan as text.


def describe(plan: Plan) -> str:
    """Formats the plan as the table that is printed before training."""
    config = plan.config
    rows = {
        "recipe": plan.recipe,
        "data": f"{plan.num_images:,} images of {config.model.num_classes:,} classes",
    }
    if plan.unlabelled:
        rows["data"] += f", {plan.unlabelled.num_used:,} of them unlabelled"
    if config.train.teacher:
        rows["teacher"] = (
            f"{config.train.teacher}, temperature {config.train.teacher_temperature:g}"
        )
    if config.train.probe == "only":
        region = "the centre of each image" if evaluation_crops(config) else "each whole image"
        rows["model"] = f"{config.model.model_name}, frozen, on {region} at {config.eval.isize} px"
        rows["classifier"] = _describe_probe_head(config)
    else:
        ema = config.train.ema_decay or "off"
        rows["model"] = _describe_model(config)
        rows["length"] = _describe_length(plan)
        rows["optimizer"] = _describe_optimizer(config)
        rows["augmentation"] = _describe_augmentation(config)
        rows["mirroring"] = _describe_mirroring(plan)
        rows["averages"] = f"batch norm {config.model.bn_momentum:g}, EMA {ema}"
    return "\n".join(f"  {name:<13}{text}" for name, text in rows.items())


def _describe_probe_head(config: Config) -> str:
    if config.model.pooling == "attention":
        return "an attention head"
    if config.train.choose_pooling:
        return "logistic regression or an attention head, chosen by cross-validation"
    return "logistic regression, with its L2 penalty chosen by cross-validation"


def _describe_model(config: Config) -> str:
    text = f"{config.model.model_name}, trained at {config.train_shape.size} px"
    if config.train.stages > 1:
        text += f" (in {config.train.stages} stages)"
    return f"{text}, evaluated at {config.eval.isize} px"


def _describe_length(plan: Plan) -> str:
    train = plan.config.train
    steps = plan.config.total_steps(plan.num_images)
    epochs = steps * train.batch_size / plan.num_images
    text = f"{steps:,} steps of {train.batch_size} images ({epochs:.3g} epochs)"
    if train.probe:
        text += ", starting with a linear probe"
    return text


def _describe_optimizer(config: Config) -> str:
    train = config.train
    peak_rate = train.lr_base * train.batch_size / BASE_BATCH_SIZE
    text = (
        f"{train.optimizer}, peak rate {peak_rate:.3g}, "
        f"{train.lr_sched} after {train.lr_warmup_epoch:g} warm-up epochs, "
        f"weight decay {train.weight_decay:g}"
    )
    if train.layer_decay < 1:
        text += f", layer decay {train.layer_decay:g}"
    return text


def _describe_mirroring(plan: Plan) -> str:
    if plan.config.data.flip:
        return "on"
    loss = plan.mirror_loss
    if loss is None:
        return "off"
    return (
        f"off, since it seems to change the class: a nearest neighbour gets {loss.accuracy:.0%} "
        f"right, but {loss.mirrored_accuracy:.0%} of mirror images (data.flip=true turns it on)"
    )


def _describe_augmentation(config: Config) -> str:
    data = config.data
    parts = [f"{config.preprocessing} family"]
    if data.whole_image:
        parts.append("no cropping")
    if data.augname and "randaug" in data.augname:
        parts.append(f"{data.augname} {data.ram:g}")
    elif data.augname:
        parts.append(data.augname)
    if data.mixup_alpha:
        parts.append(f"mixup {data.mixup_alpha:g}")
    if data.cutmix_alpha:
        parts.append(f"CutMix {data.cutmix_alpha:g}")
    if data.erase_prob:
        parts.append(f"erasing {data.erase_prob:g}")
    return ", ".join(parts)
