"""Grad-CAM (Selvaraju et al., 2017): the regions of an image that raise a class's logit."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from hparams import Config
from input_pipeline.normalization import normalize
from models import feature_maps

_BATCH_SIZE = 4  # Small, since a backward pass keeps every layer's output in memory.


def heat_maps(
    config: Config, model: keras.Model, images: Sequence[np.ndarray], classes: Sequence[int]
) -> list[np.ndarray]:
    """Returns a heat map for each uint8 image and its class.

    Each is [height, width] at the resolution of the model's last feature map, from 0 to 1.
    """
    maps_and_gradients = tf.function(feature_maps.with_gradients(model), autograph=False)
    results: list[np.ndarray] = []
    for start in range(0, len(images), _BATCH_SIZE):
        # The last batch is filled with repeats. That avoids a second trace, and the CPU kernels
        # that are very slow on a batch of one.
        indices = [i % len(images) for i in range(start, start + _BATCH_SIZE)]
        pixels = tf.constant(np.stack([images[i] for i in indices]), tf.float32)
        batch_classes = tf.constant([classes[i] for i in indices])
        normalized = normalize(pixels, config.model.normalization)
        maps, gradients = maps_and_gradients(normalized, batch_classes)
        channel_weights = tf.reduce_mean(gradients, axis=(1, 2), keepdims=True)
        heat = tf.nn.relu(tf.reduce_sum(maps * channel_weights, axis=-1))
        peak = tf.reduce_max(heat, axis=(1, 2), keepdims=True)
        results.extend(tf.math.divide_no_nan(heat, peak).numpy())
    return results[: len(images)]
