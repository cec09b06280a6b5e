"""Whole stages as one XLA program."""

import logging

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from tests.backends.models import assert_close, at_clients, run, run_on
from tests.support.comparing import assert_same

BATCH = "<x=float32[?,3],y=float32[?]>"


@fd.tf_computation("float32[3]", BATCH)
def sgd(weights, batch):
    errors = tf.linalg.matvec(batch.x, weights) - batch.y
    return weights - 0.1 * tf.reduce_mean(errors[:, None] * batch.x, axis=0)


@fd.federated_computation("float32[3]@SERVER", f"{{{BATCH}*}}@CLIENTS")
def train(weights, data):
    local = fd.federated_map(
        lambda start, batches: fd.sequence_reduce(batches, start, sgd),
        (fd.federated_broadcast(weights), data),
    )
    return fd.federated_mean(local), local


def train_in_numpy(clients):
    trained = []
    for batches in clients:
        weights = np.zeros(3)
        for batch in batches:
            weights = weights - 0.1 * (batch["x"] @ weights - batch["y"]) @ batch["x"] / len(
                batch["y"]
            )
        trained.append(weights)
    return np.mean(trained, axis=0), trained


def tables(sizes, seed=0):
    random = np.random.default_rng(seed)
    return [
        {"x": random.normal(size=(n, 3)).astype("f"), "y": random.normal(size=n).astype("f")}
        for n in sizes
    ]


def batched(table, size=4):
    starts = range(0, len(table["y"]), size)
    return [{key: column[i : i + size] for key, column in table.items()} for i in starts]


def compiles(caplog):
    return [message for message in caplog.messages if message.startswith("xla compiled stage")]


def client_stage(report):
    return next(stage for stage in report.stages if stage.worker == "local")


@pytest.mark.parametrize("sizes", [[8, 4, 12], [6, 10], [1, 7, 0, 10, 4, 13], [0]], ids=str)
def test_both_loops_are_one_call_for_each_shard(sizes):
    clients = list(map(batched, tables(sizes)))
    value, report = run("xla", train, np.zeros(3), clients, threads=1)
    for actual, expected in zip(value, train_in_numpy(clients), strict=True):
        assert_close(actual, expected)
    stage = client_stage(report)
    assert (stage.path, stage.backends, stage.graph_calls) == ("fused", ("xla",), 1)


def test_changing_cohorts_compile_once(caplog):
    caplog.set_level(logging.INFO, "fedra.backends")
    data = fd.ClientData(dict(enumerate(tables(np.arange(60) % 11 + 1))))
    mean = fd.federated_computation(
        lambda w, d: train(w, d)[0], *train.type_signature.parameter.children
    )
    with fd.local(backends="xla") as xla, fd.local(backends="tensorflow") as reference:
        for round_, size in enumerate([20, 33, 12, 60, 25]):
            cohort = data.sample(size, seed=round_).shuffle(seed=round_).batch(4)
            value, report = run_on(xla, mean, np.zeros(3), cohort)
            assert_close(value, run_on(reference, mean, np.zeros(3), cohort)[0])
            assert client_stage(report).path == "fused"
    assert len(compiles(caplog)) == 1


def test_lists_of_growing_size_compile_a_logarithmic_number_of_times(caplog):
    caplog.set_level(logging.INFO, "fedra.backends")
    total = fd.federated_computation(fd.federated_sum, "{int64[4096]}@CLIENTS")
    with fd.local(backends="xla", threads=1):
        for count in range(1, 65):
            assert (total(np.ones((count, 4096), np.int64)) == count).all()
    assert len(compiles(caplog)) <= 4 + 7


def test_data_of_too_many_lengths_takes_the_general_path(caplog):
    caplog.set_level(logging.INFO, "fedra.backends")
    ragged = fd.tf_computation(lambda x: tf.reduce_sum(x), "float32[?,?]")
    value, report = run("xla", at_clients(ragged), [np.ones((1, 2)), np.ones((2, 3))], threads=1)
    assert value == [2, 6]
    assert client_stage(report).path == "general"
    assert "could not fuse the stage" in client_stage(report).fallbacks[0]
    assert not compiles(caplog)


