"""Carries a session's messages over a gRPC stream, in small frames. Both ends use it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Protocol

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from fedra.errors import FormatError, WorkerLostError
from fedra.executors import tasks
from fedra.executors.remote.link import Link, MessageT, too_large
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffer
from fedra.values import arrays

CHUNK_BYTES = 2**20
# The sizes of a message's buffers must fit in its first frame, beside a chunk.
MAX_FRAME_BYTES = 4 * CHUNK_BYTES
# All frames that hold a whole chunk start alike. Protobuf would copy each chunk twice at each end.
_FULL_FRAME_START = pb.Frame(data=bytes(CHUNK_BYTES)).SerializeToString()[:-CHUNK_BYTES]

# What gRPC raises on a stream that is over.
_BROKEN = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


class Stream(Protocol):
    """Either end of a gRPC call that streams serialized frames both ways."""

    async def read(self) -> Any: ...
    async def write(self, frame: bytes, /) -> None: ...


class GrpcLink(Link):
    """A link over either end of a gRPC call. Make one with `over`."""

    batch_bytes = CHUNK_BYTES

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._outbox: asyncio.Queue[Sequence[Buffer]] = asyncio.Queue()

    @classmethod
    @contextlib.asynccontextmanager
    async def over(cls, stream: Stream) -> AsyncIterator["GrpcLink"]:
        link = cls(stream)
        writer = asyncio.create_task(link._write_forever())
        try:
            yield link
        finally:
            await tasks.cancel([writer])

    def send(self, message: Message, buffers: Sequence[Buffer] = ()) -> int:
        pieces = [*buffers, message.SerializeToString()]
        self._outbox.put_nowait(pieces)
        return sum(map(len, pieces))

    async def flush(self, patience: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._outbox.join()

    async def receive(self, kind: type[MessageT], max_bytes: int) -> tuple[MessageT, list[Buffer]]:
        first = _parse(pb.Frame, await self._read())
        sizes, chunk = list(first.sizes), memoryview(first.data)
        if not sizes:
            raise _out_of_step()
        if sum(sizes) > max_bytes:
            raise too_large(sum(sizes), max_bytes)
        buffers: list[Buffer] = []
        for size in sizes:
            if size < arrays.WORTH_ALIGNING and size <= len(chunk):
                buffers.append(chunk[:size].tobytes())
                chunk = chunk[size:]
                continue
            buffer, filled = arrays.allocate([size], np.dtype(np.uint8)).data, 0
            while filled < size:
                chunk = chunk or _chunk_in(await self._read())
                count = min(len(chunk), size - filled)
                buffer[filled : filled + count] = chunk[:count]
                chunk, filled = chunk[count:], filled + count
            buffers.append(buffer)
        if chunk:
            raise _out_of_step()
        return _parse(kind, bytes(buffers.pop())), buffers

    async def _read(self) -> bytes:
        try:
            frame = await self._stream.read()
        except _BROKEN as error:
            details = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
            raise WorkerLostError(f"The connection failed: {details}") from None
        if frame is grpc.aio.EOF:
            raise WorkerLostError("The other end closed the connection.")
        return frame

    async def _write_forever(self) -> None:
        while True:
            pieces = await self._outbox.get()
            with contextlib.suppress(*_BROKEN):  # The reader finds out too, and reports it.
                for frame in _frames(pieces):
                    await self._stream.write(frame)
            del pieces
            self._outbox.task_done()


def _frames(pieces: Sequence[Buffer]) -> Iterator[bytes]:
    sizes = list(map(len, pieces))
    if sum(sizes) <= CHUNK_BYTES:
        yield pb.Frame(sizes=sizes, data=b"".join(pieces)).SerializeToString()
        return
    yield pb.Frame(sizes=sizes).SerializeToString()
    parts: list[memoryview] = []
    room = CHUNK_BYTES
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) > room:
            yield b"".join([_FULL_FRAME_START, *parts, rest[:room]])
            rest, parts, room = rest[room:], [], CHUNK_BYTES
        parts.append(rest)
        room -= len(rest)
    yield pb.Frame(data=b"".join(parts)).SerializeToString()


def _chunk_in(frame: bytes) -> memoryview:
    if len(frame) == len(_FULL_FRAME_START) + CHUNK_BYTES and frame.startswith(_FULL_FRAME_START):
        return memoryview(frame)[len(_FULL_FRAME_START) :]
    return memoryview(_parse(pb.Frame, frame).data)


def _parse(kind: type[MessageT], data: bytes) -> MessageT:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise _out_of_step() from None


def _out_of_step() -> FormatError:
    return FormatError("The other end does not follow Fedra's protocol.")
