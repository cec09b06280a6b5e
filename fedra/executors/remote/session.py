"""The driver's end of one session."""

import asyncio
from collections.abc import Sequence

import attrs

from fedra.errors import FedraError, WorkerLostError
from fedra.executors.context import StageReport, current_call
from fedra.executors.remote.link import CHUNK_BYTES, Link, too_large
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffer, Buffers
from fedra.serialization.failures import decode_error
from fedra.serialization.values import decode_value
from fedra.values.value import Value

# A release waits up to this long for a request to travel with.
_RELEASE_DELAY = 0.05
_OPERATIONS_PER_REQUEST = 1000


@attrs.frozen
class Parcel:
    """An operation and its buffers."""

    operation: pb.Operation
    buffers: Sequence[Buffer] = ()
    size: int = attrs.field(init=False)

    @size.default
    def _measure(self) -> int:
        return sum(map(len, self.buffers)) + self.operation.ByteSize()


class Session:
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
        self._waiting: dict[int, asyncio.Future[tuple[pb.Reply, list[Buffer]] | None]] = {}
        self._releases: list[int] = []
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

    async def compute(self, creations: Sequence[Parcel], question: Parcel) -> Value:
        """One round trip. It sends before it first waits, so later calls can use the creations."""
        call, number = current_call(), question.operation.id
        self._waiting[number] = future = asyncio.get_running_loop().create_future()
        sent = self._send([*creations, question])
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
            self._releases.append(handle)
            if self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(_RELEASE_DELAY, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self._releases:
            self._send(())

    def _send(self, parcels: Sequence[Parcel]) -> int:
        if self.loss is not None:
            return 0
        limit, sent = min(CHUNK_BYTES, self.worker.max_message_bytes), 0
        request, buffers, size = pb.Request(), list[Buffer](), 0
        queue: list[int | Parcel] = [*self._releases, *parcels]
        self._releases = []
        for item in queue:
            cost = _with_framing(0 if isinstance(item, int) else item.size)
            if size and (size + cost > limit or len(request.operations) == _OPERATIONS_PER_REQUEST):
                sent += self._link.send(request, buffers)
                request, buffers, size = pb.Request(), [], 0
            size += cost
            if isinstance(item, int):
                request.releases.append(item)
            else:
                request.operations.append(item.operation)
                buffers += item.buffers
        return sent + self._link.send(request, buffers)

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
