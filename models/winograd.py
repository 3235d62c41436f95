"""Winograd's 3x3 convolution (Lavin and Gray, 2015), as matrix products.

It needs up to four times fewer multiplications than direct convolution, and so do its gradients.
Each transform is one dense matrix over the entire feature map, so it is faster only on small maps
with many channels.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

# With infinity, these are enough for tiles of 4. Larger tiles have large rounding errors.
_INTERPOLATION_POINTS = (0, 1, -1, 2, -1 / 2)
_MAX_TILE_SIZE = len(_INTERPOLATION_POINTS) - 1
# Winograd also moves more data, so it wins only below this ratio of multiplications.
_BREAK_EVEN_RATIO = 0.6


class _Transforms(NamedTuple):
    """The matrices between pixels and the Winograd domain, where convolution is a product."""

    image: np.ndarray  # [points, tiles, input pixels].
    kernel: np.ndarray  # [points, kernel taps].
    output: np.ndarray  # [points, tiles, output pixels].


def is_faster(x: tf.Tensor, kernel: tf.Tensor, padding: int) -> bool:
    """Whether `conv2d` supports these shapes, and is faster on them than direct convolution."""
    if x.shape.rank != 4 or x.shape[1] != x.shape[2] or kernel.shape[:2] != (3, 3):
        return False
    batch_size, in_size, _, in_channels = x.shape
    out_size = in_size + 2 * padding - 2
    out_channels = kernel.shape[-1]
    tiles_per_side, tile_size = _tiling(out_size)

    # Costs are numbers of multiplications.
    kernel_elements = 9 * in_channels * out_channels
    direct_cost = batch_size * out_size**2 * kernel_elements
    num_points = (tile_size + 2) ** 2
    num_tiles = batch_size * tiles_per_side**2
    transform_cost = in_size**2 * in_channels + out_size**2 * out_channels
    cost_per_tile = in_channels * out_channels + transform_cost
    winograd_cost = num_points * (num_tiles * cost_per_tile + kernel_elements)
    return winograd_cost < _BREAK_EVEN_RATIO * direct_cost


def conv2d(x: tf.Tensor, kernel: tf.Tensor, padding: int) -> tf.Tensor:
    """Convolves square, channels-last maps at stride 1, with `padding` zeros on each side."""
    in_size = x.shape[1]
    out_size = in_size + 2 * padding - 2
    in_channels, out_channels = kernel.shape[2:]
    transforms = _transforms(in_size, out_size, padding)
    num_points = len(transforms.kernel)

    pixels_first = tf.transpose(x, [1, 2, 0, 3])
    x = _transform(transforms.image.reshape(-1, in_size**2), pixels_first)
    kernel = _transform(transforms.kernel, kernel)
    x = tf.reshape(x, [num_points, -1, in_channels])
    kernel = tf.reshape(kernel, [num_points, in_channels, out_channels])
    y = _transform(transforms.output.reshape(-1, out_size**2).T, x @ kernel)
    y = tf.reshape(y, [out_size, out_size, -1, out_channels])
    return tf.transpose(y, [2, 0, 1, 3])


def _transform(matrix: np.ndarray, x: tf.Tensor) -> tf.Tensor:
    """Multiplies the leading axes of `x` by a constant matrix, and flattens the other axes."""
    return tf.matmul(matrix.astype(np.float32), tf.reshape(x, [matrix.shape[1], -1]))


def _tiling(out_size: int) -> tuple[int, int]:
    """Returns the number of tiles along a side of the output, and the size of a tile."""
    tiles_per_side = math.ceil(out_size / _MAX_TILE_SIZE)
    return tiles_per_side, math.ceil(out_size / tiles_per_side)


def _transforms(in_size: int, out_size: int, padding: int) -> _Transforms:
    """Computes the Toom-Cook matrices for one axis. Kronecker products extend them to two."""
    tiles_per_side, tile_size = _tiling(out_size)
    num_points = tile_size + 2

    def vandermonde(num_coefficients: int) -> np.ndarray:
        """The matrix from a polynomial's coefficients to its values at the points."""
        finite_points = _INTERPOLATION_POINTS[: num_points - 1]
        at_finite_points = np.vander(finite_points, num_coefficients, increasing=True)
        at_infinity = np.eye(num_coefficients)[-1]
        return np.vstack([at_finite_points, at_infinity])

    def repeat_for_tiles(matrix: np.ndarray) -> np.ndarray:
        """Returns [points, tiles, pixels], with one tile's matrix at the offset of each tile."""
        repeated = np.zeros((num_points, tiles_per_side, tiles_per_side * tile_size + 2))
        for tile in range(tiles_per_side):
            start = tile * tile_size
            repeated[:, tile, start : start + matrix.shape[1]] = matrix
        return repeated

    image = repeat_for_tiles(np.linalg.inv(vandermonde(num_points)).T)
    image = image[..., padding : padding + in_size]  # The padding is zeros, so it adds nothing.
    kernel = vandermonde(3)
    output = repeat_for_tiles(vandermonde(tile_size))[..., :out_size]
    return _Transforms(np.kron(image, image), np.kron(kernel, kernel), np.kron(output, output))
