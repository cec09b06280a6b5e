"""No framework: the method of `with_trial`, for clients that are padded to a few sizes."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from benchmarks.systems.with_trial import summed_changes

# Each number of steps is this many times the one before. From 1.1 to 1.5, none is quicker.
_SPACING = 1.25
_MOST_ROWS_IN_GROUP = 800


def _step_counts(most):
    counts = [1]
    while counts[-1] < most:
        counts.append(max(counts[-1] + 1, int(counts[-1] * _SPACING)))
    return np.array(counts)


def _groups(cohort, padded):
    """The clients of each group, from the longest."""
    for length in np.unique(padded[cohort])[::-1]:
        alike = cohort[padded[cohort] == length]
        count = -(-len(alike) * length // _MOST_ROWS_IN_GROUP)
        yield from np.array_split(alike, min(count, len(alike)))


def train(workload, stopwatch):
    tf.config.threading.set_intra_op_parallelism_threads(1)
    clients, size = workload.clients(), workload.batch_size
    columns = [tf.constant(np.concatenate(column)) for column in zip(*clients, strict=True)]
    lengths = np.array([len(labels) for _, labels in clients])
    starts, rungs = np.cumsum(lengths) - lengths, size * _step_counts(lengths.max() / size)
    padded = rungs[np.searchsorted(rungs, lengths)]
    weights = list(map(tf.constant, workload.initial_weights()))

    def compiled(length):
        @tf.function(autograph=False)
        def add_group(weights, totals, rows, rates, shares):
            data = (tf.gather(column, rows) for column in columns)
            changes = summed_changes(workload, weights, *data, rates, shares)
            return list(map(tf.add, totals, changes))

        given = [([None, length], tf.int64), ([None, length, 1],), ([None, 1, 1],)]
        return add_group.get_concrete_function(
            weights, weights, *(tf.TensorSpec(*x) for x in given)
        )

    def add_up(groups):
        totals = list(map(tf.zeros_like, weights))
        for group in groups:
            places, own = np.arange(padded[group[0]]), lengths[group, None]
            in_batch = np.clip(own - places // size * size, 1, size)
            rates = np.float32((places < own) * workload.learning_rate / in_batch)
            given = starts[group, None] + places % own, rates[..., None], np.float32(own[..., None])
            totals = adders[len(places)](weights, totals, *map(tf.constant, given))
        return totals

    cohorts = list(map(workload.cohort, range(workload.rounds)))
    everyone = np.unique(cohorts)
    adders = {length: compiled(length) for length in np.unique(padded[everyone]).tolist()}
    add_up(_groups(everyone, padded))  # No timed round is to wait for a graph to be optimized.
    stopwatch.start()
    with ThreadPoolExecutor(cores := len(os.sched_getaffinity(0))) as pool:
        for cohort in cohorts:
            # The threads take groups from one queue.
            queue = iter(list(_groups(cohort, padded)))
            totals = zip(*pool.map(add_up, [queue] * cores), strict=True)
            means = (tf.add_n(parts) / float(lengths[cohort].sum()) for parts in totals)
            weights = list(map(tf.add, weights, means))
            stopwatch.lap()
    return weights
