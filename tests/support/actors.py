"""Ways to look into a runtime's Ray actors and disturb them. Only isolated tests may import it."""

import contextlib
import os
import signal

import numpy as np
import pytest
import ray

import fedra as fd
from fedra.runtime import background
from tests.learning import regression
from tests.support.comparing import assert_same
from tests.support.recorded import operator_call, rows

# With this, a program without leaves spares each actor the import of TensorFlow.
LIGHT = fd.backends.TensorFlow(fuse=False)
RECORDED = [
    pytest.param(row, id=f"{number}-{row['op']}")
    for number, row in enumerate(rows("intrinsics.jsonl"), 1)
    if "result" in row
]
CLIENTS = regression.clients([6, 9, 3, 7, 5, 8, 4])


def connections(runtime):
    return [member.connection for member in runtime._topology.fleet.members]


def inside(runtime, function):
    """What a function of the actor gives, in each."""
    return ray.get([c._actor.__ray_call__.remote(function) for c in connections(runtime)])


def process_ids(runtime):
    return inside(runtime, lambda _: os.getpid())


def run(runtime, computation, *arguments):
    return background.wait(runtime.run(computation, *arguments))


@contextlib.contextmanager
def killed_mid_request(runtime, index):
    """Kills an actor when it has been sent its next request, and has not answered."""
    connection, victim = connections(runtime)[index], process_ids(runtime)[index]
    send = connection._send

    def send_and_kill(method, *arguments):
        if method != "compute":
            return send(method, *arguments)
        del connection._send
        os.kill(victim, signal.SIGSTOP)
        try:
            return send(method, *arguments)
        finally:
            os.kill(victim, signal.SIGKILL)

    connection._send = send_and_kill
    yield
    assert process_ids(runtime)[index] != victim


def assert_as_recorded(row, runtime):
    computation, arguments, expected = operator_call(row)
    with runtime.with_options(num_clients=row["num_clients"]):
        assert_same(computation(*arguments), expected, tolerance=1e-6)


def fed_avg():
    return fd.learning.fed_avg(regression.model(), client_optimizer=fd.learning.sgd(0.1))


def assert_is_fed_avg(weights, rounds):
    """Compares with plain NumPy, and with the same rounds in this process."""
    expected = regression.START
    for _ in range(rounds):
        expected = regression.average(
            [regression.descend(expected, c, 0.1) for c in CLIENTS], CLIENTS
        )
    np.testing.assert_allclose(weights, expected, rtol=1e-7)
    with fd.local():
        np.testing.assert_allclose(weights, regression.run(fed_avg(), CLIENTS, rounds), rtol=1e-12)
