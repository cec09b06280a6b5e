"""From a histogram to a grid."""

import numpy as np
import pytest

from fedra.compiler import Scheme
from fedra.compiler.calibration import ranges
from fedra.compiler.calibration.histograms import Histogram
from fedra.compiler.quantization.schemes import Grid

SEARCHES = ["kl", "total_variation"]


def histogram_of(values, bins=4096):
    return Histogram(np.histogram(values, bins)[0], values.min(), values.max(), (values == 0).sum())


@pytest.mark.parametrize(
    ("symmetric", "signed", "expected"),
    [
        (False, True, (1, -3, -8, 7)),
        (False, False, (1, 5, 0, 15)),
        (True, True, (10 / 7, 0, -8, 7)),
        (True, False, (10 / 15, 0, 0, 15)),
    ],
)
def test_min_max_covers_all_that_the_integers_can(symmetric, signed, expected):
    scheme = Scheme(bits=4, symmetric=symmetric, signed=signed)
    grid = ranges.grid_for(histogram_of(np.array([-5.0, 1, 10])), scheme)
    assert (grid.scale, grid.zero_point, grid.least, grid.most) == pytest.approx(expected)


@pytest.mark.parametrize("method", ["min_max", *SEARCHES])
@pytest.mark.parametrize("values", [[0.0, 0], [3.0, 3], [-3.0, -3], [2.0, 3]], ids=str)
def test_zero_and_a_few_values_are_all_within_the_range(method, values):
    grid = ranges.grid_for(histogram_of(np.array(values)), Scheme(method=method))
    assert grid.scale > 0
    assert grid.low - grid.scale <= min(0, *values) <= max(0, *values) <= grid.high + grid.scale


def test_divergences_of_a_case_small_enough_to_work_out():
    # The levels 0, 2, 4 and 6 get the counts (4), (1, 3), (0, 2) and (5, 1). Then 4 are clipped.
    histogram = Histogram(np.array([4, 1, 3, 0, 2, 5, 1, 4]), 0.0, 8.0, zeros=0)
    grid = Grid(2.0, 0, 0, 3)
    real, spread = np.array([4, 1, 3, 2, 5, 1 + 4]), np.array([4, 2, 2, 2, 3, 3])
    assert ranges.divergence(histogram, grid, "kl") == pytest.approx(
        (real * np.log(real / spread)).sum() / 20
    )
    assert ranges.divergence(histogram, grid, "total_variation") == pytest.approx(
        ((1 + 1 + 2 + 2) / 2 + 4) / 20
    )


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("method", SEARCHES)
def test_a_search_clips_outliers_and_keeps_the_bulk(method, symmetric):
    bulk = np.random.default_rng(0).laplace(size=400_000)
    scheme = Scheme(bits=6, method=method, symmetric=symmetric)
    grid = ranges.grid_for(histogram_of(np.append(bulk, [-150, 200])), scheme)
    assert -20 < grid.low < np.quantile(bulk, 0.01)
    assert 20 > grid.high > np.quantile(bulk, 0.99)


@pytest.mark.parametrize("method", SEARCHES)
def test_a_search_keeps_a_flat_distribution_whole_despite_a_spike_at_zero(method):
    values = np.maximum(np.random.default_rng(0).uniform(-9, 1, 2_000_000), 0)
    grid = ranges.grid_for(histogram_of(values), Scheme(method=method))
    assert (grid.low, grid.high) == pytest.approx((0, 1), abs=0.02)


@pytest.mark.parametrize("method", SEARCHES)
def test_no_other_bound_is_much_closer(method):
    histogram = histogram_of(np.random.default_rng(0).standard_t(3, 200_000))
    scheme = Scheme(bits=4, method=method, symmetric=True)
    others = (Grid.covering(-bound, bound, scheme) for bound in np.geomspace(0.5, 100, 300))
    least = min(ranges.divergence(histogram, grid, method) for grid in others)
    assert ranges.divergence(histogram, ranges.grid_for(histogram, scheme), method) < 1.1 * least
