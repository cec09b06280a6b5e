"""What `runtime.explain` says of each weight, and what real sizes get with default settings."""

import numpy as np
import pytest
import torch
from torch import nn

import fedra as fd
from fedra import learning
from fedra.backends.lockstep import Lockstep


def process_of(*layers, optimizer=None, aggregator=None):
    torch.manual_seed(0)
    return learning.fed_avg(
        nn.Sequential(*layers),
        loss=nn.functional.cross_entropy,
        client_optimizer=optimizer or learning.sgd(0.1),
        aggregator=aggregator,
    )


def words():
    return nn.Embedding(5000, 32), nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 4)


def clients_with(*sizes):
    chance = np.random.default_rng(0)
    rows = [(chance.integers(5000, size=(n, 2)), chance.integers(4, size=n)) for n in sizes]
    return fd.ClientData(rows).batch(5)


def weights_in(process, data, backend="torch"):
    with fd.local(backends=[backend, "numpy"]) as runtime:
        explanation = runtime.explain(process.computation(data))
    weights = [weight for stage in explanation.stages for weight in stage.weights]
    assert all(f"{x.type}: {x.method} ({x.why})" in str(explanation) for x in weights)
    return [(x.method, x.why) for x in weights]


def test_each_weight_is_decided_by_itself():
    assert weights_in(process_of(*words()), clients_with(3)) == [
        ("factors", "for clients with up to 10,000 rows, in groups or alone"),
        ("factors", "for groups of clients with up to 106 rows"),
        ("lockstep", "it is not a matrix"),
        ("lockstep", "it is small"),
        ("lockstep", "it is not a matrix"),
    ]


def test_clipping_lowers_the_rows_for_which_factors_pay():
    process = process_of(*words(), aggregator=fd.aggregators.clipping(1.0))
    assert weights_in(process, clients_with(3))[1] == (
        "factors",
        "for groups of clients with up to 10 rows",
    )


def test_the_reasons_against_factors_and_against_groups():
    data = clients_with(3)
    method, why = weights_in(process_of(*words(), optimizer=learning.adam()), data)[1]
    assert method == "one by one"
    assert why.startswith("its update comes from divide, not a product, and a group's weights")
    turned_off = weights_in(process_of(*words()), data, "torch:lockstep=false")
    assert turned_off == [("one by one", "the backend's option lockstep is false")] * 5
    table, *dense = words()
    convolved = weights_in(process_of(table, nn.Conv1d(2, 2, 1), *dense), data)
    assert convolved[0] == ("factors", "for clients with up to 10,000 rows, alone")
    assert convolved[1][0] == "one by one"
    assert "convolution runs for one client at a time" in convolved[1][1]


@pytest.mark.parametrize("option", ["true", "false"])
def test_alike_clients_go_in_groups_and_the_others_alone(option, monkeypatch):
    seen, run_parts = [], Lockstep._run_parts
    monkeypatch.setattr(Lockstep, "_run_parts", lambda *a: seen.extend(a[1]) or run_parts(*a))
    process = process_of(*words())
    with fd.local(backends=[f"torch:lockstep={option}", "numpy"], threads=1):
        process.next(process.initialize(), clients_with(7, *[12] * 9, 30))
    found = [(part.variant.is_for_groups, part.positions.tolist()) for part in seen]
    assert found == ([(True, [*range(1, 10)]), (False, [0, 10])] if option == "true" else [])


@pytest.mark.parametrize(
    ("width", "steps", "unrolled"),
    [(128, 6, 6), (128, 7, None), (2**9 + 1, 2, None)],
    ids=["the most steps", "one step more", "a weight that is too large"],
)
def test_only_few_steps_on_small_weights_are_unrolled(width, steps, unrolled, monkeypatch):
    seen, run_parts = [], Lockstep._run_parts
    monkeypatch.setattr(Lockstep, "_run_parts", lambda *a: seen.extend(a[1]) or run_parts(*a))
    process = process_of(nn.Linear(2**9, width))
    data = fd.ClientData([(torch.rand(2 * steps, 2**9), torch.arange(2 * steps)) for _ in range(9)])
    found = []
    for backend in ("torch", "torch:fuse=false"):
        with fd.local(backends=[backend, "numpy"], threads=1):
            found.append(process.weights(process.next(process.initialize(), data.batch(2))[0]))
    torch.testing.assert_close(*found)
    assert [(x.variant.is_for_groups, x.variant.unrolled) for x in seen] == [(True, unrolled)]


def test_workers_get_the_same_weights():
    process, data = process_of(*words()), clients_with(*[12] * 40, 7)
    with fd.local(backends=["torch:fuse=false", "numpy"]):
        expected = process.weights(process.next(process.initialize(), data)[0])
    with fd.launch_workers(1) as addresses, fd.connect(addresses) as runtime:
        found = process.weights(process.next(process.initialize(), data)[0])
        assert "factors (for groups" in str(runtime.explain(process.computation(data)))
    torch.testing.assert_close(found, expected)
