"""Checks of a training command that need no data, no weights and no TensorFlow.

`planning` repeats them. They run first so that a mistake is reported at once.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from hparams import Config, architectures, resolve, validate
from hparams.resolve import Choices
from tpu_utils import access
from training.run import resuming
from training.run.folder import Run


def training_config(choices: Choices, run: Run | None) -> Config:
    """Validates and returns the config with which `run` would resume.

    For a new run, the config lacks the settings that depend on the data.
    """
    with without_warnings():
        if run:
            access.check(run.folder, write=False)
        if run and run.has_trained():
            config = resuming.resumed(run, choices).config
        else:
            if run:
                run.check_config_is_ours()
            config = resolve.data_config(choices)
            model_name = choices.user.get("model.model_name")
            if model_name:
                architectures.defaults(model_name)  # Raises for an unknown name.
        validate.check_settings(config, {})
    return config


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Silences logs and warnings in a check that is repeated later, so each is shown once."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)
