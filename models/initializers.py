"""Kernel initializers that Keras lacks: the identity (Dirac), and patch whitening."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_WHITENING_EPSILON = 5e-4  # Limits how much the directions of low variance amplify noise.
_NEGLIGIBLE_VARIANCE = 1e-7  # Far below the variance of rounding to 8 bits.
# In photos, roughly the correlation between neighbouring pixels, and between colour channels.
_TYPICAL_CORRELATION = 0.9


class CustomInitializer(keras.initializers.Initializer):
    """An initializer that Keras cannot load. It is replaced before a Keras file is exported."""

    def get_config(self) -> dict[str, Any]:
        return {}


class Dirac(CustomInitializer):
    """Makes a convolution copy its input channels to its first output channels.

    `extra_channels` initialises any output channels beyond those.
    """

    def __init__(self, extra_channels: keras.initializers.Initializer) -> None:
        self.extra_channels = extra_channels

    def __call__(self, shape: Sequence[int], dtype: Any = None, **kwargs: Any) -> tf.Tensor:
        height, width, in_channels, out_channels = shape
        identity = np.zeros(shape, np.float32)
        identity[height // 2, width // 2] = np.eye(in_channels, out_channels)
        copies_an_input = np.arange(out_channels) < in_channels
        return tf.where(copies_an_input, identity, self.extra_channels(shape, "float32"))


class Whitening(CustomInitializer):
    """Whitens the patches of typical photos. Training replaces it by one fitted to the data."""

    def __call__(self, shape: Sequence[int], dtype: Any = None, **kwargs: Any) -> tf.Tensor:
        height, width, channels, _ = shape
        between_pixels = np.kron(_correlation_matrix(height), _correlation_matrix(width))
        second_moments = np.kron(between_pixels, _correlation_matrix(channels))
        return tf.constant(whitening_kernel(second_moments, shape))


def _correlation_matrix(size: int) -> np.ndarray:
    """Ones on the diagonal, and the typical correlation elsewhere."""
    return _TYPICAL_CORRELATION + (1 - _TYPICAL_CORRELATION) * np.eye(size)


def whitening_kernel(second_moments: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns a convolution kernel of this shape that applies PCA whitening to image patches.

    `second_moments` is the mean outer product of the flattened patches.
    """
    variances, eigenvectors = np.linalg.eigh(second_moments)
    # Constant directions are dropped, or a model trained on grey images would amplify any colour.
    eigenvectors = eigenvectors * (variances > _NEGLIGIBLE_VARIANCE)
    filters = eigenvectors / np.sqrt(variances + _WHITENING_EPSILON)
    # Each filter comes with its negative, so that the activation after it loses no information.
    return np.hstack([filters, -filters]).reshape(shape).astype(np.float32)
