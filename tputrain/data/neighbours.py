"""Finds each vector's nearest neighbours by cosine distance."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import threadpoolctl

COUNT = 20
_MAX_EXACT = 2000  # Up to this many vectors, comparing all pairs is quicker than an index.
_PCA_SAMPLE_SIZE = 2000
_PCA_COMPONENTS = 64
_SEARCH_DEPTH = 32
_BATCH_SIZE = 256


class Neighbours(NamedTuple):
    """One row for each vector, nearest first. Equal vectors count as one: the first of them."""

    first_equal: np.ndarray  # The position of the first vector that equals this one.
    indexes: np.ndarray
    distances: np.ndarray  # One minus the cosine.


def nearest(vectors: np.ndarray) -> Neighbours:
    """Returns up to `COUNT` neighbours of each vector, the same on any number of cores.

    A vector of zeros is at a distance of 1 from all others.
    """
    # Many equal vectors would link only to each other, and cut the index in two.
    first_equal = _first_equal(vectors)
    distinct, row_of = np.unique(first_equal, return_inverse=True)
    if len(distinct) < len(vectors):
        vectors = vectors[distinct]
    count = min(COUNT + 1, len(vectors))  # Each vector also finds itself.
    search = _exact_search if len(vectors) <= _MAX_EXACT else _approximate_search
    indexes = np.empty((len(vectors), count - 1), np.int32)
    distances = np.empty(indexes.shape, np.float32)
    # BLAS rounds differently on different numbers of threads.
    with threadpoolctl.threadpool_limits(1, "blas"):
        for rows, candidates in search(vectors, count):
            measured = _distances(vectors[rows], vectors[candidates])
            measured[candidates == rows[:, None]] = np.inf
            order = np.argsort(measured, axis=1, kind="stable")[:, :-1]
            indexes[rows] = distinct[np.take_along_axis(candidates, order, 1)]
            distances[rows] = np.take_along_axis(measured, order, 1)
    return Neighbours(first_equal, indexes[row_of], distances[row_of])


def _first_equal(vectors: np.ndarray) -> np.ndarray:
    firsts: dict[int, int] = {}
    return np.array([firsts.setdefault(hash(x.tobytes()), i) for i, x in enumerate(vectors)])


def _exact_search(vectors: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields batches of positions, with the positions of the `count` vectors nearest to each."""
    units = _normalised(vectors)
    for rows in _batches(np.arange(len(units))):
        yield rows, np.argpartition(-units[rows] @ units.T, count - 1)[:, :count]


def _approximate_search(vectors: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Like `_exact_search`, but from an HNSW index of the vectors' principal components."""
    # Importing these takes longer than searching a small set.
    import voyager
    from scipy import spatial

    stride = -(-len(vectors) // _PCA_SAMPLE_SIZE)
    sample = _normalised(vectors[::stride])
    axes = np.linalg.eigh(sample.T @ sample)[1][:, -_PCA_COMPONENTS:]
    points = np.empty((len(vectors), axes.shape[1]), np.float32)
    for rows in _batches(np.arange(len(vectors))):
        points[rows] = _normalised(vectors[rows]) @ axes

    # In a k-d tree's order, each point needs mostly the memory that the one before it has cached.
    order = spatial.KDTree(points[:, -8:]).indices
    index = voyager.Index(
        voyager.Space.Euclidean,
        points.shape[1],
        ef_construction=_SEARCH_DEPTH,
        max_elements=len(points),
    )
    for rows in _batches(order):
        # With more threads, the graph differs from run to run.
        index.add_items(points[rows], ids=rows.tolist(), num_threads=1)
    for rows in _batches(order):
        found, _ = index.query(points[rows], count, query_ef=_SEARCH_DEPTH)
        yield rows, found.astype(np.int64)


def _distances(vectors: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Returns [n, k] cosine distances, from vectors [n, width] and candidates [n, k, width]."""
    cosines = np.einsum("nw,nkw->nk", _normalised(vectors), _normalised(candidates))
    return np.maximum(1 - cosines, 0)


def _normalised(vectors: np.ndarray) -> np.ndarray:
    units = vectors.astype(np.float32)
    lengths = np.sqrt(np.einsum("...w,...w->...", units, units))
    units /= np.maximum(lengths, 1e-30)[..., None]
    return units


def _batches(array: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(array), _BATCH_SIZE):
        yield array[start : start + _BATCH_SIZE]
