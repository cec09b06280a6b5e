"""A worker keeps serving whatever a driver sends it, and holds each to its limits."""

import asyncio
import contextlib
import random

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.message import DecodeError

import fedra as fd
from fedra.errors import FedraError, RefusedError
from fedra.executors import to_value
from fedra.executors.remote import greeting
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.grpc_link import GrpcLink
from fedra.runtime import background
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffers
from fedra.serialization.values import encode_value
from tests.support.computations import through_clients, total, total_of_rows
from tests.support.workers import Worker, wait_until

AGES = fd.held("patients").select("age")


@contextlib.asynccontextmanager
async def session(worker, **hello):
    own = greeting.hello()
    own.MergeFrom(pb.Hello(**hello))
    async with greeting.dial(Address.parse(worker.address), "worker", own, None, 30) as (link, _):
        yield link


async def ask(link, *operations, buffers=()):
    link.send(pb.Request(operations=operations), buffers)
    return (await link.receive(pb.Reply, 2**30))[0]


def test_a_session_cannot_reach_the_handles_of_another(sites):
    async def run():
        buffers = Buffers()
        create = pb.Operation(id=1, value=encode_value(to_value(42), buffers), buffers=1)
        compute = pb.Operation(id=2, compute=1)
        async with session(sites[0]) as owner, session(sites[0]) as other:
            assert (await ask(owner, create, compute, buffers=buffers.items)).HasField("value")
            assert "no handle 1" in (await ask(other, compute)).error.message
            other.send(pb.Request(releases=[1]))
            await ask(other, compute)
            assert (await ask(owner, compute)).HasField("value")

    background.wait(run())


def test_another_protocol_version_is_refused_with_both_versions(sites):
    async def run():
        async with session(sites[0], protocol=99, version="7.0"):
            pass

    with pytest.raises(RefusedError, match=r"Fedra 7\.0 speaks protocol 99.*protocol 1\. Upgrade"):
        background.wait(run())


@pytest.fixture
def real_request(sites, monkeypatch):
    """The operations of a real call, and their buffers."""
    sent, send = [], GrpcLink.send
    with monkeypatch.context() as patch, fd.connect(sites[0].address):
        patch.setattr(GrpcLink, "send", lambda self, *args: sent.append(args) or send(self, *args))
        both = fd.federated_computation(
            lambda a, b: (total_of_rows(a), total(b)), "{int64[?]}@CLIENTS", "{int32}@CLIENTS"
        )
        assert both(AGES.shuffle(0), [1, 2, 3]) == (181, 6)
    return max((args for args in sent if len(args) == 2), key=lambda args: len(args[1]))


def _damaged(chance, data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3) if data else 0):
        data[chance.randrange(len(data))] = chance.choice(
            [0, 1, 2, 3, 48, 127, 255, chance.randrange(256)]
        )
    return bytes(data)


def test_malformed_requests_get_errors_and_harm_nothing(sites, real_request):
    request, buffers = real_request
    chance, outcomes = random.Random(0), []

    async def attempt():
        pieces = [*map(bytes, buffers), request.SerializeToString()]
        index = chance.choice([-1, -1, chance.randrange(len(pieces))])
        pieces[index] = _damaged(chance, pieces[index])
        async with session(sites[0]) as link:
            try:
                link.send(pb.Request.FromString(pieces[-1]), pieces[:-1])
            except DecodeError:
                whole = pb.Frame(sizes=[len(pieces[-1])], data=pieces[-1]).SerializeToString()
                huge = pb.Frame(sizes=[2**63]).SerializeToString()
                await link._stream.write(chance.choice([whole, huge, b"\xff", b""]))
            link.send(pb.Request(operations=[pb.Operation(id=2**40, compute=2**40)]))
            outcomes.append((await link.receive(pb.Reply, 2**30))[0].WhichOneof("outcome"))

    async def run():
        for _ in range(300):
            async with asyncio.timeout(60):
                await attempt()

    background.wait(run())
    assert {"error", "farewell"} <= set(outcomes)
    with fd.connect(sites[0].address):
        assert total_of_rows(AGES) == 181
    wait_until(lambda: not sites[0].status().sessions)
    assert sites[0].status().value_bytes == 0


@pytest.fixture(scope="module")
def limited():
    limits = {
        "message-size": "3MB",
        "value-size": "2MB",
        "memory": "5MB",
        "nesting": 2,
        "sessions": 2,
        "handles": 300,
    }
    with Worker(*(f"--max-{name}={value}" for name, value in limits.items())) as worker:
        yield worker


def _zeros(size):
    return fd.federated_computation(
        lambda x: fd.federated_map(lambda n: tf.zeros([size or n], tf.uint8), x), "{int32}@CLIENTS"
    )


def _count_all(*values):
    return fd.federated_sum(
        fd.federated_map(lambda parts: tf.add_n(list(map(tf.size, parts))), values)
    )


@pytest.mark.parametrize(
    ("call", "flag"),
    [
        (
            lambda: through_clients("uint8[?]")([np.zeros(3_100_000, np.uint8)]),
            "--max-message-size",
        ),
        (lambda: through_clients("uint8[?]")([np.zeros(2_100_000, np.uint8)]), "--max-value-size"),
        (lambda: _zeros(10**12)([0]), "--max-value-size"),
        (lambda: _zeros(None)([2_100_000]), "--max-value-size"),
        (
            lambda: fd.federated_computation(_count_all, *["{uint8[?]}@CLIENTS"] * 3)(
                *([np.full(1_900_000, n, np.uint8)] for n in range(3))
            ),
            "--max-memory",
        ),
        (
            lambda: fd.federated_computation(
                lambda x: fd.sequence_map(lambda n: n + 1, x), "{int32*}@CLIENTS"
            )([[1]]),
            "--max-nesting",
        ),
        (
            lambda: fd.federated_computation(_count_all, *["{int32[100]}@CLIENTS"] * 300)(
                *([np.full(100, n)] for n in range(300))
            ),
            "--max-handles",
        ),
    ],
)
def test_each_limit_is_named_and_the_session_goes_on(limited, call, flag):
    with fd.connect(limited.address):
        with pytest.raises(FedraError, match=flag):
            call()
        assert total([1, 2]) == 3


def test_what_a_driver_caches_stays_within_the_limits(limited):
    with fd.connect(limited.address):
        for number in range(20):
            assert total_of_rows([np.full(10_000, number)]) == number * 10_000


def test_sessions_are_limited(limited):
    wait_until(lambda: not limited.status().sessions)
    with fd.connect(limited.address):
        total([1])
        with fd.connect(limited.address):
            total([1])
            with fd.connect(limited.address), pytest.raises(RefusedError, match="--max-sessions"):
                total([1])
