"""Several small steps of a client are played in one call, with the results of one at a time."""

import numpy as np
import pytest
import torch

import fedra as fd
from fedra.backends.eager import loops
from fedra.backends.torch import replays

BATCH = fd.StructType([fd.TensorType("int64", [None, 2]), fd.TensorType("int64", [None])])
VIEWS = {
    "in order": lambda data: data.batch(3),
    "shuffled": lambda data: data.shuffle(0).batch(3),
    "for several epochs": lambda data: data.batch(3).repeat(3),
    "as lists": lambda data: list(map(list, data.batch(3))),
}


@fd.torch_computation("int64", BATCH)
def step(total, batch):
    """The result depends on which rows are in which batch, and on the order of both."""
    pairs, labels = batch
    places = torch.arange(1, labels.shape[0] + 1)
    return (31 * total + (places * (pairs[:, 0] - 2 * pairs[:, 1] + labels)).sum()) % 1_000_003


@fd.federated_computation(fd.FederatedType(fd.SequenceType(BATCH), fd.CLIENTS))
def digests(data):
    return fd.federated_map(
        fd.federated_computation(
            lambda batches: fd.sequence_reduce(batches, np.int64(1), step), fd.SequenceType(BATCH)
        ),
        data,
    )


def digest_of(batches):
    total = 1
    for pairs, labels in batches:
        rows = enumerate(zip(pairs.tolist(), labels.tolist(), strict=True), 1)
        total = (31 * total + sum(at * (a - 2 * b + c) for at, ((a, b), c) in rows)) % 1_000_003
    return total


@pytest.mark.parametrize("view", VIEWS)
def test_stacks_keep_each_batch_and_their_order(view, monkeypatch):
    stacks, play = [], loops.Reduction._play_stack
    monkeypatch.setattr(loops.Reduction, "_play_stack", lambda *a: stacks.append(1) or play(*a))
    monkeypatch.setattr(replays, "_PLAYS_BEFORE_RECORDING", 2)
    chance = np.random.default_rng(0)
    clients = [(chance.integers(99, size=(n, 2)), chance.integers(99, size=n)) for n in range(45)]
    data = VIEWS[view](fd.ClientData(clients))
    with fd.local(backends="torch:lockstep=false", threads=1):
        for _ in range(2):
            assert list(digests(data)) == list(map(digest_of, data))
        assert stacks
        stacks.clear()
        assert list(digests(data)) == list(map(digest_of, data))
        assert not stacks  # All have been recorded by now.


def test_elements_of_a_fixed_shape_are_stacked_too():
    twice = fd.torch_computation(lambda total, x: 2 * total + x, "int64", "int64")
    number = fd.federated_computation(
        lambda bits: fd.sequence_reduce(bits, np.int64(0), twice), fd.SequenceType("int64")
    )
    with fd.local(backends="torch"):
        for expected in range(2**15, 2**15 + 12):
            assert number(list(map(int, f"{expected:b}"))) == expected
