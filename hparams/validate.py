"""Checks across keys: what cannot run is an error, and what would do nothing is a warning."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hparams import architectures, overrides
from hparams.config import MAX_BATCH_PIXELS, MAX_KEPT_SCORES, Config
from hparams.errors import UserError, warn
from hparams.facts import Facts
from hparams.keys import MAX_IMAGE_SIZE, Affects
from hparams.overrides import Overrides

_AUGNAME = re.compile(
    r"(effnetv1_)?(randaug|autoaug|ra_aa)|effnetv1_|ft(_(randaug|autoaug|cutout))*"
)


def checked(config: Config, facts: Facts, user: Overrides) -> Config:
    """`config`, fitted to the data and the cores. Raises for a mistake, and warns of idle keys."""
    check_training(config, facts.replicas)
    if config.eval.tta:
        raise UserError(
            "A run keeps its scores without eval.tta. Leave it out, and afterwards give --tta to "
            "`tputrain eval` or `tputrain export`.",
            code="tta_in_training",
        )
    for mistake in _misfits(config, facts):
        raise UserError(mistake, code="bad_config_value")
    check_batch(config, "train", facts.replicas)
    check_settings(config, user)
    config = overrides.apply(
        config, {"data.pixel_range": config.data.pixel_range or facts.pixel_range}
    )
    if user.get("model.num_classes", config.model.num_classes) != config.model.num_classes:
        warn("model.num_classes has no effect: it follows the data's classes.", code="unused_key")
    return with_whole_eval_batch(config, facts.replicas)


def check_training(config: Config, replicas: int = 1) -> None:
    """The checks of training that need no data."""
    for mistake in _mistakes(config, replicas):
        raise UserError(mistake, code="bad_config_value")


def check_batch(config: Config, section: str, replicas: int) -> None:
    size = config.train_size if section == "train" else config.eval.isize
    images = overrides.get(config, f"{section}.batch_size") // replicas
    if images * size**2 > MAX_BATCH_PIXELS:
        raise UserError(
            f"A core's batch of {images:,} images of {size:,} px is over the limit of "
            f"{MAX_BATCH_PIXELS:,} pixels. Lower {section}.isize or {section}.batch_size.",
            code="batch_too_large",
        )


def check_settings(config: Config, user: Overrides) -> None:
    """The checks that hold without training too."""
    if config.data.augname and not _AUGNAME.fullmatch(config.data.augname):
        raise UserError(
            f"Unknown data.augname {config.data.augname!r}. Use randaug, autoaug, ra_aa or None; "
            "effnetv1_ alone or before one of them; or ft, with _randaug, _autoaug or _cutout.",
            code="unknown_name",
        )
    span = config.data.pixel_range
    if span and not (len(span) == 2 and span[0] < span[1]):
        raise UserError(
            "data.pixel_range takes black's value and then white's, such as 0|4095.",
            code="bad_config_value",
        )
    size, patch = config.eval.isize, config.model.patch_size
    if patch and size > patch and size % patch:
        warn(
            f"At {size} px, {config.model.model_name} does not read an image's last {size % patch} "
            f"rows and columns. Make the image size a multiple of {patch}, such as "
            f"{round(size / patch) * patch}.",
            code="size_not_multiple_of_patch",
        )
    for names, reason in _idle_keys(config):
        for name in filter(user.__contains__, names):
            warn(f"{name} has no effect: {reason}.", code="unused_key")


def with_whole_eval_batch(config: Config, replicas: int) -> Config:
    check_batch(config, "eval", replicas)
    batch = -(-config.eval.batch_size // replicas) * replicas
    return overrides.apply(config, {"eval.batch_size": batch})


def _misfits(config: Config, facts: Facts) -> Iterator[str]:
    train, data, metric = config.train, config.data, config.eval.best_metric
    if config.total_steps(facts.num_images) < 1:
        yield (
            f"{train.epochs:g} epoch(s) of {facts.num_images} images do not fill one batch of "
            f"{train.batch_size}. Lower train.batch_size, or raise train.epochs."
        )
    if len(facts.class_names) < 2:
        yield f"The data has one class, {facts.class_names[0]!r}. A classifier needs at least two."
    if facts.multi_label and data.multiclass is False:
        yield "The data has several labels to an image. Remove data.multiclass=false."
    if data.pixel_range and facts.pixel_range not in (None, data.pixel_range):
        ours, theirs = (
            ",".join(map("{:.10g}".format, x or ())) for x in (data.pixel_range, facts.pixel_range)
        )
        yield (
            f"The data was converted with --pixel_range={theirs}, and the run has {ours}, so the "
            f"model would see it brighter or darker. Convert it with --pixel_range={ours}, or "
            "start a new run without data.pixel_range."
        )
    if metric in ("global_ap", "mean_ap") and not data.multiclass:
        yield f"eval.best_metric={metric} is for multi-label data. Use acc_top1."
    if metric == "mean_ap" and facts.num_eval_images * len(facts.class_names) > MAX_KEPT_SCORES:
        yield (
            f"There is no mean_ap where images times classes pass {MAX_KEPT_SCORES:,}. "
            "Use eval.best_metric=global_ap."
        )
    if config.model.data_format == "channels_first" and facts.device == "cpu":
        yield (
            "TensorFlow's CPU kernels cannot train in model.data_format=channels_first. "
            "Use channels_last here; the two share their checkpoints."
        )


def _mistakes(config: Config, replicas: int) -> Iterator[str]:
    train = config.train
    parts = replicas * train.grad_accum_steps
    if train.batch_size % parts:
        yield (
            f"train.batch_size={train.batch_size} does not divide over {replicas} core(s) "
            f"x {train.grad_accum_steps} micro-batch(es). Use a multiple of {parts}, such as "
            f"{max(1, round(train.batch_size / parts)) * parts}."
        )
    if not 8 <= config.train_size <= MAX_IMAGE_SIZE:
        yield (
            f"train.isize={train.isize} gives {config.train_size} px images. A value of 16 or less "
            "is a ratio to eval.isize, rounded down to a multiple of 16; give a size in pixels."
        )
    if train.isize and train.isize > 16 and train.isize % 1:
        yield f"train.isize={train.isize} is neither a ratio (16 or less) nor whole pixels."
    if train.isize and 4 < train.isize <= 16:
        yield (
            f"train.isize={train.isize:g} is a ratio to eval.isize, and gives {config.train_size} "
            f"px. For {train.isize:g} px, set eval.isize={train.isize:g} and train.isize=None."
        )
    for name in ("train.varsexp", "train.weight_decay_exclude"):
        try:
            re.compile(overrides.get(config, name) or "")
        except re.error as error:
            yield f"{name} is not a regular expression ({error}). Write, say, '.*bias.*'."
    if train.probe and config.data.has_uncounted_split:
        yield (
            "A probe reads each training image once, so the records must be counted. Leave out "
            "data.splits.*.num_images, or train.probe."
        )
    if train.lr_min > train.lr_base:
        yield f"train.lr_min={train.lr_min} is above train.lr_base={train.lr_base}. Lower it."
    span = config.runtime.profile_steps
    if span and not (len(span) == 2 and 0 <= span[0] < span[1]):
        yield "runtime.profile_steps takes a first and a later step, such as 100|110."


def _idle_keys(config: Config) -> Iterator[tuple[list[str], str]]:
    model, train, data = config.model, config.train, config.data
    unused = " ".join(architectures.unused_keys(model.model_name))
    augname = data.augname or ""
    tuning_keys = {"train.max_steps", *overrides.keys_affecting(Affects.TRAINING)}
    tuning_keys -= set(overrides.keys_affecting(Affects.PROBE))
    rules = [
        (True, unused, f"{model.model_name} does not use it"),
        (model.bn_type != "gn", "model.gn_groups", "model.bn_type is not gn"),
        (model.bn_type == "gn", "model.bn_momentum", "group norm keeps no statistics"),
        (model.bn_type in ("gn", "local"), "model.bn_group_size", "cores share no statistics"),
        (
            train.lr_sched != "exponential",
            "train.lr_decay_epoch train.lr_decay_factor",
            f"the schedule is {train.lr_sched}",
        ),
        (not train.stages, "train.sched data.ibase", "train.stages is 0"),
        (
            train.stages > 1 and not train.sched and (data.ibase or 0) >= config.train_size,
            "train.stages data.ibase",
            f"the stages start at data.ibase={data.ibase}, which is not below the training size",
        ),
        (not train.probe, "train.probe_mb", "train.probe is unset"),
        (train.probe == "only", " ".join(sorted(tuning_keys)), "a probe takes no gradient steps"),
        (not train.ema_decay, "train.ema_warmup", "train.ema_decay is 0"),
        (not train.ft_init_ckpt, "train.ft_init_ema", "there is no --init_from"),
        (train.loss_type == "custom", "train.label_smoothing", "the custom loss is unsmoothed"),
        (
            not train.weight_decay,
            "train.weight_decay_inc train.weight_decay_exclude",
            "train.weight_decay is 0",
        ),
        (
            "randaug" not in augname and "ra_aa" not in augname,
            "data.ram data.ra_num_layers",
            f"data.augname is {data.augname}",
        ),
        (
            config.preprocessing not in ("timm", "transformers"),
            "data.crop_pct data.crop_mode data.interpolation",
            "data.preprocessing is not timm or transformers",
        ),
        (
            data.whole_image,
            "data.crop_pct data.crop_mode data.min_crop_area",
            "the whole image is used",
        ),
        (
            config.preprocessing in ("small", "finetune"),
            "data.min_crop_area",
            f"the {config.preprocessing} family takes no random crop",
        ),
        (config.preprocessing == "small", "data.antialias", "the small family always antialiases"),
        (not data.tfds_name, "data.try_gcs", "the data is not a named TFDS set"),
        (not data.flip, "data.flip_order", "data.flip is off"),
        (
            not data.cache,
            "data.cache_images data.cache_mb data.cache_records_mb",
            "data.cache is off",
        ),
    ]
    return ((names.split(), reason) for idle, names, reason in rules if idle)
