"""The driver's end of one session with a worker, over gRPC or Ray alike.

It writes each request as operations of protocol 1, and matches the worker's replies to them.
"""

import asyncio
import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedra.data.site_functions.base import SiteFunction
from fedra.errors import FedraError, FormatError, RefusedError, TypeCheckError, WorkerLostError
from fedra.executors import tasks
from fedra.executors.context import StageReport, current_call
from fedra.executors.layers import require_value
from fedra.executors.leases import Lease
from fedra.executors.remote.link import Link
from fedra.executors.remote.outbox import Outbox
from fedra.executors.request import Call, Key, Request, Selection, Struct, note_keys
from fedra.ir.program import Function
from fedra.planner.stages import Stage
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffer, Buffers
from fedra.serialization.failures import decode_error
from fedra.serialization.site_functions import encode_site_function
from fedra.serialization.types import encode_names
from fedra.serialization.values import decode_value
from fedra.types import Type
from fedra.values.value import Value

# gRPC takes a while to start a read. A reply reaches the caller in this many turns of the event
# loop, and need not wait for that.
_TURNS_TO_RETURN = 4
_PROGRAMS_KEPT = 64
_encoded_names = functools.lru_cache(maxsize=256)(encode_names)

# The id of something at the worker. The worker is told to free it when the lease goes.
_Id = Lease[int]


class _SentProgram(NamedTuple):
    id: _Id
    size: int


class _Trip(NamedTuple):
    """What one request needs at the worker, apart from its keys, until it is answered."""

    transient: list[int]
    programs: list[_Id]


