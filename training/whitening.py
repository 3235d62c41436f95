"""Fits a model's frozen first layer to the training images, before the first step."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from hparams import Config, overrides
from input_pipeline.datasets import train_dataset
from input_pipeline.normalization import normalize
from input_pipeline.source import Source
from models.initializers import whitening_kernel

_SAMPLE_SIZE = 1024
_BATCH_SIZE = 16
# So that no more is read than the sample needs, and nothing is painted over the images.
_PLAIN_INPUT = {
    "data.cache": False,
    "data.shuffle_mb": 1,
    "data.augname": None,
    "data.erase_prob": 0,
    "runtime.transpose_input": False,
}


def fit(kernel: tf.Variable, config: Config, source: Source) -> None:
    assert source.train is not None
    side, count = kernel.shape[0], min(_SAMPLE_SIZE, source.train.num_examples)
    config = overrides.apply(config, _PLAIN_INPUT, {"data.preprocessing": config.preprocessing})
    batches = train_dataset(config, source, batch_size=_BATCH_SIZE).take(-(-count // _BATCH_SIZE))
    moments = []
    for features, _ in batches:
        images = normalize(tf.cast(features["image"], tf.float32), config.model.normalization)
        patches = tf.image.extract_patches(images, [1, side, side, 1], [1] * 4, [1] * 4, "VALID")
        rows = patches.numpy().reshape(-1, patches.shape[-1]).astype(np.float64)
        moments.append(rows.T @ rows / len(rows))
    kernel.assign(whitening_kernel(np.mean(moments, 0), kernel.shape))
