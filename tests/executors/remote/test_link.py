"""Frames are made and read without protobuf, yet are what protobuf would make and read."""

import asyncio
import random

import pytest

from fedra.executors import tasks
from fedra.executors.remote.grpc_link import CHUNK_BYTES, GrpcLink
from fedra.serialization import worker_pb2 as pb

REQUEST = pb.Request(releases=[7])
SIZES = [[], [0, 3], [CHUNK_BYTES], [5, 2 * CHUNK_BYTES - 5], [CHUNK_BYTES + 1, 0, CHUNK_BYTES, 9]]


class Pipe:
    def __init__(self):
        self.frames = asyncio.Queue()
        self.read, self.write = self.frames.get, self.frames.put


@pytest.fixture(params=SIZES, ids=str)
def buffers(request):
    return [random.Random(size).randbytes(size) for size in request.param]


async def test_protobuf_reads_what_is_sent(buffers):
    pipe, pieces = Pipe(), [*buffers, REQUEST.SerializeToString()]
    async with GrpcLink.over(pipe) as link:
        link.send(REQUEST, buffers)
        await link.flush(60)
    frames = [pb.Frame.FromString(pipe.frames.get_nowait()) for _ in range(pipe.frames.qsize())]
    assert list(frames[0].sizes) == list(map(len, pieces))
    assert b"".join(frame.data for frame in frames) == b"".join(pieces)


@pytest.mark.parametrize("chunk", [CHUNK_BYTES, CHUNK_BYTES - 1, 100_000])
async def test_what_protobuf_sends_is_read_however_it_is_cut(buffers, chunk):
    pipe, pieces = Pipe(), [*buffers, REQUEST.SerializeToString()]
    whole = b"".join(pieces)
    for start in range(0, len(whole), chunk):
        sizes = [] if start else list(map(len, pieces))
        await pipe.write(pb.Frame(sizes=sizes, data=whole[start:][:chunk]).SerializeToString())
    async with GrpcLink.over(pipe) as link:
        request, received = await link.receive(pb.Request, 2**30)
    assert (request, list(map(bytes, received))) == (REQUEST, buffers)


class End:
    """One end of a stream, which keeps what it has written."""

    def __init__(self, incoming, outgoing):
        self.read, self._outgoing, self.written = incoming.read, outgoing, []

    async def write(self, frame):
        self.written.append(pb.Frame.FromString(frame))
        await self._outgoing.write(frame)


@pytest.fixture
async def paced():
    """Two links that keep pace and are being read, what each receives, and the first's frames."""
    pipes = Pipe(), Pipe()
    ends, inboxes = [End(*pipes), End(*pipes[::-1])], [asyncio.Queue(), asyncio.Queue()]

    async def read(link, inbox):
        while True:
            await inbox.put(await link.receive(pb.Request, 2**30))

    async with GrpcLink.over(ends[0]) as near, GrpcLink.over(ends[1]) as far:
        for link in (near, far):
            link.keep_pace(timeout=30)
        readers = list(map(asyncio.create_task, map(read, (near, far), inboxes)))
        yield (near, far), inboxes, ends[0].written
        await tasks.cancel(readers)


async def test_both_ends_can_send_much_at_once_and_a_fast_link_gets_whole_chunks(paced):
    links, inboxes, frames = paced
    large = random.Random(0).randbytes(40 * CHUNK_BYTES)
    for link in links:
        link.send(REQUEST, [large])
    for inbox in inboxes:
        request, (received,) = await inbox.get()
        assert (request, bytes(received) == large) == (REQUEST, True)
    assert sum(len(frame.data) == CHUNK_BYTES for frame in frames) >= 35
    assert sum(bool(frame.mark) for frame in frames) <= 25


async def test_small_messages_are_one_frame_each(paced):
    (near, _), (_, inbox), frames = paced
    for _ in range(100):
        near.send(REQUEST, [bytes(100)])
        await inbox.get()
    assert len(frames) == 100


async def test_little_is_sent_ahead_of_receipts_and_closing_ends_the_wait_for_them():
    end = End(Pipe(), Pipe())
    async with GrpcLink.over(end) as link:
        link.keep_pace(timeout=4)
        for _ in range(2):
            link.send(REQUEST, [bytes(CHUNK_BYTES)])
        flushing = asyncio.create_task(link.flush(600))
        await tasks.let_others_run(100)
        assert not flushing.done()
    await flushing
    assert 0 < sum(len(frame.data) for frame in end.written) <= 50_000
