"""A run's config and data, for evaluating or exporting it."""

from __future__ import annotations

import logging

from hparams import Config, overrides, validate
from hparams.overrides import Overrides
from input_pipeline import sources
from input_pipeline.source import Source
from training import resuming
from training.runs import Run, Saved

_log = logging.getLogger(__name__)


def for_inference(run: Run, saved: Saved, user: Overrides) -> Config:
    """A run's config for evaluation. `train.ema_decay=0` asks for the weights as trained."""
    config = resuming.overridden(run, saved, user, fixed=("train.loss_type",))
    if config.train.ema_decay and not saved.config.train.ema_decay:
        raise resuming.another_run(run, "train.ema_decay", 0, config.train.ema_decay)
    for name, value in user.items():
        trains = name.startswith("train.") and name != "train.ema_decay"
        if trains and value != overrides.get(saved.config, name):
            _log.warning("%s has no effect: nothing is being trained.", name)
    if config.eval.tta and not config.data.flip:
        _log.warning(
            "The run has data.flip off, so --tta shows the model mirror images that it never saw, "
            "and may lower its accuracy."
        )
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
