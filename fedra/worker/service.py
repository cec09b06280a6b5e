"""The worker's end of one session, which applies a driver's operations to an executor."""

import asyncio
import functools
import itertools
import logging
import time
from collections.abc import Awaitable, Callable

import attrs

from fedra.errors import ExecutionError, FedraError, FormatError, RefusedError, WorkerLostError
from fedra.executors import tasks
from fedra.executors.context import CallContext, Recorder, call_context
from fedra.executors.device.program_memory import DEFAULT_MAX_BYTES, ProgramMemory
from fedra.executors.protocol import Executor, Handle, compute_call
from fedra.executors.remote.link import DEFAULT_MAX_MESSAGE_BYTES, Link, too_large
from fedra.ir.program import Function
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffers
from fedra.serialization.failures import encode_error
from fedra.serialization.programs import decode_definition
from fedra.serialization.site_functions import decode_site_function
from fedra.serialization.types import decode_names
from fedra.serialization.values import decode_value, encode_value
from fedra.values.value import Value

_Work = Callable[[Handle], Awaitable[Value]]

_STAGE_FIELDS = tuple(pb.StageRun.DESCRIPTOR.fields_by_name)

_log = logging.getLogger("fedra.worker")


@attrs.define
class Budget:
    """What all the sessions of a worker may use, and how much of it they do.

    Attributes:
        used_bytes: What drivers have sent and still hold.
        programs: What is planned and compiled. It has the room that those bytes leave.
    """

    max_message_bytes: int = DEFAULT_MAX_MESSAGE_BYTES
    max_handles: int = 100_000
    max_bytes: int = DEFAULT_MAX_BYTES
    used_bytes: int = 0
    programs: ProgramMemory = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.programs = ProgramMemory(lambda: self.max_bytes - self.used_bytes)

    def take(self, size: int) -> None:
        if self.used_bytes + size > self.max_bytes:
            raise RefusedError(
                f"A value of {size:,} bytes would take what drivers keep here over the limit of "
                f"{self.max_bytes:,}. Send less, or raise the worker's --max-memory."
            )
        self.used_bytes += size
        self.programs.trim()


@attrs.define(eq=False)
class _Entry:
    """Its bytes count for as long as the driver has it, or anything that was made from it."""

    handle: Handle
    size: int
    parents: list["_Entry"]
    function: Function | None = None
    references: int = 1


