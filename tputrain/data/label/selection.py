"""Chooses the images whose labels would teach a classifier most.

It is greedy k-medoids, with the labelled images as fixed centres: the next image is the one that
brings the others nearest to a labelled image. Once a classifier can be trusted, only the images
with its smallest margins count. So the first questions are typical images of each kind, and the
later ones are hard images that are unlike each other.
"""

from __future__ import annotations

import numpy as np

_NUM_TYPICAL = 1000  # The size of the random sample in which typical images are looked for.
_NUM_HARD = 200
_BATCH_SIZE = 50  # After choosing so many from one sample, it takes another.


def choose(
    embeddings: np.ndarray,
    candidates: np.ndarray,
    labelled: np.ndarray,
    margins: np.ndarray | None,
    count: int,
) -> list[int]:
    """Returns up to `count` of the `candidates`, the most useful first.

    `candidates` and `labelled` are rows of `embeddings`. The candidates are in a random order, and
    `margins` has a value for each.
    """
    if margins is None:
        weights, sample_size = np.ones(len(candidates), np.float32), _NUM_TYPICAL
    else:
        hardest_first = np.argsort(margins)
        candidates = candidates[hardest_first]
        weights, sample_size = 1 - margins[hardest_first], _NUM_HARD

    chosen: list[int] = []
    while len(chosen) < count and len(candidates):
        positions = _medoids(
            _normalised(embeddings[candidates[:sample_size]]),
            weights[:sample_size],
            _normalised(embeddings[np.append(labelled, chosen).astype(int)]),
            min(count - len(chosen), len(candidates), _BATCH_SIZE),
        )
        chosen += candidates[positions].tolist()
        candidates, weights = np.delete(candidates, positions), np.delete(weights, positions)
    return chosen


def _medoids(points: np.ndarray, weights: np.ndarray, centres: np.ndarray, count: int) -> list[int]:
    """Adds centres one at a time, each raising the points' weighted similarity to theirs most."""
    similarities = points @ points.T
    to_nearest_centre = (points @ centres.T).max(axis=1, initial=0)
    positions: list[int] = []
    for _ in range(count):
        gains = np.maximum(similarities - to_nearest_centre, 0) @ weights
        gains[positions] = -1
        positions.append(int(gains.argmax()))
        to_nearest_centre = np.maximum(to_nearest_centre, similarities[positions[-1]])
    return positions


def _normalised(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
