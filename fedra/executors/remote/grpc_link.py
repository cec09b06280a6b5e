"""Carries a session's messages over a gRPC stream, in small frames. Both ends use it."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Protocol

import grpc
import numpy as np
from google.protobuf.message import DecodeError, Message

from fedra.errors import FormatError, WorkerLostError
from fedra.executors import tasks
from fedra.executors.remote.link import Link, MessageT, too_large
from fedra.executors.remote.pacing import Pace
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffer
from fedra.values import arrays

CHUNK_BYTES = 2**20
# The sizes of a message's buffers must fit in its first frame, beside a chunk.
MAX_FRAME_BYTES = 4 * CHUNK_BYTES
# All frames that hold a whole chunk start alike. Protobuf would copy each chunk twice at each end.
_FULL_FRAME_START = pb.Frame(data=bytes(CHUNK_BYTES)).SerializeToString()[:-CHUNK_BYTES]
_FULL_FRAME_BYTES = len(_FULL_FRAME_START) + CHUNK_BYTES
# With room for only 8 frames, a large tensor takes a tenth longer to arrive.
_FRAMES_TO_KEEP = 32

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
        self._writing = asyncio.Lock()  # gRPC allows one write at a time.
        self._pace: Pace | None = None
        self._last_mark = 0
        self._has_mark, self._has_receipt = asyncio.Event(), asyncio.Event()

    @classmethod
    @contextlib.asynccontextmanager
    async def over(cls, stream: Stream) -> AsyncIterator["GrpcLink"]:
        link = cls(stream)
        writers = [asyncio.create_task(work()) for work in (link._write_queue, link._answer_marks)]
        try:
            yield link
        finally:
            await tasks.cancel(writers)
            while not link._outbox.empty():  # Otherwise `flush` would wait for them.
                link._outbox.get_nowait()
                link._outbox.task_done()

    def keep_pace(self, timeout: float) -> None:
        """Sends no faster from now on than lets a ping be answered well within the timeout.

        The other end must answer marks. Receipts are read only during `receive`.
        """
        self._pace = Pace(timeout)

    def send(self, message: Message, buffers: Sequence[Buffer] = ()) -> int:
        pieces = [*buffers, message.SerializeToString()]
        self._outbox.put_nowait(pieces)
        return sum(map(len, pieces))

    async def flush(self, patience: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._outbox.join()

    async def receive(self, kind: type[MessageT], max_bytes: int) -> tuple[MessageT, list[Buffer]]:
        sizes, chunk = await self._next_frame()
        if not sizes:
            raise _out_of_step()
        if sum(sizes) > max_bytes:
            raise too_large(sum(sizes), max_bytes)
        if sum(sizes) > CHUNK_BYTES:
            _have_malloc_keep_frames()
        buffers: list[Buffer] = []
        for size in sizes:
            if size < arrays.WORTH_ALIGNING and size <= len(chunk):
                buffers.append(chunk[:size].tobytes())
                chunk = chunk[size:]
                continue
            buffer, filled = arrays.allocate([size], np.dtype(np.uint8)).data, 0
            while filled < size:
                chunk = chunk or (await self._next_frame())[1]
                count = min(len(chunk), size - filled)
                buffer[filled : filled + count] = chunk[:count]
                chunk, filled = chunk[count:], filled + count
            buffers.append(buffer)
        if chunk:
            raise _out_of_step()
        return _parse(kind, bytes(buffers.pop())), buffers

    async def _next_frame(self) -> tuple[list[int], memoryview]:
        """The sizes and the data in the next frame that is part of a message."""
        while True:
            raw = await self._read()
            if len(raw) == _FULL_FRAME_BYTES and raw.startswith(_FULL_FRAME_START):
                return [], memoryview(raw)[len(_FULL_FRAME_START) :]
            frame = _parse(pb.Frame, raw)
            if frame.mark:
                self._last_mark = frame.mark
                self._has_mark.set()
            elif frame.receipt and self._pace:
                self._pace.count_receipt(frame.receipt)
                self._has_receipt.set()
            else:
                return list(frame.sizes), memoryview(frame.data)

    async def _read(self) -> bytes:
        try:
            frame = await self._stream.read()
        except _BROKEN as error:
            details = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
            raise WorkerLostError(f"The connection failed: {details}") from None
        if frame is grpc.aio.EOF:
            raise WorkerLostError("The other end closed the connection.")
        return frame

    async def _write_queue(self) -> None:
        while True:
            pieces = await self._outbox.get()
            try:
                with contextlib.suppress(*_BROKEN):  # The reader finds out too, and reports it.
                    await self._write_message(pieces)
            finally:
                del pieces
                self._outbox.task_done()

    async def _write_message(self, pieces: Sequence[Buffer]) -> None:
        pace = self._pace
        for frame in _frames(pieces, self._chunk_bytes):
            if pace:
                await self._wait_for_room(pace)
                pace.count_sent(len(frame))
            await self._write(frame)
        if pace and (mark := pace.new_mark(is_between_messages=True)):
            await self._write(pb.Frame(mark=mark).SerializeToString())

    async def _wait_for_room(self, pace: Pace) -> None:
        if mark := pace.new_mark(is_between_messages=False):
            await self._write(pb.Frame(mark=mark).SerializeToString())
        while pace.must_wait:
            self._has_receipt.clear()
            await self._has_receipt.wait()

    async def _answer_marks(self) -> None:
        """It is a task of its own, so that two ends that both wait for room still get receipts."""
        with contextlib.suppress(*_BROKEN):
            while await self._has_mark.wait():
                self._has_mark.clear()
                await self._write(pb.Frame(receipt=self._last_mark).SerializeToString())

    async def _write(self, frame: bytes) -> None:
        async with self._writing:
            await self._stream.write(frame)

    def _chunk_bytes(self) -> int:
        return min(self._pace.frame_bytes, CHUNK_BYTES) if self._pace else CHUNK_BYTES


def _frames(pieces: Sequence[Buffer], chunk_bytes: Callable[[], int]) -> Iterator[bytes]:
    sizes, room = list(map(len, pieces)), chunk_bytes()
    if sum(sizes) <= room:
        yield pb.Frame(sizes=sizes, data=b"".join(pieces)).SerializeToString()
        return
    _have_malloc_keep_frames()
    yield pb.Frame(sizes=sizes).SerializeToString()
    parts: list[memoryview] = []
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) > room:
            yield _frame_of([*parts, rest[:room]])
            rest, parts, room = rest[room:], [], chunk_bytes()
        parts.append(rest)
        room -= len(rest)
    yield _frame_of(parts)


def _frame_of(parts: Sequence[memoryview]) -> bytes:
    if sum(map(len, parts)) == CHUNK_BYTES:
        return b"".join([_FULL_FRAME_START, *parts])
    return pb.Frame(data=b"".join(parts)).SerializeToString()


@functools.cache
def _have_malloc_keep_frames() -> None:
    """Keeps glibc from giving each frame's memory back to the system, and faulting it in again.

    It keeps up to twice the largest block that it has freed, unless the user has set a threshold.
    So this allocates one block and frees it, without touching its pages. See mallopt(3).
    """
    np.empty(_FRAMES_TO_KEEP * CHUNK_BYTES // 2, np.uint8)


def _parse(kind: type[MessageT], data: bytes) -> MessageT:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise _out_of_step() from None


def _out_of_step() -> FormatError:
    return FormatError("The other end does not follow Fedra's protocol.")
