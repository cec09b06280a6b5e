"""Frames are made and read without protobuf, yet are what protobuf would make and read."""

import asyncio
import random

import pytest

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
