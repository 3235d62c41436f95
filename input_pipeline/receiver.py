"""Preprocessing for serving. It is the same as for evaluation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hparams import Config
from input_pipeline import preprocessing

IMAGE_BYTES = "image_bytes"
IMAGES = "images"


def images_from_bytes(files: tf.Tensor, config: Config) -> tf.Tensor:
    """Decodes and resizes a batch of encoded image files, to uint8 [batch, size, size, 3]."""
    size = config.eval.isize
    return tf.map_fn(
        lambda content: preprocessing.for_evaluation(content, config),
        files,
        fn_output_signature=tf.TensorSpec([size, size, 3], tf.uint8),
        parallel_iterations=16,
    )


def serving_input_receiver_fn(config: Config) -> Callable[[], Any]:
    """The function that `TPUEstimator.export_saved_model` takes, for a model of this config."""

    def receiver() -> Any:
        files = tf.compat.v1.placeholder(tf.string, [None], name=IMAGE_BYTES)
        images = tf.identity(images_from_bytes(files, config), name=IMAGES)
        return tf.estimator.export.ServingInputReceiver(
            features={"image": images},
            receiver_tensors={IMAGE_BYTES: files},
            receiver_tensors_alternatives={IMAGES: {IMAGES: images}},
        )

    return receiver
