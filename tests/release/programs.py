"""The programs that the release stored, each with the arguments of one call."""

import numpy as np
import tensorflow as tf

import fedra as fd
from fedra import aggregators
from tests.release import experiments

AGES = [[31.0, 45.0], [52.0], [28.0, 64.0, 40.0]]


@fd.federated_computation("{float32[?]}@CLIENTS")
def standardize(ages):
    """Two exchanges, with a value that stays at the clients between them."""
    logs = fd.federated_map(lambda own: tf.math.log(own), ages)
    sizes = fd.federated_map(lambda own: tf.size(own), ages)
    mean = fd.federated_mean(fd.federated_map(lambda own: tf.reduce_mean(own), logs), sizes)
    gaps = fd.federated_map(lambda own, mean: own - mean, (logs, fd.federated_broadcast(mean)))
    widest = fd.federated_map(lambda own: tf.reduce_max(abs(own)), gaps)
    return {"gaps": gaps, "least": fd.federated_min(widest), "most": fd.federated_max(widest)}


@fd.federated_computation("{int32[2]}@CLIENTS", "float32[4,2]@SERVER")
def look_up(keys, table):
    row_at = fd.tf_computation(lambda table, key: table[key], "float32[4,2]", "int32")
    rows = fd.federated_select(keys, fd.federated_value(4, fd.SERVER), table, row_at)
    return fd.federated_sum(fd.sequence_sum(rows))


@fd.federated_computation("{int32}@CLIENTS", "{int64[2]}@CLIENTS")
def secure_and_plain_sums(cases, flags):
    return {
        "cases": fd.federated_secure_sum(cases, 1000),
        "clients": fd.federated_sum(fd.federated_value(1, fd.CLIENTS)),
        "flags": fd.federated_secure_sum_bitwidth(flags, 4),
    }


@fd.federated_computation("{int64*}@CLIENTS")
def product_of_squares(numbers):
    def own_sum(own):
        return fd.sequence_reduce(
            fd.sequence_map(lambda n: n * n, own), np.int64(0), lambda total, n: total + n
        )

    sums = fd.federated_map(fd.federated_computation(own_sum), numbers)
    return fd.federated_aggregate(
        sums, np.int64(1), lambda a, b: a * b, lambda a, b: a * b, lambda product: -product
    )


@fd.federated_computation("{str[?]}@CLIENTS")
def score_words(words):
    """Its leaf has a table, so it cannot be fused."""

    def score(own):
        pairs = tf.lookup.KeyValueTensorInitializer(["yes", "no"], [10, -1])
        return tf.reduce_sum(tf.lookup.StaticHashTable(pairs, 0).lookup(own))

    return fd.federated_sum(fd.federated_map(score, words))


@fd.federated_computation("{float32}@CLIENTS")
def with_unseeded_noise(values):
    """The noise is too small to change the rounded total."""
    noise = fd.federated_eval(lambda: tf.random.uniform([], 0, 0.01), fd.CLIENTS)
    return fd.federated_map(lambda total: tf.round(total), fd.federated_sum(values + noise))


@fd.federated_computation("{float32[2]}@CLIENTS")
def in_two_frameworks(vectors):
    squared_norm = fd.jax_computation(lambda x: (x * x).sum(), "float32[2]")
    mean = fd.federated_mean(fd.federated_map(squared_norm, vectors))
    return fd.federated_map(lambda x: tf.sqrt(x), mean)


@fd.tf_computation("float32[?]", "float32")
def scale(x, factor):
    return x * factor


AGGREGATORS = {
    "sum": aggregators.sum,
    "mean": aggregators.mean,
    "unweighted_mean": lambda: aggregators.mean(weighted=False),
    "clipping": lambda: aggregators.clipping(0.3),
    "adaptive_clipping": lambda: aggregators.adaptive_clipping(initial_norm=0.3),
    "drop_non_finite": aggregators.drop_non_finite,
    "quantized": lambda: aggregators.quantized(4),
    "median": aggregators.median,
    "trimmed_mean": lambda: aggregators.trimmed_mean(0.25),
    "secure_mean": lambda: aggregators.secure_mean(0.5),
    "private_secure_mean": lambda: experiments.private(
        inner=aggregators.secure_mean(0.5), insecure_seed=1
    ),
}


def calls():
    """By name, each program and its arguments."""
    yield from _written_by_hand()
    processes = {name: make() for name, make in experiments.ALGORITHMS.items()}
    processes |= {name: experiments.fed_avg(make()) for name, make in AGGREGATORS.items()}
    data = experiments.clients().batch(experiments.BATCH_SIZE)
    evaluations = {}
    for name, process in processes.items():
        state = process.initialize()
        yield f"round_{name}", process.computation(data), _round_arguments(process, state)
        evaluate = process.evaluation.computation(data)
        arguments = [state.weights, _batches()]
        evaluations.setdefault(
            evaluate.definition.digest, (f"evaluation_{name}", evaluate, arguments)
        )
    yield from evaluations.values()
    ditto = processes["ditto"]
    personal = [[ditto.initialize().weights] * experiments.POPULATION, _batches()]
    evaluate = ditto.evaluation.computation(data, personal=True, per_client=True)
    yield "evaluation_per_client", evaluate, personal


def _written_by_hand():
    analytics, ages = fd.learning.analytics, "{float64[?]}@CLIENTS"
    for program, *arguments in [
        (standardize, AGES),
        (look_up, [[0, 3], [3, 3], [1, 0]], np.arange(8.0).reshape(4, 2)),
        (secure_and_plain_sums, [12, 7, 30], [[1, 15], [0, 2], [3, 3]]),
        (product_of_squares, [[1, 2], [3], [1, 1]]),
        (score_words, [["yes", "maybe"], ["no", "yes"]]),
        (with_unseeded_noise, [1.0, 2.0, 4.0]),
        (in_two_frameworks, [[3.0, 4.0], [0.0, 5.0]]),
        (scale, [1.0, 2.5], 4.0),
    ]:
        yield program.__name__, program, arguments
    yield "mean_and_variance", analytics.mean_and_variance.specialize(ages), [AGES]
    yield "quantiles", analytics.quantiles([0.5], exchanges=4).specialize(ages), [AGES]


def _batches():
    size = experiments.BATCH_SIZE
    tables = [experiments.rows(4 + seed, seed) for seed in range(experiments.POPULATION)]
    cuts = slice(size), slice(size, None)
    return [[{"x": x[cut], "y": y[cut]} for cut in cuts] for x, y in tables]


def _round_arguments(process, state):
    clients = range(experiments.POPULATION)
    change = fd.StructType([fd.TensorType(w.dtype, w.shape) for w in state.weights.trainable])
    parts = ("weights", "optimizer", "aggregator", "shared")
    return [
        {part: getattr(state, part) for part in parts},
        _batches(),
        [[client, 9] for client in clients],
        () if state.clients is None else [state.clients[client] for client in clients],
        {
            "client_rate": 0.1,
            "server_rate": 0.5,
            "entropy": process.aggregator.entropy(state.aggregator, change),
        },
    ]