def test_sequences_are_mapped_and_summed_at_the_server():
    square = fd.tf_computation(lambda x: tf.reduce_sum(x * x), "int32[?]")

    @fd.federated_computation("int32[?]*", "int32")
    def squares(rows, offset):
        return fd.sequence_sum(fd.sequence_map(lambda row: square(row) + offset, rows))

    value, report = run("xla", squares, [[1, 2], [3], [], [4, 5]], 100)
    assert value == 455
    assert [(s.path, s.graph_calls) for s in report.stages] == [("fused", 1)]


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float16", "bfloat16", "float64"])
def test_aggregations_agree(dtype):
    @fd.federated_computation(f"{{{dtype}[2]}}@CLIENTS")
    def summary(x):
        return fd.federated_sum(x), fd.federated_min(x), fd.federated_max(x)

    value, report = run("xla", summary, [[1, 20], [3, 4], [50, 6]])
    expected = tuple(np.array(row, fd.to_type(dtype).dtype) for row in ([54, 30], [1, 4], [50, 20]))
    assert_same(value, expected)
    assert client_stage(report).path == "fused"


def test_the_checks_of_operators_still_fail_and_name_the_client():
    mean = fd.federated_computation(fd.federated_mean, "{float32}@CLIENTS", "{float32}@CLIENTS")
    with fd.local(backends="xla", threads=1) as runtime:
        value, report = run_on(runtime, mean, [1, np.nan, 4], [1, 0, 2])
        assert (value, client_stage(report).path) == (3, "fused")
        with pytest.raises(fd.errors.InvalidValueError, match=r"client 2.*weight is negative"):
            mean([1, 2, 3, 4], [1, 1, -1, 1])


@pytest.mark.parametrize(
    ("values", "weights", "mean", "programs"),
    [
        (np.arange(1000, 1150), np.ones(150), 1074.5, 1),
        ([3e38, 3e38], [1, 1], 3e38, 2),
        ([np.nan, 2], [0, 1], 2, 2),
        ([1, 3], [1e-60, 1e-60], 2, 2),
    ],
)
def test_large_tensors_are_summed_again_only_if_single_precision_fails(
    values, weights, mean, programs, caplog
):
    caplog.set_level(logging.INFO, "fedra.backends")
    average = fd.federated_computation(
        lambda x, w: fd.federated_mean(x, w), "{float32[2000]}@CLIENTS", "{float64}@CLIENTS"
    )
    value, _ = run("xla", average, [np.full(2000, v) for v in values], weights, threads=1)
    np.testing.assert_allclose(value, mean, rtol=1e-6)
    assert len(compiles(caplog)) == programs


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("backend", ["tensorflow", "xla"])
def test_infinities_of_both_signs_are_summed_without_a_warning(backend):
    add_up = fd.federated_computation(fd.federated_sum, "{float32[2000]}@CLIENTS")
    values = np.tile(np.float32([np.inf, -np.inf]), 1000)
    value, report = run(backend, add_up, [values, values], threads=1)
    np.testing.assert_array_equal(value, values)
    assert client_stage(report).fallbacks == ()


def test_a_constant_can_be_a_shape_in_a_tensorflow_leaf():
    tiled = fd.tf_computation(lambda x, n: tf.reduce_sum(tf.fill([n], x)), "float32", "int32")
    thrice = fd.federated_computation(lambda x: tiled(x, 3), "float32")
    value, report = run("xla", at_clients(thrice), [1, 2])
    assert (value, client_stage(report).path) == ([3, 6], "fused")


def test_leaves_of_all_three_kinds_are_fused_together():
    halve = fd.tf_computation(lambda x: x / 2, "float32[?]")
    total = fd.jax_computation(lambda x: x.sum(), "float32[?]")
    square = fd.array_computation(lambda x: x**2, "float32")
    chain = fd.federated_computation(lambda x: square(total(halve(x))), "float32[?]")
    value, report = run("xla", at_clients(chain), [[2, 4], [8]], threads=1)
    assert (value, client_stage(report).path) == ([9, 16], "fused")
