"""Random programs give what a naive interpreter gives, on both paths and on workers."""

import functools
import operator
import random
import types

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.backends import NumPy, TensorFlow

MODULUS = 1009


@functools.cache
def _real(leaves):
    """The operations, with leaves of TensorFlow code, of array code, or some of each."""
    common = fd.tf_computation if leaves == "tensorflow" else fd.array_computation
    other = fd.array_computation if leaves == "array" else fd.tf_computation
    mix = common(lambda a, b: (3 * a + b) % MODULUS, "int64", "int64")
    wrap = other(lambda a: a % MODULUS, "int64")
    add = common(lambda a, b: a + b, "int64", "int64")
    if leaves == "array":
        stateful = other(lambda a: a + 1, "int64")
        key = other(lambda a: ((a + np.arange(2)) % 4).astype(np.int32), "int64")
        lookup = other(lambda a, key: a + key, "int64", "int32")
    else:
        stateful = other(lambda a: tf.Variable(a).assign_add(1), "int64")
        key = other(lambda a: tf.cast([a % 4, (a + 1) % 4], tf.int32), "int64")
        lookup = other(lambda a, key: a + tf.cast(key, tf.int64), "int64", "int32")
    return types.SimpleNamespace(
        mix=lambda a, b: fd.federated_map(mix, (a, b)),
        product=lambda a, b: fd.federated_map(wrap, a * b - a),
        stateful=lambda a: fd.federated_map(stateful, a),
        captured=lambda a, b: fd.federated_map(lambda own: mix(b, own), a),
        broadcast=fd.federated_broadcast,
        sum=fd.federated_sum,
        min=fd.federated_min,
        max=fd.federated_max,
        aggregate=lambda a: fd.federated_aggregate(a, 0, add, add, wrap),
        reduce=lambda sequence, zero: fd.sequence_reduce(sequence, zero, mix),
        shift=lambda sequence, by: fd.federated_map(
            lambda own: fd.sequence_map(lambda n: mix(n, by), own), sequence
        ),
        sequence_sum=fd.sequence_sum,
        select=lambda a, table: fd.federated_select(fd.federated_map(key, a), 4, table, lookup),
    )


def _naive(count):
    """The same operations on Python integers, with a list for what clients have."""

    def each(function):
        return lambda *xs: list(map(function, *xs)) if isinstance(xs[0], list) else function(*xs)

    def mix(a, b):
        return (3 * a + b) % MODULUS

    return types.SimpleNamespace(
        mix=each(mix),
        product=each(lambda a, b: (a * b - a) % MODULUS),
        stateful=each(lambda a: a + 1),
        captured=each(lambda a, b: mix(b, a)),
        broadcast=lambda a: [a] * count,
        sum=sum,
        min=min,
        max=max,
        aggregate=lambda a: sum(a) % MODULUS,
        reduce=each(lambda sequence, zero: functools.reduce(mix, sequence, zero)),
        shift=each(lambda sequence, by: [mix(n, by) for n in sequence]),
        sequence_sum=each(sum),
        select=lambda a, table: [[table + own % 4, table + (own + 1) % 4] for own in a],
    )


# The kinds of operand and of result: a number at the Clients or the Server, or a seQuence.
RULES = [
    *((name, kind * 2, kind) for name in ("mix", "product", "captured") for kind in "CS"),
    *((name, "C", "S") for name in ("sum", "min", "max", "aggregate")),
    *[("broadcast", "S", "C")] * 3,
    ("stateful", "C", "C"),
    ("reduce", "QC", "C"),
    ("shift", "QC", "Q"),
    ("sequence_sum", "Q", "C"),
    ("select", "CS", "Q"),
]


def _run(seed, ops, numbers, sequences, number):
    chance, values = random.Random(seed), {"C": [numbers], "Q": [sequences], "S": [number]}
    for _ in range(chance.randint(3, 14)):
        name, operands, result = chance.choice(RULES)
        chosen = [chance.choice(values[kind][-2:]) for kind in operands]
        values[result].append(operator.methodcaller(name, *chosen)(ops))
    return ops.mix(values["C"][-1], numbers), values["Q"][-1], values["S"][-1]


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("leaves", ["tensorflow", "array", "mixed"])
def test_all_ways_of_running_agree(leaves, seed, remote):
    traced = fd.federated_computation(
        functools.partial(_run, seed, _real(leaves)),
        "{int64}@CLIENTS",
        "{int64*}@CLIENTS",
        "int64@SERVER",
    )
    loaded = fd.loads(fd.dumps(traced))
    assert (repr(loaded), fd.dumps(loaded)) == (repr(traced), fd.dumps(traced))
    chance = random.Random(seed)
    # NumPy runs clients in groups only if there are many.
    count = chance.randint(1, 6) * (15 if leaves == "array" and seed % 2 else 1)
    sequences = [chance.sample(range(100), chance.randint(0, 3)) for _ in range(count)]
    arguments = chance.sample(range(100), count), sequences, chance.randrange(100)
    expected = _run(seed, _naive(count), *arguments)
    engines = {"tensorflow": [TensorFlow], "array": [NumPy], "mixed": [NumPy, TensorFlow]}[leaves]
    for runtime in (
        fd.local(backends=[engine() for engine in engines], threads=3),
        fd.local(backends=[engine(fuse=False) for engine in engines]),
        remote,
    ):
        with runtime:
            assert loaded(*arguments) == expected
