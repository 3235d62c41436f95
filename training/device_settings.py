"""Settings that depend on the device. They are not saved, since a run may move to another."""

from __future__ import annotations

from hparams import Config, overrides, validate
from tpu_utils.runtime import Device


def on_device(config: Config, device: Device) -> Config:
    """Adapts the precision, the data format and the evaluation batch size to `device`."""
    config = with_precision(config, on_tpu=device.kind == "tpu")
    if device.kind == "cpu":
        config = overrides.apply(config, {"model.data_format": "channels_last"})
    return validate.with_divisible_eval_batch(config, device.replicas)


def with_precision(config: Config, on_tpu: bool) -> Config:
    """Turns mixed precision on for a TPU and off otherwise, unless the user has chosen."""
    if config.runtime.mixed_precision is not None:
        return config
    return overrides.apply(config, {"runtime.mixed_precision": on_tpu})


def portable(config: Config) -> Config:
    """Sets float32 and channels-last, which run on every device. Exports use these."""
    changes = {"runtime.mixed_precision": False, "model.data_format": "channels_last"}
    return overrides.apply(config, changes)
