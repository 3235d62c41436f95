"""A run's config and data, for evaluating or exporting it."""

from __future__ import annotations

from collections.abc import Sequence

from hparams import Config, errors, overrides, validate
from hparams.errors import UserError
from hparams.overrides import Overrides
from input_pipeline import sources
from input_pipeline.source import Source
from training.run import resuming
from training.run.folder import Run, RunRecord

# What an export without `data.pixel_range` assumes for 16-bit images and for float images.
_DEFAULT_PIXEL_RANGES = [(0.0, 65535.0), (0.0, 1.0)]


def for_inference(run: Run, saved: RunRecord, user: Overrides) -> Config:
    """Applies the user's overrides to a run's config, for evaluation or export.

    `train.ema_decay=0` selects the raw weights rather than their moving average.
    """
    config = resuming.apply_overrides(run, saved, user, frozen_keys=["train.loss_type"])
    if config.train.ema_decay and not saved.config.train.ema_decay:
        raise resuming.conflict_error(run, "train.ema_decay", 0, config.train.ema_decay)

    inference_overrides = {}
    for name, value in user.items():
        if not name.startswith("train."):
            inference_overrides[name] = value
        elif name != "train.ema_decay" and value != overrides.get(saved.config, name):
            errors.warn(f"{name} has no effect: nothing is being trained.", code="unused_key")
    if config.eval.tta and not config.data.flip:
        errors.warn(
            "The run was trained with data.flip off, so --tta shows the model mirror images that "
            "it never saw, and may lower its accuracy.",
            code="tta_without_flip",
        )
    validate.check_settings(config, inference_overrides)
    return config


def open_for_scoring(config: Config, download: bool = True) -> Source:
    """Opens the evaluation split. Its bands and pixel range must be the exported model's."""
    source = sources.open_source(config, train=False, download=download)
    validate.check_bands(config, source.bands)
    model_ranges = [config.data.pixel_range] if config.data.pixel_range else _DEFAULT_PIXEL_RANGES
    if source.pixel_range is None or source.pixel_range in model_ranges:
        return source
    model_range = _format_range(model_ranges[0], separator=",")
    data_range = _format_range(source.pixel_range, separator=",")
    data_range_as_override = _format_range(source.pixel_range, separator="|")
    raise UserError(
        f"{source.folder} was converted with --pixel_range={data_range}, but the model is served "
        f"with {model_range}, so it would see these images brighter or darker. Convert them with "
        f"--pixel_range={model_range}, or give both `eval` and `export` "
        f"--hparam_str='data.pixel_range={data_range_as_override}'.",
        code="pixel_range_mismatch",
    )


def _format_range(pixel_range: Sequence[float], separator: str) -> str:
    return separator.join(f"{value:.10g}" for value in pixel_range)
