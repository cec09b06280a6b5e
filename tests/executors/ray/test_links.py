import asyncio

import pytest

from fedra.errors import WorkerLostError
from fedra.executors.ray.links import Envelope, LinkToDriver
from fedra.serialization import worker_pb2 as pb


def envelope(number, **operation):
    request = pb.Request(operations=[pb.Operation(**operation)])
    return Envelope("token", number, request.SerializeToString(), [], None)


async def test_an_actor_takes_messages_in_the_order_that_they_were_sent():
    link = LinkToDriver()
    second, first = (
        asyncio.create_task(link.exchange(envelope(number, id=10 + number, compute=1)))
        for number in (1, 0)
    )
    received = [(await link.receive(pb.Request, 100))[0].operations[0].id for _ in range(2)]
    assert received == [10, 11]
    link.send(pb.Reply(id=11), [b"late"])
    message, arrays = await second
    assert (pb.Reply.FromString(message).id, arrays.items[0].tobytes()) == (11, b"late")
    link.end()
    with pytest.raises(WorkerLostError):
        await first


async def test_a_cancelled_compute_leaves_no_call_waiting():
    link = LinkToDriver()
    waiting = asyncio.create_task(link.exchange(envelope(0, id=7, compute=1)))
    await link.exchange(envelope(1, id=7, cancel=pb.Operation.Plain()))
    for _ in range(2):
        await link.receive(pb.Request, 100)
    assert await waiting is None
