"""The quicker ways to loop over a shard give what NumPy does, and build each graph once."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import fedra as fd
from fedra.backends.tensorflow import fusion
from fedra.values.columns import Groups
from tests.support.computations import total_of_rows

MANY = 5007
RANDOM = np.random.default_rng(0)


@pytest.fixture
def built(monkeypatch):
    """The strategies that gave a graph, on a fresh runtime with one shard."""
    names, compile_loop = [], fusion._compile_loop

    def recording(stage, example, device, strategy, places):
        names.append("in groups" if isinstance(example, Groups) else strategy.__name__)
        return compile_loop(stage, example, device, strategy, places)

    monkeypatch.setattr(fusion, "_compile_loop", recording)
    with fd.local(backends="tensorflow", threads=1):
        yield names


def test_small_clients_go_in_groups(built):
    @fd.federated_computation("{float32[3]}@CLIENTS", "{int64}@CLIENTS")
    def summarize(vectors, weights):
        clipped = fd.federated_map(lambda v: tf.clip_by_norm(v, 1.0), vectors)
        return (
            clipped,
            fd.federated_mean(clipped, weights),
            fd.federated_min(vectors),
            fd.federated_sum(weights),
        )

    vectors, weights = RANDOM.normal(size=(MANY, 3)), RANDOM.integers(2**50, size=MANY)
    expected = vectors / np.maximum(1, np.linalg.norm(vectors, axis=1, keepdims=True))
    clipped, mean, least, total = summarize(vectors, weights)
    assert built == ["in groups"]
    assert_allclose(clipped, expected, atol=1e-6)
    assert_allclose(mean, np.average(expected, 0, weights.astype(float)), atol=1e-6)
    assert_allclose(least, vectors.min(0), atol=1e-6)
    assert total == sum(weights.tolist())

    weights[700] = -1
    with pytest.raises(fd.errors.InvalidValueError, match=r"client 700.*weight"):
        summarize(vectors, weights)


def test_a_step_that_grows_large_goes_one_by_one(built):
    @fd.federated_computation("{int32}@CLIENTS")
    def total(counts):
        return fd.federated_sum(fd.federated_map(lambda n: tf.reduce_sum(tf.range(n)), counts))

    counts = RANDOM.integers(50, size=MANY)
    assert total(counts) == (counts * (counts - 1) // 2).sum()
    assert built == ["one_by_one"]


@fd.federated_computation("{float32[2000]}@CLIENTS", "{float64}@CLIENTS")
def large_mean(values, weights):
    return fd.federated_mean(values, weights)


def test_large_tensors_are_summed_in_runs(built):
    values, weights = 1000 + RANDOM.normal(size=(300, 2000)), RANDOM.random(300)
    assert_allclose(large_mean(values, weights), np.average(values, 0, weights), rtol=3e-7)
    assert built == ["summing_quickly"]


HARD_MEANS = [
    ([3e38, 3e38], [1, 1], 3e38),
    ([np.nan, 2], [0, 1], 2),
    ([1, 3], [1e-60, 1e-60], 2),
    ([1, 3], [1e60, 1e60], 2),
]


@pytest.mark.parametrize(("values", "weights", "mean"), HARD_MEANS)
def test_what_single_precision_would_get_wrong_is_summed_again(values, weights, mean, built):
    assert_allclose(large_mean([np.full(2000, v) for v in values], weights), mean, rtol=1e-6)
    assert built == ["summing_quickly", "one_by_one"]


@pytest.mark.parametrize("copies", [1, 20], ids=["one by one", "in groups"])
@pytest.mark.parametrize(("values", "weights", "mean"), HARD_MEANS)
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_other_backends_get_those_means_right_too(backend, values, weights, mean, copies):
    with fd.local(backends=backend, threads=1):
        result = large_mean([np.full(2000, v) for v in values] * copies, weights * copies)
    assert_allclose(result, mean, rtol=1e-6)


def test_a_cohort_of_another_size_builds_nothing(built):
    rows = RANDOM.integers(9, size=(60, 5))
    data = fd.ClientData(rows)
    for size in range(1, 60, 3):
        cohort = data.sample(size, seed=size)
        assert total_of_rows(cohort) == rows[cohort.ids].sum()
    assert built == ["one_by_one"]


def test_columns_that_were_cut_alike_may_later_be_cut_differently(built):
    @fd.tf_computation("int64", "<a=int64[?],b=int64[?]>")
    def add_batch(total, batch):
        return total + tf.reduce_sum(batch.a) * tf.reduce_sum(batch.b)

    @fd.federated_computation("{<a=int64[?],b=int64[?]>*}@CLIENTS")
    def totals(data):
        return fd.federated_map(lambda x: fd.sequence_reduce(x, np.int64(0), add_batch), data)

    table = fd.ClientData([{"a": [1, 2, 3], "b": [4, 5, 6]}, {"a": [7], "b": [8]}]).batch(2)
    ragged = [[{"a": [1], "b": [4, 5]}, {"a": [2, 3], "b": [6]}], [{"a": [7], "b": [8, 9]}]]
    for _ in range(2):
        assert list(totals(table)) == [3 * 9 + 3 * 6, 7 * 8]
        assert list(totals(ragged)) == [1 * 9 + 5 * 6, 7 * 17]
    assert built == ["one_by_one"] * 2


def test_a_leaf_may_mix_a_loop_with_the_control_flow_of_tensorflow_1():
    @fd.tf_computation("int32")
    def pick(x):
        (x,) = tf.while_loop(lambda x: abs(x) < 10, lambda x: [2 * x], [x])
        otherwise, chosen = tf.raw_ops.Switch(data=x, pred=x > 0)
        return tf.raw_ops.Merge(inputs=[-otherwise, chosen * 10])[0]

    assert [pick(-3), pick(2)] == [12, 160]
