"""The learning rate and the weight decay, as functions of the step."""

from __future__ import annotations

import math

import tensorflow as tf

from hparams import Config
from hparams.config import BASE_BATCH_SIZE

_STEP_DROPS = (30 / 90, 60 / 90, 80 / 90)  # The 90-epoch ResNet recipe's, as shares of the run.


def learning_rate(config: Config, num_images: int, step: tf.Tensor | int) -> tf.Tensor:
    train = config.train
    now = tf.cast(step, tf.float32)
    epoch_steps = config.steps_per_epoch(num_images)
    warmup = int(train.lr_warmup_epoch * epoch_steps)
    start = warmup if train.lr_decay_after_warmup else 0
    done = tf.maximum(now - start, 0) / max(config.total_steps(num_images) - start, 1)
    decay = {
        "constant": lambda: 1.0,
        "cosine": lambda: (1 + tf.cos(math.pi * done)) / 2,
        "linear": lambda: 1 - done,
        "polynomial": lambda: (1 - done) ** 2,
        "step": lambda: 0.1 ** tf.reduce_sum(tf.cast(done >= _STEP_DROPS, tf.float32)),
        "exponential": lambda: (
            train.lr_decay_factor ** tf.floor((now - start) / (epoch_steps * train.lr_decay_epoch))
        ),
    }[train.lr_sched]()
    scale = train.batch_size / BASE_BATCH_SIZE
    rate = tf.maximum(train.lr_base * scale * decay, train.lr_min * scale)
    return tf.where(now < warmup, train.lr_base * scale * now / max(warmup, 1), rate)


def weight_decay(config: Config, num_images: int, step: tf.Tensor) -> tf.Tensor:
    done = tf.cast(step, tf.float32) / config.total_steps(num_images)
    return config.train.weight_decay * (1 + config.train.weight_decay_inc * done)
