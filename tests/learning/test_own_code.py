"""Optimizers, penalties and aggregators that users write, as TensorFlow code or as array code."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import fedra as fd
from fedra import aggregators, learning
from tests.learning import regression
from tests.learning.regression import START, average, batches, descend, gradient, run

CLIENTS = regression.clients()
LIMIT = 0.25


class ClippedInTensorFlow(learning.Optimizer):
    """Clips the gradient, and leaves the rest to one of Fedra's optimizers."""

    inner = learning.sgd(1, momentum=0.5)

    def slots(self, weight):
        return tuple(tf.identity(slot) for slot in self.inner.slots(weight))

    def step(self, weight, gradient, slots, rate, count):
        clipped = tf.clip_by_value(gradient, -LIMIT, LIMIT)
        weight, slots = self.inner.step(weight, clipped, slots, rate, count)
        assert all(map(tf.is_tensor, (weight, *slots)))
        return weight, slots


class ClippedInArrays(learning.Optimizer):
    def slots(self, weight):
        return (weight.__array_namespace__().zeros_like(weight),)

    def step(self, weight, gradient, slots, rate, count):
        velocity = 0.5 * slots[0] + gradient.__array_namespace__().clip(gradient, -LIMIT, LIMIT)
        return weight - rate * velocity, (velocity,)


def clipped_step(w, velocity, slope, rate):
    velocity = 0.5 * velocity + np.clip(slope, -LIMIT, LIMIT)
    return w - rate * velocity, velocity


@pytest.mark.parametrize("kind", [ClippedInTensorFlow, ClippedInArrays])
def test_an_optimizer_works_at_the_clients_and_the_server(kind, anywhere):
    def train(w, client):
        velocity = 0
        for x, y in batches(*client):
            w, velocity = clipped_step(w, velocity, gradient(w, x, y), 0.1)
        return w

    w, velocity = START, 0
    for _ in range(2):
        change = average([train(w, client) for client in CLIENTS], CLIENTS) - w
        w, velocity = clipped_step(w, velocity, -change, 0.75)
    process = learning.fed_avg(
        regression.model(), client_optimizer=kind(0.1), server_optimizer=kind(0.75)
    )
    assert_allclose(run(process, CLIENTS, 2), w, rtol=1e-10)


def penalty_in_tensorflow(anchor):
    near = learning.proximal(anchor, 0.5)
    return lambda trainable: near(trainable) + tf.reduce_sum(tf.sin(trainable[0]))


def penalty_in_arrays(anchor):
    def penalty(trainable):
        (w,) = trainable
        xp = w.__array_namespace__()
        return xp.sum(0.25 * xp.square(w - anchor.trainable[0]) + xp.sin(w))

    return penalty


@pytest.mark.parametrize("penalty_for", [penalty_in_tensorflow, penalty_in_arrays])
def test_a_penalty_adds_its_gradient(penalty_for, anywhere):
    def client_update(trainer, weights, state, data, seed):
        return trainer.train(weights, data, seed, penalty=penalty_for(weights))

    process = learning.Process(
        regression.model(), client_update, client_optimizer=learning.sgd(0.1)
    )
    ends = [descend(START, own, 0.1, lambda w: 0.5 * (w - START) + np.cos(w)) for own in CLIENTS]
    assert_allclose(run(process, CLIENTS, 1), average(ends, CLIENTS), rtol=1e-10)


class Vote(aggregators.Aggregator):
    """Moves each weight the way that most clients want, by a step that halves every round."""

    def initialize(self):
        return np.float64(0.125)

    def aggregate(self, state, inputs):
        def signs(tensors):
            return tuple(x.__array_namespace__().sign(x) for x in tensors)

        votes = fd.federated_sum(fd.federated_map(signs, inputs.value))
        result = fd.federated_map(
            lambda own, size: tuple(size * x for x in signs(own)), (votes, state)
        )
        return aggregators.Aggregate(state / 2, result, {})


def test_an_aggregator_may_be_array_code(anywhere):
    w = START
    for size in (0.125, 0.0625):
        w = w + size * np.sign(sum(np.sign(descend(w, client, 0.1) - w) for client in CLIENTS))
    process = learning.fed_avg(
        regression.model(), client_optimizer=learning.sgd(0.1), aggregator=Vote()
    )
    assert_allclose(run(process, CLIENTS, 2), w, rtol=1e-10)
