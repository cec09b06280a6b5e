"""A program that never ends stops when its call is cancelled."""

import threading
from concurrent.futures import CancelledError

import jax
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.backends import Cancellation, registry
from tests.backends.models import COMPILERS


def spin(x):
    """It ends at once for 0, and never for 1."""
    return tf.while_loop(lambda v: v > 0, lambda v: [tf.abs(tf.sin(v)) + 1], [x])[0]


def nested(x):
    return tf.while_loop(
        lambda v: v > 0, lambda v: [tf.cond(v > 0, lambda: spin(v), lambda: v)], [x]
    )[0]


def spin_in_jax(x):
    endless = jax.jit(lambda v: jax.lax.while_loop(lambda v: v > 0, lambda v: v * 0 + 1, v))
    return endless(x) + endless(x * 2)


def read_endlessly(x):
    return tf.data.Dataset.range(1).repeat(-tf.cast(x, tf.int64)).reduce(x, lambda total, _: total)


@pytest.mark.parametrize(
    ("backend", "decorator", "function"),
    [
        *((backend, fd.tf_computation, spin) for backend in ["tensorflow", *COMPILERS]),
        ("tensorflow", fd.tf_computation, read_endlessly),
        ("xla", fd.tf_computation, nested),
        ("xla", fd.jax_computation, spin_in_jax),
    ],
)
def test_an_endless_loop_stops_and_the_next_call_works(backend, decorator, function):
    executable = registry.to_backend(backend).compile(decorator(function, "float32").definition)
    zero, one = np.zeros((), np.float32), np.ones((), np.float32)
    assert executable([zero], Cancellation()) == [0]
    cancellation = Cancellation()
    threading.Timer(0.1, cancellation.cancel).start()
    with pytest.raises(CancelledError):
        executable([one], cancellation)
    assert executable([zero], Cancellation()) == [0]
