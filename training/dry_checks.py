"""Those of planning's checks that need no data, no weights and no TensorFlow."""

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
    """The config of `run` if that has begun, or else as much of a new one's as needs no data."""
    with without_warnings():
        if run:
            access.probe(run.folder, write=False)
        if run and run.has_trained():
            config = resuming.resumed(run, choices).config
        else:
            if run and run.exists():
                run.read()  # Refuses another program's config.yaml.
            config = resolve.data_config(choices)
            if name := choices.user.get("model.model_name"):
                architectures.defaults(name)
        validate.check_settings(config, {})
    return config


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """For checks that are made again later, and will then say all else."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
