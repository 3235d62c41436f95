"""Settles a run's config and data before anything is written, so that a mistake costs nothing."""

from __future__ import annotations

import dataclasses

import numpy as np

from hparams import resolve, validate
from hparams.facts import Facts
from hparams.resolve import Choices
from input_pipeline import sources
from input_pipeline.source import Source
from models.pretrained import Pretrained
from tpu_utils import access
from tpu_utils.runtime import Device
from training import dry_checks, initial, resuming
from training.plan import Plan
from training.runs import Run


def make(choices: Choices, device: Device, run: Run | None = None, download: bool = True) -> Plan:
    """The plan of a new run, or of `run` if that has begun."""
    if run:
        access.probe(run.folder, write=False)
    if run and run.has_trained():
        saved = resuming.resumed(run, choices)
        source = sources.open_source(saved.config, download=download)
        config = validate.checked(saved.config, _facts(source, device), choices.user)
        return Plan(config, source, saved.recipe)
    if run and run.exists():
        run.read()  # Refuses another program's config.yaml.
    data_config = resolve.data_config(choices)
    source = sources.open_source(data_config, download=download)
    weights = None
    if location := data_config.train.ft_init_ckpt:
        weights = initial.load(location, data_config.train.ft_init_ema)
        choices = dataclasses.replace(choices, pretrained=weights.overrides)
    config = resolve.resolve(choices, _facts(source, device, weights))
    return Plan(config, source, choices.recipe, weights)


def check_without_data(choices: Choices, run: Run) -> None:
    """Finds those of `make`'s mistakes that need no data. `make` will say all else."""
    train = dry_checks.training_config(choices, run).train
    if train.ft_init_ckpt and not run.has_trained():
        with dry_checks.without_warnings():
            initial.load(train.ft_init_ckpt, train.ft_init_ema)


def _facts(source: Source, device: Device, weights: Pretrained | None = None) -> Facts:
    assert source.train is not None
    kernels = [each for each in weights.weights.values() if each.ndim == 4] if weights else []
    return Facts(
        num_images=source.train.num_examples,
        image_side=source.image_side,
        class_names=source.class_names,
        multi_label=source.format.max_labels > 1,
        device=device.kind,
        replicas=device.replicas,
        num_eval_images=source.eval.num_examples if source.eval else 0,
        pixel_range=source.pixel_range,
        kernel_rms=float(np.median([np.sqrt(np.mean(each**2)) for each in kernels] or 0)),
        host_mb=device.host_mb,
    )
