"""Evaluation's examples and a checkpoint's answers, one batch at a time, outside any engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from hparams import Config, overrides
from input_pipeline.datasets import Batch, eval_dataset
from input_pipeline.source import Source
from training import device_settings, lone_images
from training.evaluation import metrics
from training.state import restored_model

BATCH_SIZE = 32


def batches(config: Config, source: Source, limit: int) -> Iterator[Batch]:
    """The first `limit` examples of the evaluation split, as untransposed arrays, with `file`."""
    assert source.eval is not None
    count = min(limit, source.eval.num_examples)
    config = overrides.apply(config, {"runtime.transpose_input": False})
    dataset = eval_dataset(config, source, batch_size=BATCH_SIZE, with_files=True)
    for left, batch in zip(range(count, 0, -BATCH_SIZE), dataset, strict=False):
        yield tf.nest.pack_sequence_as(batch, [x.numpy()[:left] for x in tf.nest.flatten(batch)])


def classifier(config: Config, prefix: str) -> Callable[[np.ndarray], tf.Tensor]:
    """From uint8 images to logits, in float32."""
    config = device_settings.portable(config)
    model = restored_model(config, prefix)
    images = tf.TensorSpec([None, config.eval.isize, config.eval.isize, 3], tf.uint8)
    forward = tf.function(lambda x: metrics.forward(config, model, x), [images], autograph=False)
    return functools.partial(lone_images.paired, forward)
