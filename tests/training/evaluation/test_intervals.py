"""The intervals, against SciPy, published values, and seeded simulations."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

from training.evaluation import intervals

MARGIN = 0.02
REPEATS = 1000


class Sample(NamedTuple):
    num_groups: int
    group_size: int | None  # None means uneven groups, of 10 images on average.
    correlation: float  # Between the outcomes of two images of one group.


QUICK = [Sample(200, 1, 0), Sample(15, 10, 0.3)]
GRID = [
    *(Sample(count, 1, 0) for count in (100, 400, 2000)),
    *itertools.starmap(Sample, itertools.product((15, 60), (4, 10, 30, None), (0, 0.1, 0.3, 0.7))),
]
SAMPLES = QUICK + [pytest.param(x, marks=pytest.mark.slow) for x in GRID if x not in QUICK]


def draw(rng, shares, num_groups, group_size, correlation):
    """Draws each image's outcome, by its index in `shares`. Returns the outcomes and the groups."""
    sizes = np.full(num_groups, group_size) if group_size else rng.geometric(0.1, num_groups)
    by_group = np.tile(shares, (num_groups, 1))
    if correlation:
        by_group = rng.dirichlet(np.multiply(shares, 1 / correlation - 1), num_groups)
    groups = np.repeat(np.arange(num_groups), sizes)
    outcomes = (rng.random((len(groups), 1)) > by_group.cumsum(axis=1)[groups, :-1]).sum(axis=1)
    return outcomes, groups


def share_coverage(accuracy, sample):
    rng = np.random.default_rng(0)
    num_covered = 0
    for _ in range(REPEATS):
        low, high = intervals.share(*draw(rng, [1 - accuracy, accuracy], *sample))
        num_covered += low <= accuracy <= high
    return num_covered / REPEATS


def paired_rates(fixed, sample):
    """The new model is worse by the margin. Returns the coverage, and how often the gate passes."""
    rng = np.random.default_rng(0)
    shares = [fixed + MARGIN, 1 - 2 * fixed - MARGIN, fixed]
    num_covered = num_passed = 0
    for _ in range(REPEATS):
        outcomes, groups = draw(rng, shares, *sample)
        low, high = intervals.paired_difference(outcomes - 1, groups)
        num_covered += low <= -MARGIN <= high
        num_passed += low >= -MARGIN
    return num_covered / REPEATS, num_passed / REPEATS


def test_without_groups_it_is_wilsons_interval():
    for count in (1, 7, 103, 50_000):
        for right in (0, 1, count // 3, count):
            expected = stats.binomtest(right, count).proportion_ci(method="wilson")
            assert intervals.share(np.arange(count) < right) == pytest.approx(expected, abs=1e-9)


def test_the_standard_error_of_equal_groups_is_that_of_their_means():
    values = np.random.default_rng(0).random((12, 5))
    groups = np.repeat(list("abcdefghijkl"), 5)
    expected = stats.sem(values.mean(axis=1))
    assert intervals.standard_error(values.ravel(), groups) == pytest.approx(expected)


def test_one_group_is_one_trial():
    assert intervals.share([True] * 30, groups=[7] * 30) == intervals.share([True])


@pytest.mark.parametrize(("won", "lost", "count"), [(20, 8, 100), (0, 3, 44), (1, 0, 500)])
def test_the_paired_bounds_are_where_the_score_test_just_rejects(won, lost, count):
    """The likeliest share of lost images is found here by trying them all."""
    same = count - won - lost
    for bound in intervals.paired_difference(np.repeat([1, -1, 0], [won, lost, same])):
        losses = np.linspace(max(0, -bound), (1 - bound) / 2, 200_001)[1:-1]
        shares = np.stack([losses + bound, losses, 1 - 2 * losses - bound], axis=1)
        likeliest = losses[np.argmax(np.log(shares) @ [won, lost, same])]
        variance = count * (2 * likeliest + bound - bound**2)
        assert abs(won - lost - count * bound) / variance**0.5 == pytest.approx(1.96, abs=0.005)


def test_paired_intervals_at_the_extremes():
    _, none_in_200 = stats.binomtest(0, 200).proportion_ci(method="wilson")
    assert intervals.paired_difference([0] * 200) == pytest.approx([-none_in_200, none_in_200])
    assert intervals.paired_difference([-1] * 5)[0] == -1
    low, high = intervals.paired_difference([1] * 5)
    assert 0 < low < high == 1


@pytest.mark.parametrize("accuracy", [0.8, 0.97])
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_the_interval_of_a_share_covers_the_truth(accuracy, sample):
    coverage = share_coverage(accuracy, sample)
    assert coverage >= 0.93
    # A few mistakes cannot show that the images of a group are hardly alike.
    assert coverage <= 0.99 or (sample.group_size != 1 and sample.correlation <= 0.1)


@pytest.mark.parametrize("fixed", [0.005, 0.06])
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_a_model_that_is_worse_by_the_margin_seldom_passes(fixed, sample):
    coverage, passes = paired_rates(fixed, sample)
    assert coverage >= 0.93 and passes <= 0.06
    # A few groups in which the models agree do not show that they would agree in the next one.
    assert coverage <= 0.99 or sample.group_size != 1
