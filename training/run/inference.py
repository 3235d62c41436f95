"""A run's config and data, for evaluating or exporting it."""

from __future__ import annotations

from hparams import Config, errors, overrides, validate
from hparams.errors import UserError
from hparams.overrides import Overrides
from input_pipeline import sources
from input_pipeline.source import Source
from training.run import resuming
from training.run.folder import Run, Saved

# An export that has no range of its own takes these for 16-bit files and for floats.
_RANGES_OF_LONE_FILES = [(0.0, 65535.0), (0.0, 1.0)]


def for_inference(run: Run, saved: Saved, user: Overrides) -> Config:
    """A run's config for evaluation. `train.ema_decay=0` asks for the weights as trained."""
    config = resuming.overridden(run, saved, user, fixed=["train.loss_type"])
    if config.train.ema_decay and not saved.config.train.ema_decay:
        raise resuming.another_run(run, "train.ema_decay", 0, config.train.ema_decay)
    for name, value in user.items():
        trains = name.startswith("train.") and name != "train.ema_decay"
        if trains and value != overrides.get(saved.config, name):
            errors.warn(
                ("%s has no effect: nothing is being trained.") % (name,), code="unused_key"
            )
    if config.eval.tta and not config.data.flip:
        errors.warn(
            "The run has data.flip off, so --tta shows the model mirror images that it never saw, "
            "and may lower its accuracy.",
            code="tta_without_flip",
        )
    validate.check_settings(config, {k: v for k, v in user.items() if not k.startswith("train.")})
    return config


def open_for_scoring(config: Config, download: bool = True) -> Source:
    source = sources.open_source(config, train=False, download=download)
    ours, theirs = config.data.pixel_range, source.pixel_range
    if theirs is None or theirs in ([ours] if ours else _RANGES_OF_LONE_FILES):
        return source
    needed = "{:.10g},{:.10g}".format(*(ours or _RANGES_OF_LONE_FILES[0]))
    stated = "{:.10g},{:.10g}".format(*theirs)
    raise UserError(
        f"{source.folder} was converted with --pixel_range={stated}, and the model is served with "
        f"{needed}, so it would see these images brighter or darker. Convert them with "
        f"--pixel_range={needed}, or give both `eval` and `export` "
        f"--hparam_str='data.pixel_range={stated.replace(',', '|')}'.",
        code="pixel_range_mismatch",
    )