class Session:
    """One connection's worth of requests to a worker. What it left there is gone when it ends.

    Attributes:
        worker: The worker's hello.
        loss: Why the session is over, once it is.
    """

    def __init__(self, link: Link, worker: pb.Hello) -> None:
        self.worker = worker
        self.loss: str | None = None
        self.is_draining = False
        self._link = link
        self._outbox = Outbox(link, worker.max_message_bytes)
        self._ids = itertools.count(1)
        self._programs = collections.OrderedDict[str, _SentProgram]()
        self._waiting: dict[int, asyncio.Future[tuple[pb.Reply, list[Buffer]] | None]] = {}

    async def run(self) -> None:
        """Receives replies until the session is over."""
        try:
            while self.loss is None:
                self._deliver(*await self._link.receive(pb.Reply, self.worker.max_message_bytes))
                await tasks.let_others_run(_TURNS_TO_RETURN)
        except FedraError as error:
            self.loss = error.message
        finally:
            self.loss = self.loss or "The connection is closed."
            self._outbox.close()
            self._programs.clear()
            for future in self._waiting.values():
                if not future.done():
                    future.set_result(None)

    async def answer(self, request: Request) -> Value:
        """Sends what the worker still lacks of a request, and asks for its value, in one trip."""
        require_value(request)
        trip = _Trip([], [])
        try:
            await note_keys(request, self, functools.partial(self._keep, trip), takes_over=True)
            reply, buffers = await self._compute(await self._create(trip, request))
            if reply.HasField("error"):
                raise decode_error(reply.error)
            if self.worker.revision:  # It has released them itself.
                trip.transient.clear()
        except RefusedError:
            self._programs.clear()  # It may have had no room for one.
            raise
        finally:
            trip.programs.clear()
            for number in trip.transient:
                self._outbox.release(number)
        return _typed(decode_value(reply.value, buffers), request.type_signature)

    async def _keep(self, trip: _Trip, source: Request) -> _Id:
        """Makes a key's value at the worker, where it stays for as long as the lease lives."""
        if isinstance(source, Key):
            return source.note_of(self)
        if isinstance(source, Function):
            return await self._program(source)
        return Lease(await self._create(trip, source, is_transient=False), self._outbox.release)

    async def _create(self, trip: _Trip, request: Request, is_transient: bool = True) -> int:
        """Queues the operations that make a request's value at the worker, and gives its id."""
        buffers: Sequence[Buffer] = ()
        match request:
            case Key():
                return request.note_of(self).held
            case Value():
                message, buffers = await self._link.encode(request)
                kind = {"value": message}
            case Call() | Struct() | Selection():
                ids = [await self._create(trip, operand) for operand in request.operands]
                kind = _operation_on(request, ids)
            case Stage():
                program = await self._create(trip, request.function)
                kind = {"stage": {"definition": program, "index": request.index}}
            case SiteFunction():
                kind = {"view": encode_site_function(request)}
            case _ if isinstance(request, Function):
                trip.programs.append(await self._program(request))
                return trip.programs[-1].held
            case _:
                raise TypeCheckError(f"{request.name} needs a FederatingExecutor.")
        number = self._queue(buffers, is_transient=is_transient, **kind)
        if is_transient:
            trip.transient.append(number)
        return number

    async def _program(self, function: Function) -> _Id:
        """Sends a program unless the worker has it. It keeps those that were used most recently."""
        programs, room = self._programs, self.worker.cache_bytes
        if function.digest not in programs:
            encoded = await self._link.encode(function)
        if function.digest not in programs:  # Another request may have sent it in the meantime.
            while programs and (
                len(programs) >= _PROGRAMS_KEPT
                or 0 < room < encoded.size + sum(sent.size for sent in programs.values())
            ):
                programs.popitem(last=False)
            number = self._queue(encoded.buffers, definition=encoded.message)
            lease = Lease(number, self._outbox.release)
            programs[function.digest] = _SentProgram(lease, encoded.size)
        programs.move_to_end(function.digest)
        return programs[function.digest].id

    def _queue(self, buffers: Sequence[Buffer], **fields: Any) -> int:
        number = next(self._ids)
        self._outbox.add(pb.Operation(id=number, buffers=len(buffers), **fields), buffers)
        return number

    async def _compute(self, wanted: int) -> tuple[pb.Reply, Buffers]:
        if self.loss is not None:
            raise WorkerLostError(self.loss)
        call, number = current_call(), next(self._ids)
        self._waiting[number] = future = asyncio.get_running_loop().create_future()
        try:
            self._outbox.add(pb.Operation(id=number, compute=wanted))
            call.count(round_trips=1, bytes_sent=self._outbox.send())
            answer = await future
        except asyncio.CancelledError:
            self._outbox.add(pb.Operation(id=number, cancel=pb.Operation.Plain()))
            self._outbox.send()
            raise
        finally:
            del self._waiting[number]
        if answer is None:
            raise WorkerLostError(str(self.loss))
        reply, buffers = answer[0], Buffers(answer[1])
        call.count(bytes_received=reply.ByteSize() + buffers.size, cache_hits=reply.cache_hits)
        call.recorder.stages += [_stage_report(run, call.worker) for run in reply.stages]
        return reply, buffers

    def _deliver(self, reply: pb.Reply, buffers: list[Buffer]) -> None:
        if reply.HasField("draining"):
            self.is_draining = True
        elif reply.HasField("farewell"):
            self.loss = f"It ended the session. {decode_error(reply.farewell).message}"
        elif (future := self._waiting.get(reply.id)) and not future.done():
            future.set_result((reply, buffers))


def _operation_on(request: Call | Struct | Selection, ids: Sequence[int]) -> dict[str, Any]:
    """The field of an `Operation` that makes a request's value from the ids of its operands."""
    if isinstance(request, Struct):
        return {"struct": {"elements": ids, "names": _encoded_names(request.type_signature.names)}}
    if isinstance(request, Selection):
        return {"selection": {"source": ids[0], "index": request.index}}
    argument = None if request.argument is None else ids[1]
    return {"call": {"function": ids[0], "argument": argument}}


def _typed(value: Value, type_: Type) -> Value:
    if value.type_signature == type_:
        return value.with_equal_type(type_)
    if not type_.is_assignable_from(value.type_signature):
        raise FormatError(f"A result should be {type_}, but is {value.type_signature}.")
    return Value(type_, value.parts)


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
