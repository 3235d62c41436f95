"""Finds near-duplicate images, for `convert` to keep in one split and for `audit` to list."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from tputrain.data import neighbours

MAX_IMAGES = 200_000  # `convert` does not search larger sets.

_SIDE = 16
THUMBNAIL_BYTES = _SIDE * _SIDE
_MARGIN = 0.1  # Cut from each edge, where two crops of one scene differ most.
_BLUR_SIGMA = 2  # In the thumbnail's pixels.
_REDUCED_SIDE = 64
BLANK_CONTRAST = 8  # In levels of an 8-bit image.
_BLANK_THUMBNAIL = bytes(THUMBNAIL_BYTES)

_MAX_BURST = 8  # Up to this many near-duplicates are taken for shots of one scene, not for a chain.
_MIN_SCENES = 3


class Rule(NamedTuple):
    """Limits on the cosine distance between near-duplicates.

    In some sets a whole class looks alike, as trousers on a plain ground do. So two images must
    also be much nearer to each other than one of them is to its last neighbour.
    """

    max_distance: float
    max_share_of_last: float
    always_within: float  # Images this near are near-duplicates, whatever their neighbours.


BY_THUMBNAIL = Rule(max_distance=0.2, max_share_of_last=0.3, always_within=0.03)
BY_EMBEDDING = Rule(max_distance=0.07, max_share_of_last=0.25, always_within=0)


class Links(NamedTuple):
    """Pairs of near-duplicates."""

    pairs: np.ndarray  # [links, 2]: the images' positions.
    distances: np.ndarray


def _blur_matrix() -> np.ndarray:
    """Returns the matrix of a Gaussian blur along one axis, which repeats the edge pixels."""
    offsets = np.arange(-4 * _BLUR_SIGMA, 4 * _BLUR_SIGMA + 1)
    weights = np.exp(-0.5 * (offsets / _BLUR_SIGMA) ** 2)
    matrix = np.zeros((_SIDE, _SIDE))
    for row in range(_SIDE):
        np.add.at(matrix[row], np.clip(row + offsets, 0, _SIDE - 1), weights)
    return matrix / weights.sum()


_BLUR = _blur_matrix()


def thumbnail(image: Image.Image) -> bytes:
    """Returns the pattern of an L, RGB or F image as signed bytes: all zero if it is blank.

    The cosine of two thumbnails is their correlation. They are high-pass filtered, since different
    scenes often share their lighting.
    """
    grey = _shrunk_centre(image)
    low, high = float(grey.min()), float(grey.max())
    if not math.isfinite(high - low):
        return _BLANK_THUMBNAIL
    # The first test is the cheap one, and few images pass it.
    if high - low < BLANK_CONTRAST and _is_blank(image):
        return _BLANK_THUMBNAIL
    detail = grey - _BLUR @ grey @ _BLUR.T
    detail -= detail.mean()
    peak = np.abs(detail).max()
    if peak <= 1e-6 * max(-low, high):  # Only rounding errors are left.
        return _BLANK_THUMBNAIL
    return np.rint(detail * (127 / peak)).astype(np.int8).tobytes()


def _shrunk_centre(image: Image.Image) -> np.ndarray:
    # Averaging whole blocks first is several times quicker than filtering every pixel.
    step_x = max(1, image.width // _REDUCED_SIDE)
    step_y = max(1, image.height // _REDUCED_SIDE)
    reduced = image.reduce((step_x, step_y)).convert("F")
    width, height = image.width / step_x, image.height / step_y
    box = (_MARGIN * width, _MARGIN * height, (1 - _MARGIN) * width, (1 - _MARGIN) * height)
    return np.asarray(reduced.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box), np.float64)


def _is_blank(image: Image.Image) -> bool:
    if image.mode == "F":  # Its scale is unknown: the whole picture may lie between 0 and 1.
        return False
    return bool(np.ptp(image.getextrema(), axis=-1).max() < BLANK_CONTRAST)


def thumbnail_links(thumbnails: np.ndarray) -> Links:
    """Returns the near-duplicates among uint8 [n, THUMBNAIL_BYTES]. Blank images have none."""
    # The index and the ties depend on the order of the rows, so search in the order of the bytes.
    as_strings = np.ascontiguousarray(thumbnails).view(f"S{THUMBNAIL_BYTES}").ravel()
    rows = np.argsort(as_strings, kind="stable").astype(np.int32)
    rows = rows[thumbnails.max(axis=1)[rows] > 0]
    if len(rows) < 2:
        return Links(np.empty((0, 2), np.int32), np.empty(0, np.float32))
    first, is_crowded = _search(thumbnails, rows)
    if not is_crowded.any():
        return first

    # The frames of a still video fill the list of neighbours of each other, and of any frame
    # nearby. So search again, with one image in place of each such crowd.
    in_crowd = np.zeros(len(thumbnails), bool)
    in_crowd[rows[is_crowded]] = True
    crowd_of = groups(len(thumbnails), [first.pairs[in_crowd[first.pairs].all(axis=1)]])
    _, kept = np.unique(crowd_of[rows], return_index=True)
    second, _ = _search(thumbnails, rows[np.sort(kept)])
    return Links(
        np.concatenate([first.pairs, second.pairs]),
        np.concatenate([first.distances, second.distances]),
    )


def _search(thumbnails: np.ndarray, rows: np.ndarray) -> tuple[Links, np.ndarray]:
    """Returns the links among `rows`, and for each row whether its list of neighbours is full."""
    near = neighbours.nearest(thumbnails[rows].view(np.int8))
    found = links(near, BY_THUMBNAIL)
    is_crowded = (near.distances < BY_THUMBNAIL.always_within).sum(axis=1) == neighbours.COUNT
    return Links(rows[found.pairs], found.distances), is_crowded


def links(near: neighbours.Neighbours, rule: Rule) -> Links:
    """Returns the neighbours that `rule` takes for near-duplicates, and the equal vectors."""
    last = near.distances[:, -1:]
    limits = np.clip(rule.max_share_of_last * last, rule.always_within, rule.max_distance)
    rows, columns = np.nonzero(near.distances < limits)
    similar = np.stack([rows, near.indexes[rows, columns]], axis=1, dtype=np.int32)
    equal = equal_pairs(near.first_equal)
    return Links(
        np.concatenate([equal, similar], dtype=np.int32),
        np.concatenate([np.zeros(len(equal), np.float32), near.distances[rows, columns]]),
    )


def equal_pairs(keys: np.ndarray) -> np.ndarray:
    """Pairs each image whose key came before with the first image that has it."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    first_of = firsts[inverse]
    repeats = np.flatnonzero(first_of != np.arange(len(keys)))
    return np.column_stack([repeats, first_of[repeats]])


