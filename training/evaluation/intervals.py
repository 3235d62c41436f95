"""95% confidence intervals for a share of images, such as a recall, and for a difference of two.

The images of one group, such as ten photos of one part, are not independent trials. So a sample is
first reduced to its effective size: the number of independent images that it is worth (Korn and
Graubard, 1998). An interval for independent trials is then computed for that number.

The functions take a value for each image. `groups` has each image's group, as numbers or strings.
Without it, each image is a group of its own. Without `weights`, all images count the same.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

_UPPER_QUANTILE = 0.975
_Z = statistics.NormalDist().inv_cdf(_UPPER_QUANTILE)
# A few mistakes cannot show whether mistakes come in groups. So the estimate starts from this much
# evidence that they do: about that of one group in which a third of the images are wrong.
_PRIOR_WEIGHT = 0.1
_JACKKNIFE_BLOCKS = 30


def share(
    values: ArrayLike, groups: ArrayLike | None = None, weights: np.ndarray | None = None
) -> list[float]:
    """Returns [low, high] for the mean of `values`, which are booleans or lie from 0 to 1.

    Without groups and weights, this is Wilson's interval. There must be at least one value.
    """
    mean = float(np.average(np.asarray(values, float), weights=weights))
    return wilson(mean, effective_size(values, groups, weights))


def paired_difference(gains: ArrayLike, groups: ArrayLike | None = None) -> list[float]:
    """Returns [low, high] for the mean of `gains`: one model's value minus another's, by image.

    This is Tango's score interval (1998), which holds even if the models seldom disagree. Gains
    between -1 and 1 vary less than it assumes, so for those it is wider than it need be.
    """
    gains = np.asarray(gains, float)
    size = effective_size(gains, groups)
    won = float(np.mean(np.maximum(gains, 0)))
    lost = float(np.mean(np.maximum(-gains, 0)))
    return [_paired_lower_bound(won, lost, size), -_paired_lower_bound(lost, won, size)]


def _paired_lower_bound(won: float, lost: float, size: float) -> float:
    """`won` and `lost` are the shares of images that only one model or the other got right."""
    observed = won - lost

    def excess(difference: float) -> float:
        """How much further the observed difference is above this one than chance allows."""
        # The likeliest share of lost images, given this difference, solves a quadratic equation.
        linear = (2 - won + lost) * difference - won - lost
        constant = -lost * difference * (1 - difference)
        likeliest_lost = (math.sqrt(max(linear**2 - 8 * constant, 0)) - linear) / 4
        variance = max(2 * likeliest_lost + difference * (1 - difference), 0) / size
        return observed - difference - _Z * math.sqrt(variance)

    # The variance can be 0 at the observed difference itself, which would make that a root.
    just_below = observed - 1e-9
    return -1.0 if just_below <= -1 else optimize.brentq(excess, -1, just_below)


def groups_from_hashes(hashes: ArrayLike) -> np.ndarray:
    """Takes the feature `group` of evaluation batches, where -1 means that an image has none."""
    hashes = np.asarray(hashes, np.int64)
    return np.where(hashes >= 0, hashes, -1 - np.arange(len(hashes)))


def wilson(proportion: float, num_trials: float) -> list[float]:
    """Returns [low, high]: the Wilson score interval for a proportion of independent trials."""
    z2_over_n = _Z**2 / num_trials
    centre = (proportion + z2_over_n / 2) / (1 + z2_over_n)
    spread = math.sqrt(z2_over_n * proportion * (1 - proportion) + z2_over_n**2 / 4)
    half_width = spread / (1 + z2_over_n)
    low = max(0.0, centre - half_width)
    high = min(1.0, centre + half_width)
    # At 0 and 1, rounding error could put the proportion itself just outside.
    return [min(low, proportion), max(high, proportion)]


def effective_size(
    values: ArrayLike, groups: ArrayLike | None = None, weights: np.ndarray | None = None
) -> float:
    """Returns how many independent images would give as precise a mean as these do."""
    values = np.asarray(values, float)
    count = len(values)
    _, sizes = _group_totals(values, groups, weights)
    if len(sizes) == 1:
        return 1.0
    typical_size = np.sum(sizes**2) / count  # Of the group that a random image is in.
    # The variance of the sum of the values, as it is, and as it would be without groups.
    variance = (count * standard_error(values, groups, weights)) ** 2
    mean, mean_square = np.average([values, values**2], axis=1, weights=weights)
    independent_variance = count * (mean_square - mean**2)
    design_effect = (variance + _PRIOR_WEIGHT * typical_size**2) / (
        independent_variance + _PRIOR_WEIGHT * typical_size
    )
    # A variance that comes from few groups is itself uncertain.
    design_effect *= (_t_quantile(len(sizes)) / _t_quantile(count)) ** 2
    return float(count / np.clip(design_effect, 1, sizes.max()))


def standard_error(
    values: ArrayLike, groups: ArrayLike | None = None, weights: np.ndarray | None = None
) -> float:
    """Returns the standard error of the mean, by the jackknife: it leaves out each group in turn.

    It is infinite if there is only one group.
    """
    sums, sizes = _group_totals(np.asarray(values, float), groups, weights)
    if len(sizes) == 1:
        return math.inf
    means = (sums.sum() - sums) / (sizes.sum() - sizes)
    deviations = means - sums.sum() / sizes.sum()
    # `fsum` gives the same digits in whichever order the hosts have returned the images.
    return math.sqrt(math.fsum(deviations**2) * (len(sizes) - 1) / len(sizes))


def lower_bound(statistic: Callable[[np.ndarray], float], num_images: int) -> float:
    """Returns a one-sided 95% lower bound of a statistic that need not be a mean, such as mean AP.

    `statistic` takes the indexes of some images. The jackknife leaves out random blocks of them.
    """
    num_blocks = min(num_images, _JACKKNIFE_BLOCKS)
    if num_blocks < 2:
        return -math.inf
    images = np.arange(num_images)
    blocks = np.random.default_rng(0).permutation(num_images) % num_blocks
    estimates = [statistic(images[blocks != left_out]) for left_out in range(num_blocks)]
    error = math.sqrt((num_blocks - 1) * np.var(estimates))
    return statistic(images) - special.stdtrit(num_blocks - 1, 0.95) * error


def _group_totals(
    values: np.ndarray, groups: ArrayLike | None, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each group's sum and size, with the weights scaled to a mean of 1."""
    scaled = np.ones(len(values)) if weights is None else weights / weights.mean()
    if groups is None:
        return scaled * values, scaled
    _, indexes = np.unique(groups, return_inverse=True)
    return np.bincount(indexes, scaled * values), np.bincount(indexes, scaled)


def _t_quantile(sample_size: int) -> float:
    return special.stdtrit(sample_size - 1, _UPPER_QUANTILE)
