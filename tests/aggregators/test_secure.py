import numpy as np
import pytest
from numpy.testing import assert_allclose

import fedra as fd
from fedra import aggregators
from tests.aggregators.running import Runner

VALUES = np.random.default_rng(0).normal(size=(6, 5)) * [[1], [1], [1], [1], [9], [9]]
WEIGHTS = np.array([1, 0.25, 70_000, 3, 0, 2.5])


def clipped(norm):
    return VALUES * np.minimum(1, norm / np.linalg.norm(VALUES, axis=1, keepdims=True))


@pytest.mark.parametrize("weighted", [True, False])
def test_it_is_the_mean_of_the_clipped_values(weighted):
    run = Runner(aggregators.secure_mean(4.0, weighted=weighted), "float64[5]")
    values = np.where(WEIGHTS[:, None] > 0, VALUES, np.nan)
    expected = np.average(clipped(4), 0, WEIGHTS if weighted else WEIGHTS > 0)
    assert_allclose(run(list(values), WEIGHTS), expected, atol=4 / 2**30, rtol=0)
    assert run.measurements == {"clipped": 1}
    assert not run(list(values), 0 * WEIGHTS).any()
    with pytest.raises(fd.errors.ExecutionError, match=r"client 4(.|\n)*drop_non_finite"):
        run(list(values))


def test_totals_keep_signs_fractions_and_dtypes():
    add = fd.federated_computation(
        aggregators.secure_mean(1.0).total, "{<a=float64[2],b=int32>}@CLIENTS"
    )
    total = add([{"a": [-1e11, 0.1], "b": -7}, {"a": [0.5, -0.3], "b": 2}])
    assert_allclose(total["a"], [-1e11 + 0.5, -0.2], atol=2**-39, rtol=0)
    assert (total["b"], total["b"].dtype) == (-5, np.int32)
    assert add([{"a": [3e38, -7e20], "b": 0}] * 2)["a"].tolist() == [6e38, -14e20]
    with pytest.raises(fd.errors.ExecutionError, match="too large for a secure sum"):
        add([{"a": [1e60, 0], "b": 0}])
    with pytest.raises(fd.errors.ExecutionError, match="does not fit int32"):
        add([{"a": [0, 0], "b": 2**31 - 1}] * 2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: aggregators.differentially_private(
            noise_multiplier=0.2,
            clip_norm=2.0,
            population=6,
            quantile=0.5,
            insecure_seed=0,
            inner=inner,
        ),
        lambda inner: aggregators.adaptive_clipping(aggregators.quantized(8, inner)),
    ],
)
def test_it_nests_and_then_all_sums_are_secure(wrap):
    secure, plain = (
        Runner(wrap(inner), "float64[5]") for inner in (aggregators.secure_mean(8.0), None)
    )
    for _ in range(2):
        assert_allclose(secure(list(VALUES)), plain(list(VALUES)), atol=1e-7)
    assert "federated_secure_sum" in repr(secure.computation)
    assert "federated_sum" not in repr(secure.computation)


def test_privacy_takes_only_a_mean_inside():
    with pytest.raises(ValueError, match="secure_mean"):
        aggregators.differentially_private(
            noise_multiplier=1, clip_norm=1, population=6, inner=aggregators.median()
        )


def test_privacy_refuses_a_secure_mean_that_would_clip_further():
    with pytest.raises(ValueError, match="at least that norm"):
        aggregators.differentially_private(
            noise_multiplier=1, clip_norm=5, population=6, inner=aggregators.secure_mean(0.5)
        )
