"""The worker's end of one session, over gRPC or Ray alike.

It reads the operations of protocol 1 back into requests, and sends the executor's answers.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable

import attrs

from fedra.errors import ExecutionError, FedraError, FormatError, RefusedError, WorkerLostError
from fedra.executors import tasks
from fedra.executors.context import CallContext, Recorder, call_context
from fedra.executors.layers import Layer
from fedra.executors.protocol import Callee
from fedra.executors.remote.link import Link, too_large
from fedra.executors.request import Call, Compound, Key, Request, Selection, Struct
from fedra.ir.program import Function
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffers
from fedra.serialization.failures import encode_error
from fedra.serialization.programs import decode_definition
from fedra.serialization.site_functions import decode_site_function
from fedra.serialization.types import decode_names
from fedra.serialization.values import decode_value
from fedra.values.value import Value
from fedra.worker.budget import Budget

Admission = Callable[[Value | Callee], Awaitable[Value | Callee]]

# gRPC takes a while to start a read. A quick call is computed in one turn of the event loop and
# written in the next, and need not wait for that.
_TURNS_TO_REPLY = 2
# Requests are walked by recursion, which keys keep shallow.
_MOST_UNKEYED_LEVELS = 8
_STAGE_FIELDS = tuple(pb.StageRun.DESCRIPTOR.fields_by_name)

_log = logging.getLogger("fedra.worker")


@attrs.define(eq=False)
class _Entry:
    """Something that the driver has made here.

    Its bytes count against the budget for as long as the driver has it, or anything made from it.
    """

    request: Request
    size: int
    parents: list["_Entry"]
    is_transient: bool
    # How many levels of its request have no key.
    depth: int
    references: int = 1


class Service:
    """One driver's entries at a worker. No other session can name them, and they go when it ends.

    Args:
        admit: Checks each value and function as it arrives, and gives what to use for it.
        new_context: Gives the options for the request that has just arrived.
    """

    def __init__(
        self,
        link: Link,
        executor: Layer,
        budget: Budget,
        admit: Admission,
        new_context: Callable[[], CallContext] = CallContext,
    ) -> None:
        self.last_active = time.monotonic()
        self._link = link
        self._executor = executor
        self._budget = budget
        self._admit = admit
        self._new_context = new_context
        # An operation that failed leaves its error, for the compute that needs it to report.
        self._entries: dict[int, _Entry | FedraError] = {}
        self._live_count = 0
        self._computing: dict[int, asyncio.Task[None]] = {}

    @property
    def handle_count(self) -> int:
        return len(self._entries)

    @property
    def running_count(self) -> int:
        return len(self._computing)

    async def run(self) -> None:
        """Serves until the driver goes, or breaks the protocol or a limit."""
        try:
            while True:
                await self._serve_message()
                await tasks.let_others_run(_TURNS_TO_REPLY)
        except WorkerLostError:
            pass
        except FedraError as error:
            _log.warning("Ended a session. %s", error.message)
            self._link.send(pb.Reply(farewell=encode_error(error)))
            await self._link.flush(patience=1)
        finally:
            for number in list(self._entries):
                self._release(number)
            await tasks.cancel(self._computing.values())

    def announce_draining(self) -> None:
        self._link.send(pb.Reply(draining=pb.Operation.Plain()))

    async def flush(self, patience: float) -> None:
        await self._link.flush(patience)

    async def _serve_message(self) -> None:
        message, buffers = await self._link.receive(pb.Request, self._budget.max_message_bytes)
        self.last_active = time.monotonic()
        for number in message.releases:
            self._release(number)
        remaining = iter(buffers)
        for operation in message.operations:
            await self._apply(operation, Buffers(itertools.islice(remaining, operation.buffers)))
            self.last_active = time.monotonic()

    async def _apply(self, operation: pb.Operation, buffers: Buffers) -> None:
        kind, number = operation.WhichOneof("kind"), operation.id
        if kind == "cancel":
            await tasks.cancel(filter(None, [self._computing.get(number)]))
            return
        needs_reply = kind in ("compute", "compute_call")
        if number in (self._computing if needs_reply else self._entries):
            raise FormatError("The driver used an id twice.")
        self._require_room_for_entry()
        try:
            if kind == "compute":
                (entry,) = self._claim([operation.compute])
            else:
                entry = await self._create(kind, operation, buffers)
        except Exception as error:
            if needs_reply:
                self._link.send(pb.Reply(id=number, error=encode_error(_reportable(error))))
            else:  # Without its traceback, which would keep the refused value alive.
                self._entries[number] = _reportable(error).with_traceback(None)
            return
        if needs_reply:
            self._start_computing(number, entry)
        else:
            self._entries[number] = entry

    def _require_room_for_entry(self) -> None:
        limit = self._budget.max_handles
        if max(self._live_count, len(self._entries)) + len(self._computing) >= limit:
            raise RefusedError(
                f"A session may have {limit:,} handles at a time. "
                "Make fewer calls at once, or raise the worker's --max-handles."
            )

    async def _create(self, kind: str | None, operation: pb.Operation, buffers: Buffers) -> _Entry:
        parents, size = self._claim(_operands(kind, operation)), 0
        try:
            size = self._budget.take(buffers.size + operation.ByteSize())
            request = await self._decode(kind, operation, buffers, [p.request for p in parents])
        except BaseException:
            self._budget.used_bytes -= size
            self._unreference(*parents)
            raise
        depth = 0
        if isinstance(request, Compound):
            depth = 1 + max([parent.depth for parent in parents], default=0)
            # What may be used again gets a key, so that it is evaluated only once.
            if not operation.is_transient or depth > _MOST_UNKEYED_LEVELS:
                request, depth = Key(request), 0
        self._live_count += 1
        return _Entry(request, size, parents, operation.is_transient, depth)

    async def _decode(
        self, kind: str | None, operation: pb.Operation, buffers: Buffers, operands: list[Request]
    ) -> Request:
        match kind:
            case "value":
                return await self._admit(decode_value(operation.value, buffers))
            case "call":
                return Call(*operands)
            case "struct":
                return Struct(operands, decode_names(operation.struct.names))
            case "selection":
                return Selection(operands[0], operation.selection.index)
            case "view":
                return await self._admit(decode_site_function(operation.view))
            case "definition":
                function = await asyncio.to_thread(decode_definition, operation.definition, buffers)
                self._budget.programs.use_plan(function)
                return await self._admit(function)
            case "stage" if isinstance(program := operands[0], Function):
                stages = (await tasks.planned(program)).stages
                self._budget.programs.use_plan(program)
                if operation.stage.index < len(stages):
                    return await self._admit(stages[operation.stage.index])
            case "compute_call":  # Only drivers of the first release send this.
                argument = decode_value(operation.compute_call.argument, buffers)
                return Call(operands[0], await self._admit(argument))
        raise FormatError("The worker does not understand an operation. Are the versions the same?")

    def _claim(self, numbers: list[int]) -> list[_Entry]:
        """Takes a reference to each of some entries. The driver loses those that are transient."""
        claimed: list[_Entry] = []
        for number in numbers:
            entry = self._entries.get(number)
            if not isinstance(entry, _Entry):
                self._unreference(*claimed)
                raise entry or RefusedError(f"This session has no handle {number}.")
            if entry.is_transient:
                del self._entries[number]
            else:
                entry.references += 1
            claimed.append(entry)
        return claimed

    def _release(self, number: int) -> None:
        if isinstance(entry := self._entries.pop(number, None), _Entry):
            self._unreference(entry)

    def _unreference(self, *entries: _Entry) -> None:
        pending = list(entries)
        while pending:
            entry = pending.pop()
            entry.references -= 1
            if not entry.references:
                if isinstance(entry.request, Key):
                    entry.request.release()
                self._budget.used_bytes -= entry.size
                self._live_count -= 1
                pending += entry.parents

    def _start_computing(self, number: int, entry: _Entry) -> None:
        def finished(_: asyncio.Task[None]) -> None:
            del self._computing[number]
            self._unreference(entry)
            self.last_active = time.monotonic()

        task = asyncio.create_task(self._reply(number, entry.request, self._new_context()))
        task.add_done_callback(finished)
        self._computing[number] = task

    async def _reply(self, number: int, request: Request, context: CallContext) -> None:
        limit = self._budget.max_message_bytes
        with call_context(context):
            try:
                value, buffers = await self._link.encode(await self._executor.answer(request))
                reply = pb.Reply(id=number, value=value)
                _add_report(reply, context.recorder)
                if (size := sum(map(len, buffers)) + reply.ByteSize()) > limit:
                    raise too_large(size, limit)
            except Exception as error:
                reply, buffers = pb.Reply(id=number, error=encode_error(_reportable(error))), ()
        self._link.send(reply, buffers)


def _operands(kind: str | None, operation: pb.Operation) -> list[int]:
    match kind:
        case "stage":
            return [operation.stage.definition]
        case "call":
            call = operation.call
            return [call.function, call.argument] if call.HasField("argument") else [call.function]
        case "struct":
            return list(operation.struct.elements)
        case "selection":
            return [operation.selection.source]
        case "compute_call":
            return [operation.compute_call.function]
    return []


def _add_report(reply: pb.Reply, recorder: Recorder) -> None:
    reply.cache_hits = sum(counts.get("cache_hits", 0) for counts in recorder.counts.values())
    for stage in recorder.stages:
        reply.stages.add(**{field: getattr(stage, field) for field in _STAGE_FIELDS})


def _reportable(error: Exception) -> FedraError:
    """An error that nobody foresaw may quote anything, so its text stays here."""
    if isinstance(error, FedraError):
        return error
    _log.error("An operation failed unexpectedly.", exc_info=error)
    return ExecutionError(f"The worker met an unexpected {type(error).__name__}. Its log has more.")
