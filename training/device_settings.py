"""Settings that depend on the device. They are not saved, since a run may move to another."""

from __future__ import annotations

import tensorflow as tf

from hparams import Config, overrides, validate
from tpu_utils.runtime import Device


def on_device(config: Config, device: Device) -> Config:
    """Adapts the precision, the data format and the evaluation batch size to `device`."""
    config = with_precision(config, bfloat16=device.has_fast_bfloat16)
    if not device.supports_channels_first:
        config = overrides.apply(config, {"model.data_format": "channels_last"})
    return validate.with_divisible_eval_batch(config, device.replicas)


def with_precision(config: Config, bfloat16: bool) -> Config:
    """Turns mixed precision on or off, unless the user has chosen."""
    if config.runtime.mixed_precision is not None:
        return config
    return overrides.apply(config, {"runtime.mixed_precision": bfloat16})


def set_matmul_precision(config: Config) -> None:
    """Without mixed precision, makes convolutions and matrix products use all bits of float32.

    By default a TPU multiplies float32 in bfloat16, and a newer GPU in TF32. With TF32 off,
    TensorFlow asks XLA for the highest precision on both. The setting is the whole process's, and
    is read when a step is compiled. So each step makes it while it is traced.
    """
    may_use_fewer_bits = config.runtime.mixed_precision or not config.runtime.full_float32
    tf.config.experimental.enable_tensor_float_32_execution(may_use_fewer_bits)


def portable(config: Config) -> Config:
    """Sets float32 and channels-last, which run on every device. Exports use these."""
    changes = {"runtime.mixed_precision": False, "model.data_format": "channels_last"}
    return overrides.apply(config, changes)
