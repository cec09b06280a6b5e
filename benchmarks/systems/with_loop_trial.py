"""No framework and no autograd: the fewest of TensorFlow's ops, written by hand for one client.

It takes dense layers, perhaps after an embedding table, of which a client trains only the rows that
it looks up. The graph gets the same kernels and the same kind of session as Fedra's own.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from fedra.backends.protocol import Cancellation
from fedra.backends.tensorflow import onednn
from fedra.backends.tensorflow.session import GraphRunner
from fedra.cores import core_count, threads_per_op
from fedra.values.arrays import balanced_cuts, concatenate, offsets_of


def _product(x, y, **transposes):
    return onednn.outputs_of(tf.matmul(x, y, **transposes).op)[0]


def _after_step(weights, inputs, labels, rate):
    *tables, dense = weights
    xs = [tf.reshape(tf.gather(*tables, inputs), [-1, dense[0].shape[0]]) if tables else inputs]
    for at in range(0, len(dense), 2):
        output = tf.nn.bias_add(_product(xs[-1], dense[at]), dense[at + 1])
        xs.append(tf.nn.relu(output) if at + 2 < len(dense) else tf.nn.softmax(output))
    step = tf.one_hot(labels, dense[-1].shape[0]) - xs.pop()
    step *= rate / tf.cast(tf.size(labels), tf.float32)
    stepped = []
    for at, x in reversed(list(enumerate(xs))):
        kernel, bias = dense[2 * at : 2 * at + 2]
        stepped[:0] = [
            kernel + _product(x, step, transpose_a=True),
            bias + tf.raw_ops.BiasAddGrad(out_backprop=step),
        ]
        step = _product(step, kernel, transpose_b=True)
        step = tf.raw_ops.ReluGrad(gradients=step, features=x) if at else step
    places = tf.reshape(inputs, [-1, 1])
    tables = [
        tf.tensor_scatter_nd_add(x, places, tf.reshape(step, [-1, x.shape[1]])) for x in tables
    ]
    return [*tables, stepped]


def _trained(workload, weights, inputs, labels):
    def take_step(first, own):
        stop = first + workload.batch_size
        batch = (tf.strided_slice(x, first, stop, [1]) for x in (inputs, labels))
        return stop, _after_step(own, *batch, workload.learning_rate)

    count = tf.size(labels)
    return tf.while_loop(lambda at, _: at[0] < count, take_step, [tf.constant([0]), weights])[1]


def _with_client(workload, totals, weights, inputs, labels):
    """The totals hold the changes to a table, and the other weights themselves."""
    share, first = tf.cast(tf.size(labels), tf.float32), len(weights) % 2
    if first:
        ids, places = tf.unique(tf.reshape(inputs, [-1]))
        places, before = tf.reshape(places, [-1, inputs.shape[1]]), tf.gather(weights[0], ids)
        rows, dense = _trained(workload, [before, weights[1:]], places, labels)
        table = tf.raw_ops.Snapshot(input=totals[0])
        tables = [tf.raw_ops.InplaceAdd(x=table, i=ids, v=(rows - before) * share)]
    else:
        *tables, dense = _trained(workload, [weights], inputs, labels)
    return [*tables, *(total + x * share for total, x in zip(totals[first:], dense, strict=True))]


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
    columns = list(map(concatenate, zip(*clients, strict=True)))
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
            first, *rest = (sum(parts) / np.float32(lengths[cohort].sum()) for parts in totals)
            weights = [weights[0] + first if len(weights) % 2 else first, *rest]
            stopwatch.lap()
    return weights