class Service:
    """Owns the session's handles, so that no other can name them, and frees them when it ends."""

    def __init__(self, link: Link, executor: Executor, budget: Budget) -> None:
        self.last_active = time.monotonic()
        self._link = link
        self._executor = executor
        self._allowance = budget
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
        """Returns when the driver goes, or breaks the protocol or a limit."""
        try:
            while True:
                await self._serve_request()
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

    async def _serve_request(self) -> None:
        request, buffers = await self._link.receive(pb.Request, self._allowance.max_message_bytes)
        self.last_active = time.monotonic()
        for number in request.releases:
            self._release(number)
        remaining = iter(buffers)
        for operation in request.operations:
            self.last_active = time.monotonic()
            await self._apply(operation, Buffers(itertools.islice(remaining, operation.buffers)))

    async def _apply(self, operation: pb.Operation, buffers: Buffers) -> None:
        kind, number = operation.WhichOneof("kind"), operation.id
        is_question = kind in ("compute", "compute_call")
        if kind == "cancel":
            await tasks.cancel(filter(None, [self._computing.get(number)]))
        elif number in (self._computing if is_question else self._entries):
            raise FormatError("The driver used an id twice.")
        elif (
            max(self._live_count, len(self._entries)) + len(self._computing)
            >= self._allowance.max_handles
        ):
            raise RefusedError(
                f"A session may have {self._allowance.max_handles:,} handles at a time. "
                "Make fewer calls at once, or raise the worker's --max-handles."
            )
        elif kind == "compute":
            self._start(number, operation.compute, lambda handle: handle.compute())
        elif kind == "compute_call":
            work = functools.partial(self._compute_call, operation, buffers)
            self._start(number, operation.compute_call.function, work)
        else:
            try:
                self._entries[number] = await self._create(operation, buffers)
            except Exception as error:
                # Without its traceback, which would keep the refused value alive.
                self._entries[number] = _reportable(error).with_traceback(None)

    async def _create(self, operation: pb.Operation, buffers: Buffers) -> _Entry:
        parents = [self._entry(number) for number in _operands(operation)]
        size = buffers.size + operation.ByteSize()
        self._allowance.take(size)
        try:
            handle, function = await self._handle(operation, buffers, parents)
        except BaseException:
            self._allowance.used_bytes -= size
            raise
        for parent in parents:
            parent.references += 1
        self._live_count += 1
        return _Entry(handle, size, parents, function)

    async def _handle(
        self, operation: pb.Operation, buffers: Buffers, parents: list[_Entry]
    ) -> tuple[Handle, Function | None]:
        executor, handles = self._executor, [parent.handle for parent in parents]
        match operation.WhichOneof("kind"):
            case "value":
                return await executor.create_value(decode_value(operation.value, buffers)), None
            case "definition":
                function = await asyncio.to_thread(decode_definition, operation.definition, buffers)
                self._allowance.programs.use_plan(function)
                return await executor.create_value(function), function
            case "stage" if parents[0].function is not None:
                stages = (await tasks.planned(parents[0].function)).stages
                self._allowance.programs.use_plan(parents[0].function)
                if operation.stage.index < len(stages):
                    return await executor.create_value(stages[operation.stage.index]), None
            case "view":
                return await executor.create_value(decode_site_function(operation.view)), None
            case "call":
                return await executor.create_call(*handles), None
            case "struct":
                return await executor.create_struct(
                    handles, decode_names(operation.struct.names)
                ), None
            case "selection":
                return await executor.create_selection(handles[0], operation.selection.index), None
        raise FormatError("The worker does not understand an operation. Are the versions the same?")

    def _entry(self, number: int) -> _Entry:
        entry = self._entries.get(number) or RefusedError(f"This session has no handle {number}.")
        if isinstance(entry, FedraError):
            raise entry
        return entry

    def _release(self, number: int) -> None:
        if isinstance(entry := self._entries.pop(number, None), _Entry):
            self._unreference(entry)

    def _unreference(self, entry: _Entry) -> None:
        pending = [entry]
        while pending:
            entry = pending.pop()
            entry.references -= 1
            if not entry.references:
                entry.handle.release()
                self._allowance.used_bytes -= entry.size
                self._live_count -= 1
                pending += entry.parents

    def _start(self, number: int, handle: int, work: _Work) -> None:
        try:
            entry = self._entry(handle)
        except FedraError as error:
            self._link.send(pb.Reply(id=number, error=encode_error(error)))
            return

        def finished(_: asyncio.Task[None]) -> None:
            del self._computing[number]
            self._unreference(entry)
            self.last_active = time.monotonic()

        entry.references += 1
        self._computing[number] = asyncio.create_task(self._answer(number, entry.handle, work))
        self._computing[number].add_done_callback(finished)

    async def _compute_call(
        self, operation: pb.Operation, buffers: Buffers, function: Handle
    ) -> Value:
        size = buffers.size + operation.ByteSize()
        self._allowance.take(size)
        try:
            argument = decode_value(operation.compute_call.argument, buffers)
            return await compute_call(self._executor, function, argument)
        finally:
            self._allowance.used_bytes -= size

    async def _answer(self, number: int, handle: Handle, work: _Work) -> None:
        buffers, limit = Buffers(), self._allowance.max_message_bytes
        with call_context(CallContext()) as call:
            try:
                reply = pb.Reply(id=number, value=encode_value(await work(handle), buffers))
                _add_report(reply, call.recorder)
                if (size := buffers.size + reply.ByteSize()) > limit:
                    raise too_large(size, limit)
            except Exception as error:
                reply, buffers = (
                    pb.Reply(id=number, error=encode_error(_reportable(error))),
                    Buffers(),
                )
        self._link.send(reply, buffers.items)


def _operands(operation: pb.Operation) -> list[int]:
    match operation.WhichOneof("kind"):
        case "stage":
            return [operation.stage.definition]
        case "call":
            call = operation.call
            return [call.function, call.argument] if call.HasField("argument") else [call.function]
        case "struct":
            return list(operation.struct.elements)
        case "selection":
            return [operation.selection.source]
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
