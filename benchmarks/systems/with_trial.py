"""No framework: factored updates in lockstep, written by hand in TensorFlow's ops.

It shows what the planner could reach. It takes only dense layers.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

# The quickest sizes of group that a search found.
_GROUP = {"linear": 50, "mlp": 10}


class _Layer:
    """A dense layer of a group's clients, whose kernel is the server's plus inputsᵀ·steps."""

    def __init__(self, kernel, bias):
        self._kernel, self._bias, self._inputs, self._steps = kernel, bias, [], []

    def forward(self, x):
        return self._product(x, self._inputs, self._steps, is_flipped=False) + self._bias

    def backward(self, step):
        return self._product(step, self._steps, self._inputs, is_flipped=True)

    def descend(self, x, step):
        self._inputs = [tf.concat([*self._inputs, x], 1)]
        self._steps = [tf.concat([*self._steps, step], 1)]
        self._bias += tf.reduce_sum(step, 1, keepdims=True)

    def summed_changes(self, shares):
        (steps,) = self._steps
        inputs, steps = (
            _stacked(*self._inputs),
            _stacked(steps if shares is None else steps * shares),
        )
        return tf.matmul(inputs, steps, transpose_a=True), tf.reduce_sum(steps, 0)

    def _product(self, x, near, far, is_flipped):
        shared = tf.matmul(_stacked(x), self._kernel, transpose_b=is_flipped)
        own = (tf.matmul(x, a, transpose_b=True) @ b for a, b in zip(near, far, strict=True))
        return sum(own, tf.reshape(shared, [-1, x.shape[1], shared.shape[-1]]))


def _stacked(x):
    return tf.reshape(x, [-1, x.shape[-1]])


def summed_changes(workload, weights, pixels, labels, rates=None, shares=None):
    """If a group is padded, each row has its own rate, and each client its share of the mean."""
    layers, size = list(map(_Layer, weights[::2], weights[1::2])), workload.batch_size
    for first in range(0, pixels.shape[1], size):
        inputs = [pixels[:, first : first + size]]
        for layer in layers[:-1]:
            inputs.append(tf.nn.relu(layer.forward(inputs[-1])))
        predicted = tf.nn.softmax(layers[-1].forward(inputs[-1]))
        wanted = tf.one_hot(labels[:, first : first + size], predicted.shape[-1])
        rate = workload.learning_rate / size if rates is None else rates[:, first : first + size]
        step = (wanted - predicted) * rate
        for layer, x in reversed(list(zip(layers, inputs, strict=True))):
            earlier = tf.raw_ops.ReluGrad(gradients=layer.backward(step), features=x)
            layer.descend(x, step)
            step = earlier
    return [change for layer in layers for change in layer.summed_changes(shares)]


def train(workload, stopwatch):
    tf.config.threading.set_intra_op_parallelism_threads(1)
    columns = [tf.constant(np.stack(column)) for column in zip(*workload.clients(), strict=True)]
    weights, cores = list(map(tf.constant, workload.initial_weights())), os.sched_getaffinity(0)

    @tf.function
    def add_up(weights, groups):
        totals = list(map(tf.zeros_like, weights))
        for group in groups:
            changes = summed_changes(workload, weights, *(tf.gather(x, group) for x in columns))
            totals = tf.nest.map_structure(tf.add, totals, changes)
        return totals

    stopwatch.start()
    with ThreadPoolExecutor(len(cores)) as pool:
        for round_ in range(workload.rounds):
            groups = workload.cohort(round_).reshape(-1, _GROUP[workload.model])
            shards = list(map(tf.constant, np.array_split(groups, len(cores))))
            totals = zip(*pool.map(add_up, [weights] * len(shards), shards), strict=True)
            means = (tf.add_n(parts) / workload.cohort_size for parts in totals)
            weights = list(map(tf.add, weights, means))
            stopwatch.lap()
    return weights
