import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fedra as fd
from fedra import aggregators
from tests.aggregators.running import Runner
from tests.support.comparing import assert_same

VALUES = np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)
WEIGHTS = np.arange(1.0, 11)
NORMS = np.linalg.norm(VALUES, axis=1)
VECTOR = "float32[4]"


def clipped(norm):
    return VALUES * np.minimum(1, norm / NORMS)[:, None]


def test_public_names():
    assert aggregators.__all__ == [
        *("Aggregate", "Aggregator", "Inputs", "Sampling", "Wrapper"),
        *("adaptive_clipping", "clipping"),
        *("differentially_private", "drop_non_finite", "krum", "mean", "median", "quantized"),
        *("secure_mean", "sum", "top_k", "trimmed_mean"),
    ]


CASES = {
    "sum": (aggregators.sum(), VALUES.sum(axis=0)),
    "mean": (aggregators.mean(), np.average(VALUES, 0, WEIGHTS)),
    "unweighted": (aggregators.mean(weighted=False), VALUES.mean(axis=0)),
    "clipping": (aggregators.clipping(1.5), np.average(clipped(1.5), 0, WEIGHTS)),
    "adaptive": (aggregators.adaptive_clipping(), np.average(clipped(1), 0, WEIGHTS)),
    "quantized": (aggregators.quantized(16), np.average(VALUES, 0, WEIGHTS)),
    "median": (aggregators.median(), np.median(VALUES, axis=0)),
    "trimmed": (aggregators.trimmed_mean(0.25), stats.trim_mean(VALUES, 0.25)),
    "nested": (
        aggregators.drop_non_finite(aggregators.clipping(1.5, aggregators.median())),
        np.median(clipped(1.5), axis=0),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_numpy_with_weight_zero_having_no_effect(name):
    aggregator, expected = CASES[name]
    run = Runner(aggregator, VECTOR)
    assert_same(run([]), np.zeros(4, np.float32))
    assert_same(run(VALUES, 0 * WEIGHTS), np.zeros(4, np.float32))
    values = [*VALUES, np.full(4, np.nan), np.full(4, 100.0)]
    assert_same(run(values, [*WEIGHTS, 0, 0]), expected.astype(np.float32), tolerance=5e-5)


def test_the_same_everywhere(anywhere):
    aggregator, expected = CASES["nested"]
    run = Runner(aggregator, VECTOR)
    assert_allclose(run([*VALUES, [0, np.inf, 0, 0]]), expected, atol=1e-6)
    assert run.measurements == {"non_finite": 1, "clipped": (NORMS > 1.5).sum()}


def test_a_struct_is_clipped_as_one_vector_and_keeps_its_dtypes():
    run = Runner(aggregators.clipping(1, aggregators.clipping(9)), "<b=float16,a=float32[1]>")
    expected = {"b": np.float16(0.3), "a": np.float32([0.9])}
    assert_same(run([{"b": 3, "a": [4]}, {"b": 0, "a": [3e38]}]), expected, tolerance=1e-3)
    assert run.measurements == {"clipped": 2, "inner_clipped": 0}


def test_large_values_and_weights_do_not_overflow_a_mean():
    run = Runner(aggregators.drop_non_finite(), "float16[2]")
    assert_same(run([[6e4, 6e4]] * 2, [1e5, 1e5]), np.float16([6e4, 6e4]))


def test_integers_are_summed_exactly():
    assert Runner(aggregators.sum(), "int64")([2**60, 1, 5], [3, 0.5, 0]) == 2**60 + 1


def test_the_median_of_an_odd_count_ignores_wild_clients():
    assert Runner(aggregators.median(), "float32")([1, 3e38, 2, -1e9, 3, np.nan]) == 2


def test_the_adaptive_norm_follows_the_quantile():
    run, norm = Runner(aggregators.adaptive_clipping(initial_norm=0.1, quantile=0.75), VECTOR), 0.1
    for _ in range(100):
        run(VALUES)
        assert run.measurements["clip_norm"] == pytest.approx(norm)
        norm *= np.exp(-0.2 * (np.mean(norm >= NORMS) - 0.75))
    assert norm == pytest.approx(np.sort(NORMS)[7], rel=0.03)


@pytest.mark.parametrize("size", [0, 1e-30])
def test_the_adaptive_norm_comes_back_after_a_run_of_nothing(size):
    run = Runner(aggregators.adaptive_clipping(initial_norm=0.1, learning_rate=2), VECTOR)
    for _ in range(150):
        run(size * VALUES)
    assert run.measurements["clip_norm"] == pytest.approx(1e-10)
    for _ in range(16):
        run(VALUES)
    assert run.measurements["clip_norm"] > NORMS.min()


def test_quantization_keeps_to_its_levels_without_bias():
    run, value = Runner(aggregators.quantized(2), VECTOR), [0, 0.25, 1.9, 3]
    assert set(run([value])) <= {0, 1, 2, 3}
    assert run.measurements == {"uplink_bytes": 1 + 8}
    assert_allclose(run([value] * 2000), value, atol=0.04)
    assert_allclose(run([[7] * 4]), [7] * 4)


def test_quantization_hides_no_nan():
    run = Runner(aggregators.quantized(8, aggregators.drop_non_finite()), "float32[2]")
    assert_allclose(run([[1, np.nan], [np.nan, 1], [1, np.inf], [2, 2]]), [2, 2])


def test_weights_seeds_and_zipping_are_optional():
    @fd.federated_computation("{float32}@CLIENTS")
    def average(x):
        return aggregators.mean()((), {"x": x, "twice": x + x}).result

    assert average([1, 2]) == {"x": 1.5, "twice": 3}


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_a_bad_weight_names_its_client(weight):
    with pytest.raises(fd.errors.ExecutionError, match=r"(?s)client 1.*negative, infinite or NaN"):
        Runner(aggregators.mean(), "float32")([1, 2], [1, weight])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: aggregators.clipping(0), "norm must be a number that is above 0, not 0"),
        (lambda: aggregators.clipping(1, aggregators.mean), r"such as fd\.aggregators\.mean\(\)"),
        (lambda: aggregators.quantized(2.5), "bits must be a whole number"),
        (lambda: aggregators.trimmed_mean(0.5), r"below 0\.5"),
        (lambda: aggregators.adaptive_clipping(quantile=80), "quantile must be"),
        (lambda: Runner(aggregators.mean(), "int32"), "floating values, but got int32"),
        (lambda: Runner(aggregators.median(), "float32[?]"), "fixed shapes"),
        (
            lambda: fd.federated_computation(
                lambda x: aggregators.quantized()((), x), "{float32}@CLIENTS"
            ),
            "seeds=",
        ),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_struct_of_placed_values_is_aggregated_whole():
    @fd.federated_computation("<a={float32}@CLIENTS,b={<float32,float32>}@CLIENTS>")
    def middle(values):
        return aggregators.median()((), values).result

    assert middle([1, 2], [(1, 2), (3, 6)]) == {"a": 1.5, "b": (2, 4)}


def test_an_aggregator_of_ones_own_is_told_what_to_return():
    class Bare(aggregators.Aggregator):
        def aggregate(self, state, inputs):
            return fd.federated_mean(inputs.value)

    with pytest.raises(TypeError, match=r"Bare\.aggregate must return Aggregate\(state"):
        fd.federated_computation(
            lambda x: aggregators.clipping(1.0, Bare())((), x), "{float32}@CLIENTS"
        )
