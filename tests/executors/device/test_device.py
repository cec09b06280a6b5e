"""How a device takes a large cohort, and what it may run on the event loop."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.executors.device.cohorts import WAVE_CLIENTS
from fedra.executors.device.stage_runs import StageRunner
from tests.support.computations import total_of_rows

MANY = 2 * WAVE_CLIENTS + 5


def table_of(clients):
    rows = {"x": np.arange(2 * clients), "id": np.arange(clients).repeat(2)}
    return fd.ClientData.from_columns(rows, client_column="id").select("x")


@fd.tf_computation("int64[?]", "int64")
def first_over(rows, divisor):
    return rows[0] // divisor


@fd.federated_computation("{int64[?]}@CLIENTS", "{int64}@CLIENTS")
def shifted_firsts(rows, divisors):
    firsts = fd.federated_map(first_over, (rows, divisors))
    largest = fd.federated_broadcast(fd.federated_max(firsts))
    return fd.federated_sum(firsts), fd.federated_map(lambda x, top: top - x, (firsts, largest))


def test_waves_keep_the_clients_in_order_through_two_stages():
    total, shifted = shifted_firsts(table_of(MANY), np.full(MANY, 2))
    assert total == MANY * (MANY - 1) // 2
    assert list(shifted) == list(reversed(range(MANY)))


def test_a_client_of_a_late_wave_is_named_when_it_fails():
    divisors = np.ones(MANY, np.int64)
    divisors[WAVE_CLIENTS + 7] = 0
    with pytest.raises(fd.errors.ExecutionError, match=f"client {WAVE_CLIENTS + 7}"):
        shifted_firsts(table_of(MANY), divisors)


def test_memory_does_not_grow_with_the_clients():
    def peak_bytes(clients):
        data = table_of(clients)
        total_of_rows(data.subset(range(WAVE_CLIENTS)))  # This compiles the stage for groups.
        tracemalloc.start()
        try:
            assert total_of_rows(data) == clients * (2 * clients - 1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(8 * WAVE_CLIENTS) < 1.2 * peak_bytes(2 * WAVE_CLIENTS)


@pytest.fixture
def leaves_the_loop(monkeypatch):
    """For each run of a stage, whether it was on one of the device's threads."""
    seen, run = [], StageRunner._by_first_that_works

    def watched(*args):
        seen.append(threading.current_thread().name.startswith("fedra-device"))
        return run(*args)

    monkeypatch.setattr(StageRunner, "_by_first_that_works", watched)
    with fd.local(threads=1):
        yield seen


def test_a_brief_leaf_needs_no_thread_once_it_is_compiled(leaves_the_loop):
    increment = fd.tf_computation(lambda n: n + 1, "int32")
    assert [increment(n) for n in range(3)] == [1, 2, 3]
    assert leaves_the_loop == [True, False, False]


def test_a_brief_stage_needs_a_thread_for_many_clients(leaves_the_loop):
    doubled = fd.federated_computation(
        lambda x: fd.federated_map(lambda n: 2 * n, x), "{int32}@CLIENTS"
    )
    for clients in (2, 3, 100, 100):
        assert doubled(list(range(clients))) == list(range(0, 2 * clients, 2))
    assert leaves_the_loop == [True, False, True, True]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda n: tf.while_loop(lambda i: i < n, lambda i: [i + 1], [0])[0], 3),
        (lambda n: tf.reduce_sum(tf.fill([n], 1)), 3),
        (lambda n: tf.reduce_sum(tf.fill([100, 100], n)), 30_000),
    ],
    ids=["a loop", "a shape that the input sets", "a large tensor inside"],
)
def test_what_may_take_long_always_gets_a_thread(function, expected, leaves_the_loop):
    leaf = fd.tf_computation(function, "int32")
    assert [leaf(3), leaf(3)] == [expected] * 2
    assert leaves_the_loop == [True, True]


def test_cohorts_of_ever_new_sizes_leave_nothing_behind():
    data = table_of(500)

    def objects_after(sizes):
        for size in sizes:
            assert total_of_rows(data.subset(range(size))) == size * (2 * size - 1)
        gc.collect()
        return len(gc.get_objects())

    early = objects_after(range(1, 50))
    assert objects_after(range(50, 450)) - early < 400
