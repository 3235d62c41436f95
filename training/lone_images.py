"""Keeps a batch of one image away from oneDNN.

For one image, TensorFlow 2.22 leaves a convolution's weights in a layout for which oneDNN has no
AVX2 kernel. Its fallback takes seconds where two images take milliseconds.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hparams import errors
from tpu_utils.runtime import Device


def paired(answer: Callable[[tf.Tensor], Any], batch: Any) -> Any:
    """`answer(batch)`, where a lone image goes in twice."""
    if len(batch) > 1:
        return answer(tf.convert_to_tensor(batch))
    return tf.nest.map_structure(lambda both: both[:1], answer(tf.concat([batch, batch], 0)))


def warn(device: Device, images: int, fix: str) -> None:
    """For a step whose size the user chose: `images` to a pass, over all replicas."""
    at_risk = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" and device.kind == "cpu"
    at_risk &= device.engine != "jax"  # XLA has kernels of its own.
    if at_risk and images == device.replicas and not tf.__version__.startswith("2.15"):
        errors.warn(
            (
                "On some processors, one image at a time is hundreds of times slower than two. "
                "%s, or set TF_ENABLE_ONEDNN_OPTS=0."
            )
            % (fix,),
            code="slow_batch_of_one",
        )
