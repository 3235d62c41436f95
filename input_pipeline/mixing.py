"""Mixup and CutMix. They run on the device, so that the host can send uint8 and integer labels.

Each example is mixed with its partner: the example at the same position in the reversed batch. If
both methods are on, the first half of the batch gets mixup and the second half CutMix, and each
half is reversed by itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from hparams.config import DataConfig
from tpu_utils import random

Key = Callable[[str], tf.Tensor]  # Returns the stateless seed for a named purpose.


class Mixed(NamedTuple):
    images: tf.Tensor
    share: tf.Tensor  # [batch]: lambda, the fraction of each image that is the example's own.
    partners: list[int]  # The index of the example that the rest of each image came from.


def is_on(data: DataConfig) -> bool:
    """Whether mixup or CutMix is enabled."""
    return bool(data.mixup_alpha or data.cutmix_alpha)


def mix(images: tf.Tensor, data: DataConfig, key: Key) -> Mixed:
    """Mixes a batch of square float images, NHWC."""
    batch_size = images.shape[0]
    if not data.cutmix_alpha:
        num_mixup = batch_size
    elif data.mixup_alpha:
        num_mixup = batch_size // 2
    else:
        num_mixup = 0

    parts = []
    if num_mixup > 0:
        parts.append(_mixup(images[:num_mixup], data.mixup_alpha, key))
    if num_mixup < batch_size:
        parts.append(_cutmix(images[num_mixup:], data.cutmix_alpha, key))
    mixed_images, shares = zip(*parts, strict=True)
    partners = list(reversed(range(num_mixup))) + list(reversed(range(num_mixup, batch_size)))
    return Mixed(tf.concat(mixed_images, 0), tf.concat(shares, 0), partners)


def _mixup(images: tf.Tensor, alpha: float, key: Key) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the blended images, and each example's own share, which is at least a half."""
    sample = beta(alpha, images.shape[0], lambda purpose: key(f"mixup/{purpose}"))
    share = tf.maximum(sample, 1 - sample)
    weight = share[:, None, None, None]
    return weight * images + (1 - weight) * tf.reverse(images, [0]), share


def _cutmix(images: tf.Tensor, alpha: float, key: Key) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the images with a square from the partner pasted in, and the share that is left."""
    batch_size, side = images.shape[:2]
    sample = beta(alpha, batch_size, lambda purpose: key(f"cutmix/{purpose}"))
    half_box_side = tf.sqrt(1 - sample) * side / 2
    centre = random.uniform([2, batch_size, 1], key("cutmix/centre")) * side
    distance = tf.abs(tf.range(side, dtype=tf.float32) + 0.5 - centre)
    is_inside = distance < half_box_side[:, None]  # [2, batch, side]: rows, then columns.
    is_in_box = is_inside[0][:, :, None, None] & is_inside[1][:, None, :, None]
    # Measured, since the image's edges may clip the box.
    box_area = tf.reduce_prod(tf.reduce_mean(tf.cast(is_inside, tf.float32), -1), 0)
    return tf.where(is_in_box, tf.reverse(images, [0]), images), 1 - box_area


def beta(alpha: float, size: int, key: Key) -> tf.Tensor:
    """Returns `size` samples of Beta(alpha, alpha), using only ops that every TPU can compile.

    A sample is X / (X + Y) for two Gamma(alpha) samples, which come from Marsaglia and Tsang's
    rejection method. That accepts 95% of its candidates, so all of eight fail with a probability
    of 4e-11, and no loop is needed. It works in logarithms, since a small alpha would underflow.
    """
    # The method needs a shape over 1, so it samples Gamma(alpha + 1) and then scales down.
    d = alpha + 2 / 3  # As the paper names it: the shape minus 1/3.
    shape = [2, size, 8]  # X and Y, samples, candidates.
    normal = random.normal(shape, key("normal"))
    candidates = tf.maximum(1 + normal / (9 * d) ** 0.5, 1e-6) ** 3
    threshold = normal**2 / 2 + d * (1 - candidates + tf.math.log(candidates))
    accepted = tf.cast(tf.math.log(random.uniform(shape, key("accept"))) < threshold, tf.float32)
    first_accepted = accepted * tf.cast(tf.equal(tf.cumsum(accepted, -1), 1), tf.float32)
    log_scale = tf.math.log1p(-random.uniform([2, size], key("scale"))) / alpha
    log_gamma = tf.reduce_sum(first_accepted * tf.math.log(candidates), -1) + log_scale
    return tf.sigmoid(log_gamma[0] - log_gamma[1])
