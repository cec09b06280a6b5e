"""What a call costs, in counts."""

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.backends.tensorflow.session import GraphRunner
from tests.support.computations import total_of_rows


@fd.federated_computation("{float32}@CLIENTS")
def mean_of_squares(values):
    return fd.federated_mean(fd.federated_map(tf.square, values))


def test_graph_calls_do_not_depend_on_the_client_count(monkeypatch):
    runs, run = [], GraphRunner.run
    monkeypatch.setattr(GraphRunner, "run", lambda *args: runs.append(None) or run(*args))
    with fd.local(threads=2):
        for count in (10, 10_000):
            runs.clear()
            assert mean_of_squares(np.arange(count)) == pytest.approx(
                (count - 1) * (2 * count - 1) / 6
            )
            assert len(runs) == 2


async def test_each_worker_is_asked_once_whatever_the_client_count(remote):
    costs = []
    for count in (10, 10_000):
        result = await remote.run(mean_of_squares, np.full(count, 3))
        assert (result.value, result.report.clients) == (9, count)
        workers, stages = result.report.workers.values(), result.report.stages
        assert [worker.round_trips for worker in workers] == [1, 1]
        assert all(worker.bytes_received < 1000 for worker in workers)
        costs.append(sorted((stage.path, stage.graph_calls) for stage in stages if stage.clients))
    assert costs == [[("fused", 1)] * 2] * 2


async def test_a_value_between_stages_stays_where_it_was_made(remote):
    @fd.federated_computation("{float32}@CLIENTS")
    def spread(x):
        wide = fd.federated_map(lambda v: tf.fill([10_000], v), x)
        top = fd.federated_broadcast(fd.federated_max(fd.federated_map(lambda w: w[0], wide)))
        return fd.federated_sum(fd.federated_map(lambda w: top - w[1], wide))

    result = await remote.run(spread, [1, 2, 3, 4])
    assert result.value == 6
    for worker in result.report.workers.values():
        assert worker.round_trips == 2
        assert worker.bytes_sent + worker.bytes_received < 10_000


async def test_a_new_cohort_sends_no_data_that_is_there_already(remote):
    rows = np.arange(200_000).reshape(100, -1)
    data = fd.ClientData(rows)
    await remote.call(total_of_rows, data)
    for seed in range(3):
        cohort = data.sample(50, seed=seed).shuffle(seed)
        result = await remote.run(total_of_rows, cohort)
        assert result.value == rows[cohort.ids].sum()
        for worker in result.report.workers.values():
            assert worker.bytes_sent < 2000
            assert worker.cache_hits >= 1
