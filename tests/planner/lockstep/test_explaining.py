"""What `runtime.explain` says of each weight, and what real sizes get with default settings."""

import re

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import fedra as fd
from fedra import learning
from fedra.backends.lockstep import Lockstep

TABLE_SIZES = "with up to 625 rows, and rows times batch size up to 24,242"


@pytest.fixture
def parts(monkeypatch):
    """The parts of each shard that was not left whole to the original stage."""
    seen, run_parts = [], Lockstep._run_parts
    monkeypatch.setattr(Lockstep, "_run_parts", lambda *a: seen.extend(a[1]) or run_parts(*a))
    return seen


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


def clients_with(*sizes, batch=5, **options):
    chance = np.random.default_rng(0)
    rows = [(chance.integers(5000, size=(n, 2)), chance.integers(4, size=n)) for n in sizes]
    return fd.ClientData(rows).batch(batch, **options)


def weights_in(process, data, backend="torch"):
    with fd.local(backends=[backend, "numpy"]) as runtime:
        explanation = runtime.explain(process.computation(data))
    weights = [weight for stage in explanation.stages for weight in stage.weights]
    assert all(f"{x.type}: {x.method} ({x.why})" in str(explanation) for x in weights)
    return [(x.method, x.why) for x in weights]


def test_each_weight_is_decided_by_itself():
    assert weights_in(process_of(*words()), clients_with(3)) == [
        ("factors", f"for clients {TABLE_SIZES}, in groups or alone"),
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
    assert convolved[0] == ("factors", f"for clients {TABLE_SIZES}, alone")
    assert convolved[1][0] == "one by one"
    assert "convolution runs for one client at a time" in convolved[1][1]


@pytest.mark.parametrize("option", ["true", "false"])
def test_alike_clients_go_in_groups_and_the_others_alone(option, parts):
    process = process_of(*words())
    with fd.local(backends=[f"torch:lockstep={option}", "numpy"], threads=1):
        process.next(process.initialize(), clients_with(7, *[12] * 9, 30))
    found = [(part.variant.is_for_groups, part.positions.tolist()) for part in parts]
    assert found == ([(True, [*range(1, 10)]), (False, [0, 10])] if option == "true" else [])


@pytest.mark.parametrize(
    ("width", "steps", "unrolled"),
    [(128, 6, 6), (128, 7, None), (2**9 + 1, 2, None)],
    ids=["the most steps", "one step more", "a weight that is too large"],
)
def test_only_few_steps_on_small_weights_are_unrolled(width, steps, unrolled, parts):
    process = process_of(nn.Linear(2**9, width))
    data = fd.ClientData([(torch.rand(2 * steps, 2**9), torch.arange(2 * steps)) for _ in range(9)])
    found = []
    for backend in ("torch", "torch:fuse=false"):
        with fd.local(backends=[backend, "numpy"], threads=1):
            found.append(process.weights(process.next(process.initialize(), data.batch(2))[0]))
    torch.testing.assert_close(*found)
    assert [(x.variant.is_for_groups, x.variant.unrolled) for x in parts] == [(True, unrolled)]


def one_round(process, data):
    with fd.local(backends=["torch", "numpy"], threads=1):
        process.next(process.initialize(), data)


@pytest.mark.parametrize(
    ("rows", "batch", "clips"),
    [(625, 5, False), (242, 100, False), (200, 5, True), (60, 40, True)],
    ids=["many ids", "large batches", "many ids with a norm", "large batches with a norm"],
)
def test_a_table_has_factors_only_within_its_limits(rows, batch, clips, parts):
    process = process_of(*words(), aggregator=fd.aggregators.clipping(1.0) if clips else None)
    one_round(process, clients_with(5, rows, rows + 1, batch=batch))
    assert [(x.variant is not None, x.positions.tolist()) for x in parts] == [
        (True, [0, 1]),
        (False, [2]),
    ]


def test_batches_of_a_fixed_size_have_the_same_limits(parts):
    process, data = process_of(*words()), clients_with(*[105] * 9, batch=20, drop_remainder=True)
    assert weights_in(process, data) == weights_in(process, clients_with(3))
    one_round(process, data)
    (part,) = parts
    assert part.variant.is_for_groups
    assert part.variant.formed.isdisjoint([0, 1])


@pytest.mark.parametrize(("rows", "is_grouped"), [(250, True), (260, False)])
def test_groups_end_where_a_formed_weight_would_leave_no_room(rows, is_grouped, parts):
    process = process_of(nn.Linear(784, 200), nn.Linear(200, 200), nn.Linear(200, 4))
    data = fd.ClientData([(torch.rand(rows, 784), torch.arange(rows) % 4)] * 8).batch(10)
    assert weights_in(process, data)[0] == ("factors", "for groups of clients with up to 250 rows")
    one_round(process, data)
    assert bool(parts) == is_grouped


@pytest.mark.parametrize(("batch", "is_grouped"), [(4, True), (32, False)])
def test_clients_with_small_weights_and_large_tensors_go_one_by_one(batch, is_grouped, parts):
    process = process_of(nn.Linear(3, 64), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 64, 2))
    data = fd.ClientData([(torch.rand(64, 64, 3), torch.arange(64) % 2)] * 8).batch(batch)
    rows = re.search(
        r"groups need batches of up to about (\d+) rows", weights_in(process, data)[0][1]
    )
    assert (batch <= int(rows[1])) == is_grouped
    one_round(process, data)
    assert bool(parts) == is_grouped


@pytest.mark.parametrize(("count", "is_grouped"), [(255, False), (256, True)])
def test_tensorflow_says_how_many_steps_its_groups_need(count, is_grouped, parts):
    def loss(weights, batch):
        return tf.reduce_mean(tf.square(batch @ weights[0]))

    model = learning.from_function(loss, [np.ones((64, 64), np.float32)])
    process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1))
    data = fd.ClientData([np.ones((4, 64), np.float32)] * count).batch(2)
    ((_, why),) = weights_in(process, data, "tensorflow")
    assert why.endswith("groups need a shard with 512 steps in all")
    with fd.local(backends=["tensorflow", "numpy"], threads=1):
        process.next(process.initialize(), data)
    assert bool(parts) == is_grouped


def test_workers_get_the_same_weights():
    process, data = process_of(*words()), clients_with(*[12] * 40, 7)
    with fd.local(backends=["torch:fuse=false", "numpy"]):
        expected = process.weights(process.next(process.initialize(), data)[0])
    with fd.launch_workers(1) as addresses, fd.connect(addresses) as runtime:
        found = process.weights(process.next(process.initialize(), data)[0])
        assert "factors (for groups" in str(runtime.explain(process.computation(data)))
    torch.testing.assert_close(found, expected)
