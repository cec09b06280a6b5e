import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fedra as fd
from fedra.learning import analytics

LEVELS = [0, 0.1, 0.5, 0.75, 1]
EDGES = [-np.inf, -1, 0, 0.5, 3]
APPROXIMATE, EXACT = analytics.quantiles(LEVELS), analytics.quantiles(LEVELS, exchanges=8)
HISTOGRAM = analytics.histogram(EDGES[1:])

numbers = st.floats(allow_subnormal=False) | st.sampled_from([*EDGES, -7.0, 64.0])
columns = st.lists(st.lists(numbers, max_size=8), min_size=1, max_size=4)


def known(clients):
    pooled = np.concatenate(clients)
    return pooled[~np.isnan(pooled)]


def test_count():
    data = fd.ClientData([{"name": ["a", "b"]}, {"name": []}, {"name": ["c"]}])
    assert analytics.count(data) == {"rows": 3, "clients": 2}


def test_a_large_mean_costs_the_variance_no_precision():
    values = 1e9 + np.random.default_rng(0).normal(size=50)
    result = analytics.mean_and_variance(fd.ClientData(np.split(values, [0, 7, 30])))
    assert result["mean"] == pytest.approx(statistics.mean(values), rel=1e-15)
    assert result["variance"] == pytest.approx(statistics.variance(values), rel=1e-9)


def test_each_column_of_a_matrix_passes_over_its_own_nans():
    nan = np.nan
    rows = np.float32([[1, nan, nan], [2, nan, nan], [6, 5, nan]])
    result = analytics.mean_and_variance(fd.ClientData([rows[:1], rows[1:]]))
    np.testing.assert_equal(
        result, {"count": [3, 1, 0], "mean": [3, 5, nan], "variance": [7, nan, nan]}
    )


@settings(max_examples=50)
@given(columns)
def test_histogram(clients):
    result, pooled = HISTOGRAM(clients), known(clients)
    assert_array_equal(result["counts"], np.histogram(pooled, EDGES[1:])[0])
    assert (result["below"], result["above"]) == ((pooled < -1).sum(), (pooled > 3).sum())


@settings(max_examples=30)
@given(columns)
def test_quantiles(clients):
    pooled = known(clients)
    expected = np.quantile(pooled, LEVELS, method="inverted_cdf") if len(pooled) else [np.nan] * 5
    assert_array_equal(EXACT(clients), expected)
    assert_allclose(APPROXIMATE(clients), expected, rtol=1e-6)


def test_whole_numbers_have_exact_quantiles():
    data = fd.ClientData([np.arange(-49, 0), np.arange(51)])
    assert list(APPROXIMATE(data)) == [-49, -40, 0, 25, 50]
    assert np.isnan(APPROXIMATE(data.subset([]))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analytics.histogram(10), "rising numbers"),
        (lambda: analytics.histogram([0, 2, 1]), "rising numbers"),
        (lambda: analytics.quantiles([50]), "from 0 to 1"),
        (lambda: analytics.mean_and_variance(fd.ClientData([{"a": [1]}])), r"\.select"),
        (lambda: analytics.mean_and_variance(fd.ClientData([["a"]])), "needs numbers"),
        (lambda: analytics.count(fd.ClientData([[1]]).batch(1)), "Leave out batch"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
