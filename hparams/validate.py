"""Checks that involve several keys. An invalid config is an error, an unused key a warning."""

from __future__ import annotations

import math
import re

from hparams import architectures, catalog, overrides, unused_keys
from hparams.config import MAX_BATCH_PIXELS, MAX_KEPT_SCORES, MAX_SIZE_RATIO, Config
from hparams.errors import UserError, warn
from hparams.facts import Facts
from hparams.image_shape import ImageShape
from hparams.keys import MAX_IMAGE_SIZE
from hparams.overrides import Overrides

_AUGNAME = re.compile(
    r"(effnetv1_)?(randaug|autoaug|ra_aa)|effnetv1_|ft(_(randaug|autoaug|cutout))*"
)
_MIN_TRAIN_SIZE = 8
_MAX_PLAUSIBLE_RATIO = 4  # A larger `train.isize` was probably meant as pixels.


def checked(config: Config, facts: Facts, user: Overrides) -> Config:
    """Runs every check. Returns the config with its final pixel range and evaluation batch size."""
    check_training(config, facts.replicas)
    if config.eval.tta:
        raise UserError(
            "Training always evaluates without test-time augmentation. Leave out eval.tta, and "
            "afterwards give --tta to `tputrain eval` or `tputrain export`.",
            code="tta_in_training",
        )
    _check_against_data(config, facts)
    check_bands(config, facts.bands)
    _check_best_metric(config, facts)
    if config.model.data_format == "channels_first" and not facts.supports_channels_first:
        raise UserError(
            "TensorFlow's CPU kernels cannot train with model.data_format=channels_first. "
            "Use channels_last here, or --engine=jax. Checkpoints work with either layout.",
            code="channels_first_on_cpu",
        )
    check_precision(config, facts.supports_full_float32)
    _check_batch_pixels("train", config.train.batch_size // facts.replicas, config.train_shape)
    check_settings(config, user)
    if user.get("model.num_classes", config.model.num_classes) != config.model.num_classes:
        warn("model.num_classes has no effect: it follows the data's classes.", code="unused_key")
    if not config.data.pixel_range:
        config = overrides.apply(config, {"data.pixel_range": facts.pixel_range})
    return with_divisible_eval_batch(config, facts.replicas)


def check_precision(config: Config, supports_full_float32: bool) -> None:
    """Refuses to call a TPU's products float32 if they would be made in bfloat16."""
    asks_for_it = config.runtime.mixed_precision is False and config.runtime.full_float32
    if asks_for_it and not supports_full_float32:
        raise UserError(
            "runtime.mixed_precision=false asks for full float32, but TensorFlow's servers on a "
            "TPU's hosts multiply in bfloat16. For full float32, use --engine=jax. For float32 "
            "activations with bfloat16 products, add --hparam_str=runtime.full_float32=false.",
            code="float32_not_exact",
        )


def check_training(config: Config, replicas: int = 1) -> None:
    """Runs the checks of the training settings that need no data."""
    train = config.train
    _check_batch_divides(config, replicas)
    _check_train_size(config)
    _check_regex("train.varsexp", train.varsexp)
    _check_regex("train.weight_decay_exclude", train.weight_decay_exclude)
    if train.probe and config.data.has_uncounted_split:
        raise UserError(
            "A probe reads each training image once, so the records must be counted. Leave out "
            "data.splits.*.num_images, or train.probe, from --hparam_str.",
            code="probe_needs_count",
        )
    if train.lr_min > train.lr_base:
        raise UserError(
            f"train.lr_min={train.lr_min} is above train.lr_base={train.lr_base}. Lower it.",
            code="bad_config_value",
        )
    steps = config.runtime.profile_steps
    if steps and not (len(steps) == 2 and 0 <= steps[0] < steps[1]):
        raise UserError(
            "runtime.profile_steps takes two steps: where profiling starts, and a later one where "
            "it stops. For example, runtime.profile_steps=100|110.",
            code="bad_config_value",
        )


def check_settings(config: Config, user: Overrides) -> None:
    """Runs the checks that also apply to commands that do not train."""
    if config.data.augname and not _AUGNAME.fullmatch(config.data.augname):
        raise UserError(
            f"Unknown data.augname {config.data.augname!r}. Use randaug, autoaug, ra_aa or None; "
            "effnetv1_ alone or before one of them; or ft, with _randaug, _autoaug or _cutout.",
            code="unknown_name",
        )
    pixel_range = config.data.pixel_range
    if pixel_range and not (len(pixel_range) == 2 and pixel_range[0] < pixel_range[1]):
        raise UserError(
            "data.pixel_range takes the value of black and then that of white, such as 0|4095.",
            code="bad_config_value",
        )
    bands = config.data.bands
    if bands and (len(bands) not in (1, 3) or min(bands) < 1):
        raise UserError(
            "data.bands takes one band or three, counted from 1, such as 4|3|2.",
            code="bad_config_value",
        )
    if config.model.in_channels not in (1, 3):
        raise UserError(
            "model.in_channels takes 3 for a colour model, or 1 for a grey one.",
            code="bad_config_value",
        )
    if config.probe_reads_patches and architectures.model_file(config.model.model_name):
        raise UserError(
            "An attention head needs a built-in model: your own file does its own pooling. Leave "
            "model.pooling and train.choose_pooling out of --hparam_str.",
            code="bad_config_value",
        )
    _check_distillation(config)
    _warn_of_partial_patches(config)
    for name, reason in unused_keys.reasons(config).items():
        if user.get(name) is not None:  # A cleared key asks for nothing.
            warn(f"{name} has no effect: {reason}.", code="unused_key")


def with_divisible_eval_batch(config: Config, replicas: int) -> Config:
    """Returns the config with `eval.batch_size` rounded up to a multiple of `replicas`."""
    _check_batch_pixels("eval", config.eval.batch_size // replicas, config.eval_shape)
    batch_size = math.ceil(config.eval.batch_size / replicas) * replicas
    return overrides.apply(config, {"eval.batch_size": batch_size})


def _check_batch_pixels(section: str, images_per_core: int, shape: ImageShape) -> None:
    if images_per_core * shape.num_pixels > MAX_BATCH_PIXELS:
        raise UserError(
            f"A core's batch of {images_per_core:,} images of {shape.size} px is over the limit "
            f"of {MAX_BATCH_PIXELS:,} pixels. Lower {section}.isize or {section}.batch_size.",
            code="batch_too_large",
        )


def _check_batch_divides(config: Config, replicas: int) -> None:
    train = config.train
    divisor = replicas * train.grad_accum_steps
    if train.batch_size % divisor:
        nearest = max(1, round(train.batch_size / divisor)) * divisor
        raise UserError(
            f"train.batch_size={train.batch_size} does not divide over {replicas} core(s) "
            f"x {train.grad_accum_steps} micro-batch(es). Use a multiple of {divisor}, such as "
            f"{nearest}.",
            code="batch_not_divisible",
        )


def _check_train_size(config: Config) -> None:
    isize = config.train.isize
    shape = config.train_shape
    if shape.short_side < _MIN_TRAIN_SIZE or shape.long_side > MAX_IMAGE_SIZE:
        raise UserError(
            f"train.isize={isize} gives {shape.size} px images. A value of 16 or less is a "
            "ratio to eval.isize, rounded down to a multiple of 16. Give a size in pixels.",
            code="bad_config_value",
        )
    if isize is None:
        return
    if isize > MAX_SIZE_RATIO and isize != int(isize):
        raise UserError(
            f"train.isize={isize} is neither a ratio (16 or less) nor a whole number of pixels.",
            code="bad_config_value",
        )
    if _MAX_PLAUSIBLE_RATIO < isize <= MAX_SIZE_RATIO:
        raise UserError(
            f"train.isize={isize:g} is a ratio to eval.isize, and gives {shape.size} px. "
            f"For {isize:g} px, set eval.isize={isize:g} and train.isize=None in --hparam_str.",
            code="bad_config_value",
        )


def _check_distillation(config: Config) -> None:
    if not config.train.teacher:
        if config.data.unlabelled_dir:
            raise UserError(
                "--unlabelled_dir needs a --teacher to label its images. Train one on the labelled "
                "images first, such as with --dataset_cfg=probe. Or give "
                f"--teacher={catalog.SIGLIP}, which needs only the classes' names.",
                code="unlabelled_needs_teacher",
            )
        return
    if config.train.probe == "only":
        raise UserError(
            "A probe takes no gradient steps, so it cannot learn from a --teacher. Leave out "
            "--dataset_cfg=probe, and give a --model_dir that holds no probe.",
            code="conflicting_flags",
        )
    if config.data.is_unlabelled and not config.data.class_names:
        raise UserError(
            "Give --data_dir, with labelled images. If no image has a label, give --class_names, a "
            "file with a class's name on each line.",
            code="missing_flag",
        )
    if config.data.is_unlabelled and config.train.probe:
        raise UserError(
            "A probe needs labelled images. Give a --data_dir, or leave train.probe out of "
            "--hparam_str.",
            code="conflicting_flags",
        )
    if config.data.has_uncounted_split:
        raise UserError(
            "A teacher labels each training image once, so the records must be counted. Leave out "
            "data.splits.*.num_images from --hparam_str.",
            code="teacher_needs_count",
        )


def _check_regex(name: str, pattern: str | None) -> None:
    try:
        re.compile(pattern or "")
    except re.error as error:
        raise UserError(
            f"{name} is not a regular expression ({error}). A valid one is '.*bias.*'.",
            code="bad_config_value",
        ) from None


def _check_against_data(config: Config, facts: Facts) -> None:
    train, data = config.train, config.data
    if config.total_steps(facts.num_images) < 1:
        raise UserError(
            f"{train.epochs:g} epoch(s) of {facts.num_images} images do not fill one batch of "
            f"{train.batch_size}. Lower --batch_size, or raise --epochs.",
            code="no_full_batch",
        )
    if len(facts.class_names) < 2:
        raise UserError(
            f"The data has one class, {facts.class_names[0]!r}. A classifier needs at least two.",
            code="too_few_classes",
        )
    if facts.multi_label and data.multiclass is False:
        raise UserError(
            "The data has images with several labels. Remove data.multiclass=false.",
            code="bad_config_value",
        )
    if data.pixel_range and facts.pixel_range is not None and facts.pixel_range != data.pixel_range:
        run_range = _format_range(data.pixel_range)
        raise UserError(
            f"The data was converted with --pixel_range={_format_range(facts.pixel_range)}, but "
            f"the run uses {run_range}, so the images would look brighter or darker to the model. "
            f"Convert it with --pixel_range={run_range}, or start a new run without "
            "data.pixel_range.",
            code="pixel_range_mismatch",
        )


def check_bands(config: Config, data_bands: tuple[int, ...] | None) -> None:
    """Refuses data that holds other bands of its images than the model takes."""
    model_bands = config.data.bands or None
    if data_bands == model_bands or config.data.ds_name == "null":
        return
    raise UserError(
        f"The data was converted {_bands_flag(data_bands)}, but the model is for images converted "
        f"{_bands_flag(model_bands)} (its data.bands), so it would see other pixels. Convert them "
        f"{_bands_flag(model_bands)}, or start a new run without data.bands.",
        code="bands_mismatch",
    )


def _bands_flag(bands: tuple[int, ...] | None) -> str:
    return f"with --bands={','.join(map(str, bands))}" if bands else "without --bands"


def _format_range(pixel_range: tuple[float, ...]) -> str:
    return ",".join(f"{value:.10g}" for value in pixel_range)


def _check_best_metric(config: Config, facts: Facts) -> None:
    metric = config.eval.best_metric
    if metric in ("global_ap", "mean_ap") and not config.data.multiclass:
        raise UserError(
            f"eval.best_metric={metric} is for multi-label data. Use acc_top1.",
            code="bad_config_value",
        )
    if metric == "mean_ap" and facts.num_eval_images * len(facts.class_names) > MAX_KEPT_SCORES:
        raise UserError(
            "mean_ap is not computed when the number of evaluation images times the number of "
            f"classes is over {MAX_KEPT_SCORES:,}. Use --hparam_str=eval.best_metric=global_ap.",
            code="bad_config_value",
        )


def _warn_of_partial_patches(config: Config) -> None:
    """Warns if a ViT would drop the pixels past its last complete patch."""
    shape = config.eval_shape
    patch = config.model.patch_size
    if not patch or shape.short_side <= patch:
        return
    rows, columns = shape.height % patch, shape.width % patch
    if rows or columns:
        nearest = ImageShape(*(round(side / patch) * patch for side in shape.sides))
        warn(
            f"At {shape.size} px, {config.model.model_name} does not read an image's last {rows} "
            f"rows and {columns} columns. Make the image size a multiple of {patch}, such as "
            f"{nearest.size}.",
            code="size_not_multiple_of_patch",
        )