def groups(
    count: int, linked: Iterable[np.ndarray], max_sizes: np.ndarray | None = None
) -> np.ndarray:
    """Returns, for each image, the first image that a chain of pairs joins it to.

    With `max_sizes`, one for each image, the pairs are taken in order, and a pair is skipped if it
    would make too large a group.
    """
    parents = list(range(count))
    sizes = [1] * count
    limits = [count] * count if max_sizes is None else max_sizes.tolist()

    def root(image: int) -> int:
        while parents[image] != image:
            parents[image] = parents[parents[image]]
            image = parents[image]
        return image

    for pairs in linked:
        for one, other in zip(map(int, pairs[:, 0]), map(int, pairs[:, 1]), strict=True):
            first, second = sorted((root(one), root(other)))
            if first != second and sizes[first] + sizes[second] <= limits[first]:
                parents[second] = first
                sizes[first] += sizes[second]
    return np.array([root(image) for image in range(count)], np.int64)


def members(group_of: np.ndarray) -> list[list[int]]:
    """Returns the images of each group that has several."""
    found = collections.defaultdict(list)
    for image in np.flatnonzero(np.bincount(group_of)[group_of] > 1).tolist():
        found[group_of[image]].append(image)
    return list(found.values())


def groups_for_split(thumbnails: np.ndarray, classes: np.ndarray, eval_share: float) -> np.ndarray:
    """Returns, for each image, the position of the first image of its group.

    Chains of near-duplicates form the groups. A chain that would keep a class from being split is
    rebuilt as smaller groups, nearest pair first.

    Args:
        thumbnails: uint8 [n, THUMBNAIL_BYTES].
        classes: int [n].
        eval_share: The smallest share of a split that is drawn.
    """
    count = len(thumbnails)
    pairs, distances = thumbnail_links(thumbnails)
    chain_of = groups(count, [pairs])
    if len(pairs) == 0:
        return chain_of

    max_sizes = np.full(count, count)
    by_class = np.argsort(classes, kind="stable")
    class_starts = np.flatnonzero(np.diff(classes[by_class])) + 1
    for images in np.split(by_class, class_starts):
        needed = max(1, round(eval_share * len(images)))
        too_large = _in_too_large_a_chain(chain_of[images], needed)
        max_sizes[images[too_large]] = max(1, needed // 2)
    is_capped = max_sizes < count
    if not is_capped.any():
        return chain_of

    # A cap is for one class, so the images under it join only images of that class.
    is_same_class = classes[pairs[:, 0]] == classes[pairs[:, 1]]
    usable = np.flatnonzero(is_same_class | ~is_capped[pairs].any(axis=1))
    nearest_first = usable[np.argsort(distances[usable], kind="stable")]
    return groups(count, [pairs[nearest_first]], max_sizes)


def _in_too_large_a_chain(chain_of: np.ndarray, needed: int) -> np.ndarray:
    """Returns which of one class's images are in a chain that must be broken up.

    `needed` is the number of them that an evaluation split should get.
    """
    _, inverse, chain_sizes = np.unique(chain_of, return_inverse=True, return_counts=True)
    sizes = chain_sizes[inverse]
    is_most_of_class = (sizes > len(sizes) / 2) & (sizes > _MAX_BURST)
    is_few_bursts = len(chain_sizes) >= _MIN_SCENES and chain_sizes.max() <= _MAX_BURST
    fits = sizes < 2 * needed  # The split gives a larger group to `train`.
    if is_few_bursts or fits.sum() >= needed:
        return is_most_of_class
    return is_most_of_class | ~fits
