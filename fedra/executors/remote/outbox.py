"""Packs the operations and releases of a driver's session into as few messages as will do."""

import asyncio
from collections.abc import Sequence

from fedra.executors.remote.link import Link, too_large
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffer

_OPERATIONS_PER_MESSAGE = 1000
# The most that protobuf adds to an operation or a release, inside a message.
_FRAMING_BYTES = 16


class Outbox:
    """What waits to go to a worker. Whatever nobody sends goes by itself, after a short delay."""

    def __init__(self, link: Link, max_message_bytes: int) -> None:
        self._link = link
        self._max_message_bytes = max_message_bytes
        self._batch_bytes = min(link.batch_bytes, max_message_bytes)
        self._batches: list[_Batch] = []
        # A worker applies a message's releases first, so these wait for the next batch.
        self._releases: list[int] = []
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    def add(self, operation: pb.Operation, buffers: Sequence[Buffer] = ()) -> None:
        size = operation.ByteSize() + sum(map(len, buffers))
        if size + _FRAMING_BYTES > self._max_message_bytes:
            raise too_large(size, self._max_message_bytes)
        if self._is_closed:
            return
        if not self._batches:
            self._batch_releases()
        batch = self._batch_with_room(size)
        batch.request.operations.append(operation)
        batch.buffers += buffers

    def release(self, number: int) -> None:
        """Has the worker free something, after all the operations that were added so far."""
        if self._is_closed:
            return
        self._releases.append(number)
        if self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._link.release_delay, self._send_everything)

    def send(self) -> int:
        """Sends the operations, and gives the number of bytes."""
        batches, self._batches = self._batches, []
        return sum([self._link.send(batch.request, batch.buffers) for batch in batches])

    def close(self) -> None:
        self._is_closed = True
        self._batches, self._releases = [], []

    def _send_everything(self) -> None:
        self._timer = None
        self.send()
        self._batch_releases()
        self.send()

    def _batch_releases(self) -> None:
        most = max(1, self._batch_bytes // _FRAMING_BYTES - 1)
        while self._releases:
            some = self._releases[:most]
            del self._releases[: len(some)]  # In place, since a garbage collection may add more.
            self._batch_with_room(len(some) * _FRAMING_BYTES).request.releases.extend(some)

    def _batch_with_room(self, size: int) -> "_Batch":
        size += _FRAMING_BYTES
        if (
            not self._batches
            or self._batches[-1].size + size > self._batch_bytes
            or len(self._batches[-1].request.operations) == _OPERATIONS_PER_MESSAGE
        ):
            self._batches.append(_Batch())
        self._batches[-1].size += size
        return self._batches[-1]


class _Batch:
    """One message in the making."""

    def __init__(self) -> None:
        self.request = pb.Request()
        self.buffers: list[Buffer] = []
        self.size = 0
