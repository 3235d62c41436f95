"""Winograd's 3x3 convolution (Lavin and Gray, 2015), as matrix products.

It takes up to four times fewer multiplications than the direct one, and so do its gradients. Each
transform is one dense matrix over the whole map, so it pays on small maps with many channels.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_POINTS = (0, 1, -1, 2, -1 / 2)  # With infinity, enough for tiles of 4. Larger ones round badly.
_LARGEST_TILE = len(_POINTS) - 1
_BREAK_EVEN = 0.6  # Of the direct multiplications. Moving the data costs the rest.


class _Transforms(NamedTuple):
    image: np.ndarray  # [points, tiles, pixels].
    kernel: np.ndarray  # [points, taps].
    output: np.ndarray  # [points, tiles, the output's pixels].


def is_faster(x: tf.Tensor, kernel: tf.Tensor, padding: int) -> bool:
    """Whether `conv2d` can take these, and beats the direct convolution."""
    if x.shape.rank != 4 or x.shape[1] != x.shape[2] or kernel.shape[:2] != (3, 3):
        return False
    batch, side, _, inputs = x.shape
    new_side, outputs = side + 2 * padding - 2, kernel.shape[-1]
    count, tile = _tiling(new_side)
    points, taps = (tile + 2) ** 2, 9 * inputs * outputs
    per_point = inputs * outputs + side**2 * inputs + new_side**2 * outputs
    return points * (batch * count**2 * per_point + taps) < _BREAK_EVEN * batch * new_side**2 * taps


def conv2d(x: tf.Tensor, kernel: tf.Tensor, padding: int) -> tf.Tensor:
    """At stride 1, for square maps with the channels last. `padding` is the pixels on each side."""
    side, (inputs, outputs) = x.shape[1], kernel.shape[2:]
    new_side = side + 2 * padding - 2
    transforms = _transforms(side, new_side, padding)
    points = len(transforms.kernel)

    def product(matrix: np.ndarray, y: tf.Tensor) -> tf.Tensor:
        return tf.matmul(matrix.astype(np.float32), tf.reshape(y, [matrix.shape[1], -1]))

    x = product(transforms.image.reshape(-1, side**2), tf.transpose(x, [1, 2, 0, 3]))
    kernel = product(transforms.kernel, kernel)
    y = tf.reshape(x, [points, -1, inputs]) @ tf.reshape(kernel, [points, inputs, outputs])
    y = product(transforms.output.reshape(-1, new_side**2).T, y)
    return tf.transpose(tf.reshape(y, [new_side, new_side, -1, outputs]), [2, 0, 1, 3])


def _tiling(side: int) -> tuple[int, int]:
    """The number of tiles along a side, and their size."""
    count = math.ceil(side / _LARGEST_TILE)
    return count, math.ceil(side / count)


def _transforms(side: int, new_side: int, padding: int) -> _Transforms:
    """Toom-Cook's matrices along one axis, and from them those of both."""
    count, tile = _tiling(new_side)

    def evaluation(terms: int) -> np.ndarray:
        """From a polynomial's coefficients to its values at the points."""
        finite = np.vander(_POINTS[: tile + 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    def of_each_tile(matrix: np.ndarray) -> np.ndarray:
        placed = np.zeros((tile + 2, count, count * tile + 2))
        for index in range(count):
            placed[:, index, index * tile : index * tile + matrix.shape[1]] = matrix
        return placed

    image = of_each_tile(np.linalg.inv(evaluation(tile + 2)).T)[..., padding : padding + side]
    output = of_each_tile(evaluation(tile))[..., :new_side]
    return _Transforms(*(np.kron(matrix, matrix) for matrix in (image, evaluation(3), output)))
