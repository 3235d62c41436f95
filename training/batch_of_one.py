"""Avoids batches of one image, which can be very slow with oneDNN.

For a batch of one, TensorFlow 2.22 does not reorder a convolution's weights unless they are
constants, and oneDNN has no AVX2 kernel for their stored layout. Its fallback takes seconds, where
a batch of two takes milliseconds. `models.serving_layers` keeps it out of a SavedModel.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hparams import errors
from tpu_utils.runtime import Device


def is_conv_kernel(variable: tf.Variable) -> bool:
    """Whether the variable has the shape of a kernel that is affected. A depthwise one is not."""
    return variable.shape.rank == 4 and variable.shape[-1] > 1


def call_with_two_or_more(predict: Callable[[tf.Tensor], Any], batch: Any) -> Any:
    """Returns `predict(batch)`. A single image is duplicated, and the copy's outputs dropped."""
    if len(batch) > 1:
        return predict(tf.convert_to_tensor(batch))
    outputs = predict(tf.concat([batch, batch], axis=0))
    return tf.nest.map_structure(lambda output: output[:1], outputs)


def warn(device: Device, batch_size: int, fix: str) -> None:
    """Warns if the user's `batch_size` gives each replica one image, where that is slow."""
    uses_onednn = (
        os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
        and device.kind == "cpu"
        and device.engine != "jax"  # XLA has kernels of its own.
    )
    is_affected_version = not tf.__version__.startswith("2.15")
    if uses_onednn and is_affected_version and batch_size == device.replicas:
        errors.warn(
            "On some processors, a batch of one image is hundreds of times slower than a batch of "
            f"two. {fix}, or set TF_ENABLE_ONEDNN_OPTS=0.",
            code="slow_batch_of_one",
        )
