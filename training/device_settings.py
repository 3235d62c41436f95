"""The settings that follow from where a model runs today, and so are not saved with it."""

from __future__ import annotations

from hparams import Config, overrides, validate
from tpu_utils.runtime import Device


def on_device(config: Config, device: Device) -> Config:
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
