"""Large tensors are added up in float32 for a run of clients, and the runs in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedra as fd
from fedra.backends.eager.client_loop import ClientLoop


@fd.federated_computation("{float32[2000]}@CLIENTS", "{float64}@CLIENTS")
def summary(values, weights):
    doubled = fd.federated_map(lambda weight: 2 * weight, weights)
    return fd.federated_mean(values, weights), fd.federated_max(values), doubled


@pytest.mark.parametrize("count", [1, 64, 65, 300])
def test_runs_give_each_sum_and_each_clients_output(count, monkeypatch):
    chance = np.random.default_rng(0)
    values, weights = np.float32(1000 + chance.normal(size=(count, 2000))), chance.random(count)
    monkeypatch.delattr(ClientLoop, "_one_by_one")
    with fd.local(backends="torch:lockstep=false", threads=1):
        for _ in range(2):
            mean, largest, doubled = summary(values, weights)
            assert_allclose(mean, np.average(np.float64(values), 0, weights), rtol=1e-6)
            assert_array_equal(largest, values.max(0))
            assert_array_equal(list(doubled), 2 * weights)
