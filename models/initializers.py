"""Kernels that start as something better than noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

_WHITENING_EPSILON = 5e-4  # Keeps directions in which the images hardly vary from being noise.
_NO_VARIANCE = 1e-7  # Far below that of rounding to 8 bits.
_CORRELATION = 0.9  # In photos, about that of neighbouring pixels, and of a pixel's colours.


class OwnInitializer(keras.initializers.Initializer):
    """One that Keras does not know, so that a plain Keras file must leave it out."""

    def get_config(self) -> dict[str, Any]:
        return {}


class Dirac(OwnInitializer):
    """A convolution's first outputs copy its inputs. Any others start as `rest` makes them."""

    def __init__(self, rest: keras.initializers.Initializer) -> None:
        self.rest = rest

    def __call__(self, shape: Sequence[int], dtype: Any = None, **kwargs: Any) -> tf.Tensor:
        height, width, inputs, outputs = shape
        identity = np.zeros(shape, np.float32)
        identity[height // 2, width // 2] = np.eye(inputs, outputs)
        return tf.where(np.arange(outputs) < inputs, identity, self.rest(shape, "float32"))


class Whitening(OwnInitializer):
    """Whitens the patches of typical photos. A run replaces it by the kernel of its own images."""

    def __call__(self, shape: Sequence[int], dtype: Any = None, **kwargs: Any) -> tf.Tensor:
        rows, columns, colours = (_CORRELATION + (1 - _CORRELATION) * np.eye(n) for n in shape[:3])
        return tf.constant(whitening_kernel(np.kron(np.kron(rows, columns), colours), shape))


def whitening_kernel(moments: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """From the mean of the flattened patches' outer products.

    Each filter comes with its negative, so that the activation after it loses nothing. What never
    varies is dropped, or a model of grey images would magnify any tint that it is later shown.
    """
    variances, directions = np.linalg.eigh(moments)
    filters = directions * (variances > _NO_VARIANCE) / np.sqrt(variances + _WHITENING_EPSILON)
    return np.hstack([filters, -filters]).reshape(shape).astype(np.float32)
