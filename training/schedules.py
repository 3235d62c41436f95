"""The learning rate and the weight decay, as functions of the step."""

from __future__ import annotations

import math

import tensorflow as tf

from hparams import Config
from hparams.config import BASE_BATCH_SIZE

# The fractions of a run at which the `step` schedule drops, as in the 90-epoch ResNet recipe.
_STEP_BOUNDARIES = (30 / 90, 60 / 90, 80 / 90)


def learning_rate(config: Config, num_images: int, step: tf.Tensor | int) -> tf.Tensor:
    """Warms up linearly, then decays by `train.lr_sched`. It scales with the batch size."""
    train = config.train
    step = tf.cast(step, tf.float32)
    warmup_steps = int(train.lr_warmup_epoch * config.steps_per_epoch(num_images))
    decay_start = warmup_steps if train.lr_decay_after_warmup else 0
    decay = _decay_factor(config, num_images, step, decay_start)

    batch_scale = train.batch_size / BASE_BATCH_SIZE
    peak_rate = train.lr_base * batch_scale
    decayed_rate = tf.maximum(peak_rate * decay, train.lr_min * batch_scale)
    return tf.where(step < warmup_steps, peak_rate * step / max(warmup_steps, 1), decayed_rate)


def _decay_factor(config: Config, num_images: int, step: tf.Tensor, start: int) -> tf.Tensor:
    """Returns the fraction of the peak learning rate, for a decay that begins at step `start`."""
    train = config.train
    progress = tf.maximum(step - start, 0) / max(config.total_steps(num_images) - start, 1)
    if train.lr_sched == "constant":
        return 1.0
    if train.lr_sched == "cosine":
        return (1 + tf.cos(math.pi * progress)) / 2
    if train.lr_sched == "linear":
        return 1 - progress
    if train.lr_sched == "polynomial":
        return (1 - progress) ** 2
    if train.lr_sched == "step":
        num_drops = tf.reduce_sum(tf.cast(progress >= _STEP_BOUNDARIES, tf.float32))
        return 0.1**num_drops
    assert train.lr_sched == "exponential"
    steps_per_drop = config.steps_per_epoch(num_images) * train.lr_decay_epoch
    return train.lr_decay_factor ** tf.floor((step - start) / steps_per_drop)


def weight_decay(config: Config, num_images: int, step: tf.Tensor) -> tf.Tensor:
    """Is constant, or grows linearly over the run if `train.weight_decay_inc` is set."""
    progress = tf.cast(step, tf.float32) / config.total_steps(num_images)
    return config.train.weight_decay * (1 + config.train.weight_decay_inc * progress)
