"""No framework and no autograd: a model with an embedding table, by hand in TensorFlow's ops.

Clients go one by one, and each trains only the rows of the table that it looks up. The graph gets
the same kernels and the same kind of session as Fedra's own.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from fedra.backends.protocol import Cancellation
from fedra.backends.tensorflow import onednn
from fedra.backends.tensorflow.session import GraphRunner
from fedra.cores import core_count, threads_per_op
from fedra.values.arrays import balanced_cuts, offsets_of


def _product(x, y, **transposes):
    return onednn.outputs_of(tf.matmul(x, y, **transposes).op)[0]


def _after_step(weights, places, labels, rate):
    rows, inner, inner_bias, outer, outer_bias = weights
    x = tf.reshape(tf.gather(rows, places), [-1, inner.shape[0]])
    hidden = tf.nn.relu(tf.nn.bias_add(_product(x, inner), inner_bias))
    predicted = tf.nn.softmax(tf.nn.bias_add(_product(hidden, outer), outer_bias))
    step = tf.one_hot(labels, outer.shape[1]) - predicted
    step *= rate / tf.cast(tf.size(labels), tf.float32)
    earlier = tf.raw_ops.ReluGrad(
        gradients=_product(step, outer, transpose_b=True), features=hidden
    )
    of_rows = tf.reshape(_product(earlier, inner, transpose_b=True), [-1, rows.shape[1]])
    return [
        tf.tensor_scatter_nd_add(rows, tf.reshape(places, [-1, 1]), of_rows),
        inner + _product(x, earlier, transpose_a=True),
        inner_bias + tf.reduce_sum(earlier, 0),
        outer + _product(hidden, step, transpose_a=True),
        outer_bias + tf.reduce_sum(step, 0),
    ]


def _with_client(workload, totals, weights, inputs, labels):
    """The totals hold the changes to the table, and the other weights themselves."""
    (ids, places), count = tf.unique(tf.reshape(inputs, [-1])), tf.size(labels)
    places, before = tf.reshape(places, [-1, inputs.shape[1]]), tf.gather(weights[0], ids)

    def take_step(first, own):
        batch = slice(first, first + workload.batch_size)
        return batch.stop, _after_step(own, places[batch], labels[batch], workload.learning_rate)

    _, (rows, *dense) = tf.while_loop(
        lambda at, _: at < count, take_step, [0, [before, *weights[1:]]]
    )
    share, table = tf.cast(count, tf.float32), tf.raw_ops.Snapshot(input=totals[0])
    table = tf.raw_ops.InplaceAdd(x=table, i=ids, v=(rows - before) * share)
    return [table, *(total + x * share for total, x in zip(totals[1:], dense, strict=True))]


def _adder(workload, weights, columns):
    """A graph from the weights, the columns and the bounds of some clients to their totals."""
    with tf.Graph().as_default() as graph:
        fed = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in (*weights, *columns)]
        bounds = tf.compat.v1.placeholder(tf.int64, [None, 2])
        *weights, inputs, labels = fed

        def add_client(at, totals):
            own = slice(*tf.unstack(bounds[at]))
            return at + 1, _with_client(workload, totals, weights, inputs[own], labels[own])

        first = [0, list(map(tf.zeros_like, weights))]
        _, totals = tf.while_loop(lambda at, _: at < tf.shape(bounds)[0], add_client, first)
    return GraphRunner(graph, [*fed, bounds], totals, [], "CPU:0")


def train(workload, stopwatch):
    clients, weights = workload.clients(), workload.initial_weights()
    columns = [np.concatenate(column) for column in zip(*clients, strict=True)]
    lengths = np.array([len(labels) for _, labels in clients])
    bounds = np.lib.stride_tricks.sliding_window_view(offsets_of(lengths), 2)
    adder, cores = _adder(workload, weights, columns), core_count()

    def add_up(shard):
        return adder.run([*weights, *columns, bounds[shard]], Cancellation())

    stopwatch.start()
    with ThreadPoolExecutor(cores, initializer=threads_per_op.set, initargs=[1]) as pool:
        for cohort in map(workload.cohort, range(workload.rounds)):
            cuts = balanced_cuts(lengths[cohort] + 2 * workload.batch_size, cores)
            totals = zip(*pool.map(add_up, [cohort[cut] for cut in cuts]), strict=True)
            table, *dense = (sum(parts) / np.float32(lengths[cohort].sum()) for parts in totals)
            weights = [weights[0] + table, *dense]
            stopwatch.lap()
    return weights
