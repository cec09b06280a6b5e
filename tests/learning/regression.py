"""A small least-squares problem, as a model for Fedra and as plain NumPy."""

import numpy as np
import tensorflow as tf

import fedra as fd

START = np.array([0.5, -1.0, 2.0])
BATCH = 4


def clients(sizes=(6, 9, 3), seed=0):
    """Each client has a slope of its own, so that local training drifts."""
    generator = np.random.default_rng(seed)
    xs = [generator.normal(size=(size, 3)) for size in sizes]
    return [(x, x @ generator.normal(size=3)) for x in xs]


def model():
    def loss(weights, batch):
        x, y = batch
        error = tf.linalg.matvec(x, weights) - y
        return tf.reduce_mean(error**2) / 2, {"absolute": tf.reduce_mean(abs(error))}

    return fd.learning.from_function(loss, START)


def gradient(w, x, y):
    return x.T @ (x @ w - y) / len(y)


def batches(x, y):
    return [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(y), BATCH)]


def descend(w, client, rate, extra=lambda w: 0):
    for x, y in batches(*client):
        w = w - rate * (gradient(w, x, y) + extra(w))
    return w


def average(values, members):
    return np.average(values, axis=0, weights=[len(y) for _, y in members])


def run(process, members, rounds):
    """The weights after some rounds with all the clients."""
    state, data = process.initialize(), fd.ClientData(members).batch(BATCH)
    for _ in range(rounds):
        state, _ = process.next(state, data)
    return process.weights(state)
