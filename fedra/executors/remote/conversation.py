"""The driver's end of one session."""

import asyncio
import itertools
from collections.abc import Sequence

import attrs

from fedra.data.values import Value
from fedra.errors import FedraError, WorkerLostError
from fedra.executors.context import StageReport, current_call
from fedra.executors.remote.link import CHUNK_BYTES, Link, too_large
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffer, Buffers
from fedra.serialization.failures import decode_error
from fedra.serialization.values import decode_value

# A release waits this long for a request to travel with.
_RELEASE_DELAY = 0.05
_OPERATIONS_PER_REQUEST = 1000


@attrs.frozen
class Parcel:
    """An operation and its buffers."""

    operation: pb.Operation
    buffers: Buffers = attrs.field(factory=Buffers)

    @property
    def size(self) -> int:
        return self.buffers.size + self.operation.ByteSize()


class Conversation:
    """Sends operations and matches replies to them, for as long as `run` runs.

    Attributes:
        worker: The worker's hello.
        loss: Why the session is over, once it is.
    """

    def __init__(self, link: Link, worker: pb.Hello) -> None:
        self.worker = worker
        self.loss: str | None = None
        self.is_draining = False
        self._link = link
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[tuple[pb.Reply, list[Buffer]] | None]] = {}
        self._releases: list[Parcel] = []
        self._timer: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        """Returns when the session is over."""
        try:
            while self.loss is None:
                self._deliver(*await self._link.receive(pb.Reply, self.worker.max_message_bytes))
        except FedraError as error:
            self.loss = error.message
        finally:
            self.loss = self.loss or "The connection is closed."
            for future in self._waiting.values():
                if not future.done():
                    future.set_result(None)

    def check(self, parcels: Sequence[Parcel]) -> None:
        """Raises the error that sending would run into."""
        if self.loss is not None:
            raise WorkerLostError(self.loss)
        for parcel in parcels:
            if _with_framing(parcel.size) > self.worker.max_message_bytes:
                raise too_large(parcel.size, self.worker.max_message_bytes)

    async def compute(self, handle: int, creations: Sequence[Parcel]) -> Value:
        """One round trip. It sends before it first waits, so later calls can use the creations."""
        call, number = current_call(), next(self._numbers)
        self._waiting[number] = future = asyncio.get_running_loop().create_future()
        sent = self._send([*creations, Parcel(pb.Operation(id=number, compute=handle))])
        call.count(round_trips=1, bytes_sent=sent)
        try:
            answer = await future
        except asyncio.CancelledError:
            self._send([Parcel(pb.Operation(id=number, cancel=pb.Operation.Plain()))])
            raise
        finally:
            del self._waiting[number]
        if answer is None:
            raise WorkerLostError(str(self.loss))
        reply, buffers = answer[0], Buffers(answer[1])
        call.count(bytes_received=reply.ByteSize() + buffers.size, cache_hits=reply.cache_hits)
        call.recorder.stages += [_stage_report(run, call.worker) for run in reply.stages]
        if reply.HasField("error"):
            raise decode_error(reply.error)
        return decode_value(reply.value, buffers)

    def release(self, handle: int) -> None:
        if self.loss is None:
            self._releases.append(Parcel(pb.Operation(id=handle, release=pb.Operation.Plain())))
            self._timer = self._timer or asyncio.get_running_loop().call_later(
                _RELEASE_DELAY, self._send, ()
            )

    def _send(self, parcels: Sequence[Parcel]) -> int:
        if self._timer is not None:
            self._timer.cancel()
        queue, self._releases, self._timer = [*self._releases, *parcels], [], None
        if self.loss is not None:
            return 0
        batch: list[Parcel] = []
        limit, size, sent = min(CHUNK_BYTES, self.worker.max_message_bytes), 0, 0
        for parcel in queue:
            cost = _with_framing(parcel.size)
            if batch and (size + cost > limit or len(batch) == _OPERATIONS_PER_REQUEST):
                sent, batch, size = sent + self._send_request(batch), [], 0
            batch.append(parcel)
            size += cost
        return sent + self._send_request(batch)

    def _send_request(self, parcels: Sequence[Parcel]) -> int:
        request = pb.Request(operations=[parcel.operation for parcel in parcels])
        return self._link.send(
            request, [item for parcel in parcels for item in parcel.buffers.items]
        )

    def _deliver(self, reply: pb.Reply, buffers: list[Buffer]) -> None:
        if reply.HasField("draining"):
            self.is_draining = True
        elif reply.HasField("farewell"):
            self.loss = f"It ended the session. {decode_error(reply.farewell).message}"
        elif (future := self._waiting.get(reply.id)) and not future.done():
            future.set_result((reply, buffers))


def _with_framing(size: int) -> int:
    return size + 16


def _stage_report(run: pb.StageRun, worker: str) -> StageReport:
    return StageReport(
        stage=run.stage,
        worker=worker,
        path="fused" if run.path == "fused" else "general",
        backends=tuple(run.backends),
        clients=run.clients,
        graph_calls=run.graph_calls,
        seconds=run.seconds,
        devices=tuple(run.devices),
        fallbacks=tuple(run.fallbacks),
    )
