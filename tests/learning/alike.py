"""One small network in each framework, with the same weights, and as a plain PyTorch function.

Its weights are `[body kernel, body bias, head kernel, head bias]`, with kernels as Keras has them.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

import fedra as fd

_random = np.random.default_rng(0)
START = [np.float32(_random.normal(0, 0.6, shape)) for shape in ((4, 5), (5,), (5, 3), (3,))]
CLIENTS = [
    (np.float32(_random.normal(0, 1, (rows, 4))), _random.integers(3, size=rows))
    for rows in (12, 6, 20, 9)
]
BATCH = 6
DATA = fd.ClientData(CLIENTS).batch(BATCH)


def scores_of(weights, x):
    return torch.tanh(x @ weights[0] + weights[1]) @ weights[2] + weights[3]


def loss_of(weights, batch):
    return functional.cross_entropy(scores_of(weights, batch[0]), batch[1])


def gradients_of(weights, batch, loss=loss_of):
    own = [x.detach().requires_grad_() for x in weights]
    return torch.autograd.grad(loss(own, batch), own)


def batches_of(client, size=BATCH):
    x, y = torch.tensor(client[0]).double(), torch.tensor(client[1])
    return list(zip(x.split(size), y.split(size), strict=True))


def start():
    return [torch.tensor(x).double() for x in START]


def combined(factors, models):
    """The sum of some lists of weights, each times its factor."""
    return [sum(map(torch.mul, xs, factors)) for xs in zip(*models, strict=True)]


def descended(weights, batches, rate, loss=loss_of):
    for batch in batches:
        weights = combined([1, -rate], [weights, gradients_of(weights, batch, loss)])
    return weights


def mean_of(models, weights=None):
    weights = [len(y) for _, y in CLIENTS] if weights is None else weights
    return combined([weight / sum(weights) for weight in weights], models)


def assert_close(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs), atol=tolerance)


class Alike(NamedTuple):
    """`listed` turns what `process.weights` gives into the list of weights."""

    model: object
    listed: Callable


def module():
    body = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh())
    network = torch.nn.Sequential(collections.OrderedDict(body=body, head=torch.nn.Linear(5, 3)))
    for parameter, value in zip(network.parameters(), START, strict=True):
        parameter.data = torch.tensor(value.T).contiguous()
    return network


def listed_from_torch(weights):
    return [x.numpy().T for x in weights.values()]


def keras_model():
    import keras

    layers = [keras.layers.Dense(5, "tanh", name="body"), keras.layers.Dense(3, name="head")]
    model = keras.Sequential([keras.Input([4]), *layers])
    model.set_weights(START)
    return model


def in_torch():
    model = fd.learning.from_torch(module(), loss=functional.cross_entropy, metrics=["accuracy"])
    return Alike(model, listed_from_torch)


def in_keras():
    import keras

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return Alike(fd.learning.from_keras(keras_model(), loss=loss, metrics=["accuracy"]), list)


def in_jax():
    import jax

    def loss(weights, batch):
        (x, y), (body, head) = batch, (weights["body"], weights["head"])
        scores = jax.numpy.tanh(x @ body[0] + body[1]) @ head[0] + head[1]
        mean = -(jax.nn.log_softmax(scores) * jax.nn.one_hot(y, 3)).sum(1).mean()
        return mean, {"accuracy": (scores.argmax(1) == y).mean()}, scores

    return Alike(fd.learning.from_jax(loss, _by_layer()), _listed_by_layer)


def in_tensorflow():
    import tensorflow as tf

    def loss(weights, batch):
        (x, y), (body, head) = batch, (weights["body"], weights["head"])
        scores = tf.tanh(x @ body[0] + body[1]) @ head[0] + head[1]
        mean = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, scores))
        accuracy = tf.reduce_mean(tf.cast(tf.argmax(scores, 1) == y, tf.float32))
        return mean, {"accuracy": accuracy}, scores

    return Alike(fd.learning.from_function(loss, _by_layer()), _listed_by_layer)


def _by_layer():
    return {"body": tuple(START[:2]), "head": tuple(START[2:])}


def _listed_by_layer(weights):
    return [*weights["body"], *weights["head"]]


FRAMEWORKS = {"torch": in_torch, "keras": in_keras, "jax": in_jax, "tensorflow": in_tensorflow}


def after_a_round(process, data=DATA):
    state, metrics = process.next(process.initialize(), data)
    return process.weights(state), metrics
