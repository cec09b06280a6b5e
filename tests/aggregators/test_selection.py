"""The aggregators that choose: Krum among the clients, and top-k among a value's entries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedra import aggregators
from fedra.errors import ExecutionError, TypeCheckError
from tests.aggregators.running import Runner


@pytest.mark.parametrize("keep", [1, 3])
def test_krum_is_that_of_its_paper(anywhere, keep):
    points = np.float32(np.random.default_rng(keep).normal(size=(9, 5)))
    points[[2, 6]] = [[3e38], [-40]]
    distances = np.square(points[:, None].astype(float) - points).sum(axis=2)
    scores = [np.sort(np.delete(row, at))[: 9 - 2 - 2].sum() for at, row in enumerate(distances)]
    expected = points[np.argsort(scores)[:keep]].mean(axis=0)
    values = [(x[0], x[1:].reshape(2, 2)) for x in [*points, np.full(5, np.nan), points[0]]]
    run = Runner(aggregators.krum(2, keep=keep), "<float32,float32[2,2]>")
    first, rest = run(values, [1] * 10 + [0])
    assert_allclose([first, *rest.ravel()], expected, rtol=1e-5)
    assert run(values, [0] * 11)[0] == 0
    with pytest.raises(ExecutionError, match="needs 7 or more clients"):
        run(values[:6])


def test_top_k_keeps_exactly_its_share_of_all_the_entries():
    run = Runner(aggregators.top_k(0.5, error_feedback=False), "<float32[4],float32[2]>")
    first, second = run([([1, -2, 2, 2], [0.5, -9])])
    assert (first.tolist(), second.tolist()) == ([0, -2, 2, 0], [0, -9])


def test_top_k_shows_a_nan_to_the_aggregator_inside():
    inner = aggregators.drop_non_finite()
    run = Runner(aggregators.top_k(0.3, inner, error_feedback=False), "float32[3]")
    assert run([[1, np.nan, 5], [0, 4, 1]]).tolist() == [0, 4, 0]


def test_error_feedback_is_refused_where_nothing_would_keep_the_errors():
    with pytest.raises(TypeCheckError, match="outermost"):
        Runner(aggregators.clipping(1, aggregators.top_k(0.1)), "float32[3]")
