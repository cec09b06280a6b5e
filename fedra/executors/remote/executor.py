"""The executor whose handles stand for those of an executor in a worker."""

from __future__ import annotations

import asyncio
import collections
import itertools
from collections.abc import Sequence
from typing import Any, cast

import attrs

from fedra.data.site_functions.base import SiteFunction
from fedra.errors import FormatError, TypeCheckError, WorkerLostError
from fedra.executors import protocol
from fedra.executors.context import DEFAULT_TIMEOUT
from fedra.executors.lineage import lineage
from fedra.executors.protocol import Callee, Handle
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.connections import DialledConnection, WorkerConnection
from fedra.executors.remote.credentials import Credentials
from fedra.executors.remote.session import Parcel, Session
from fedra.ir.leaf import Leaf
from fedra.ir.program import Function, Program
from fedra.paths import FilePath
from fedra.planner.stages import Stage
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffer, Buffers
from fedra.serialization.programs import encode_definition
from fedra.serialization.site_functions import encode_site_function
from fedra.serialization.types import encode_names
from fedra.serialization.values import encode_value
from fedra.types import Type
from fedra.values.value import Value

_DEFINITIONS_KEPT = 64


@attrs.define(eq=False)
class _Entry:
    """Until it is sent, an entry holds its operation and keeps its parents alive."""

    id: int
    parcel: Parcel | None
    parents: Sequence[_Entry]
    references: int = 1
    conversation: Session | None = None

    def unreference(self) -> None:
        pending = [self]
        while pending:
            entry = pending.pop()
            entry.references -= 1
            if not entry.references:
                if entry.conversation is not None:
                    entry.conversation.release(entry.id)
                pending += entry.parents
                entry.parcel, entry.parents = None, ()


@attrs.define(eq=False)
class _RemoteHandle:
    owner: RemoteExecutor
    entry: _Entry
    type_signature: Type
    is_released: bool = False

    async def compute(self) -> Value:
        question = self.owner._parcel((), compute=self.entry.id)
        return await self.owner._ask(question, self.entry, self.type_signature)

    def release(self) -> None:
        if not self.is_released:
            self.is_released = True
            self.entry.unreference()


class _Definitions:
    """The programs that the worker is left to hold, so that they need not be sent again."""

    def __init__(self) -> None:
        self._kept = collections.OrderedDict[str, tuple[_Entry, int]]()

    def get(self, digest: str) -> _Entry | None:
        if digest not in self._kept:
            return None
        self._kept.move_to_end(digest)
        return self._kept[digest][0]

    def add(self, digest: str, entry: _Entry, size: int, room: int | None) -> None:
        """Gives up the least recently used of the others, until all fit in `room` bytes."""
        self._kept.pop(digest, None)
        total = size + sum(other for _, other in self._kept.values())
        while self._kept and (len(self._kept) >= _DEFINITIONS_KEPT or (room and total > room)):
            oldest, its_size = self._kept.popitem(last=False)[1]
            oldest.unreference()
            total -= its_size
        self._kept[digest] = entry, size


class RemoteExecutor:
    """Runs everything in a worker. Operations wait for a `compute`, and then travel together.

    If the worker is lost, its handles raise `WorkerLostError`. New ones dial it again.

    Args:
        worker: The worker's address.
        credentials: A folder that `fedra certs` made for a driver.
        timeout: After how many seconds of silence the worker counts as lost.
    """

    def __init__(
        self,
        worker: str | WorkerConnection,
        *,
        credentials: FilePath | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if isinstance(worker, str):
            own = (
                None
                if credentials is None
                else Credentials.read(credentials, "driver", must_identify=False)
            )
            worker = DialledConnection(Address.parse(worker), own, timeout)
        self._connection = worker
        self._ids = itertools.count(1)
        self._definitions = _Definitions()

    async def create_value(self, value: Value | Callee) -> Handle:
        match value:
            case Value():
                entry = await self._value(value)
            case Leaf() | Program():
                entry = self._definition(value)
                entry.references += 1
            case Stage():
                definition = self._definition(value.function)
                entry = self._entry(
                    [definition],
                    stage=pb.Operation.Stage(definition=definition.id, index=value.index),
                )
            case SiteFunction():
                entry = self._entry([], view=encode_site_function(value))
            case _:
                raise TypeCheckError(f"{value.name} needs a FederatingExecutor.")
        return _RemoteHandle(self, entry, value.type_signature)

    async def create_call(self, function: Handle, argument: Handle | None = None) -> Handle:
        type_ = protocol.call_type(function, argument)
        parents = _entries([function] if argument is None else [function, argument])
        call = pb.Operation.Call(
            function=parents[0].id, argument=None if argument is None else parents[1].id
        )
        return _RemoteHandle(self, self._entry(parents, call=call), type_)

    async def create_struct(
        self, elements: Sequence[Handle], names: Sequence[str | None] | None = None
    ) -> Handle:
        type_, parents = protocol.struct_type(elements, names), _entries(elements)
        struct = pb.Operation.Struct(
            elements=[parent.id for parent in parents], names=encode_names(type_.names)
        )
        return _RemoteHandle(self, self._entry(parents, struct=struct), type_)

    async def create_selection(self, source: Handle, index: int) -> Handle:
        type_, parents = protocol.selection_type(source, index), _entries([source])
        selection = pb.Operation.Selection(source=parents[0].id, index=index)
        return _RemoteHandle(self, self._entry(parents, selection=selection), type_)

    async def close(self) -> None:
        await self._connection.close()

    async def _value(self, value: Value) -> _Entry:
        buffers = Buffers()
        if value.is_small:
            message = encode_value(value, buffers)
        else:
            message = await asyncio.to_thread(encode_value, value, buffers)
        return self._entry([], buffers.items, value=message)

    def _definition(self, function: Function) -> _Entry:
        entry = self._definitions.get(function.digest)
        if entry is None or (entry.conversation and entry.conversation.loss):
            buffers = Buffers()
            message = encode_definition(function, buffers)
            entry = self._entry([], buffers.items, definition=message)
            self._definitions.add(function.digest, entry, buffers.size, self._connection.room)
        return entry

    def _entry(
        self, parents: Sequence[_Entry], buffers: Sequence[Buffer] = (), **kind: Any
    ) -> _Entry:
        for parent in parents:
            parent.references += 1
        parcel = self._parcel(buffers, **kind)
        return _Entry(parcel.operation.id, parcel, parents)

    def _parcel(self, buffers: Sequence[Buffer], **kind: Any) -> Parcel:
        return Parcel(pb.Operation(id=next(self._ids), buffers=len(buffers), **kind), buffers)

    async def _compute_call(self, function: Handle, argument: Value) -> Value:
        type_, (entry,) = protocol.call_type(function, argument), _entries([function])
        buffers = Buffers()
        call = pb.Operation.ComputeCall(function=entry.id, argument=encode_value(argument, buffers))
        return await self._ask(self._parcel(buffers.items, compute_call=call), entry, type_)

    async def _ask(self, question: Parcel, entry: _Entry, type_: Type) -> Value:
        """Sends what the worker still lacks of an entry, and then a question about it."""
        entry.references += 1
        parents: list[_Entry] = []
        try:
            conversation = entry.conversation or await self._conversation()
            members = lineage(entry, lambda member: member.parents)
            for member in members:
                if member.conversation not in (None, conversation):
                    raise WorkerLostError(f"Its values are gone. {member.conversation.loss}")
            parcels = [member.parcel for member in members if member.parcel]
            conversation.check([*parcels, question])
            for member in members:
                parents += member.parents
                member.conversation, member.parcel, member.parents = conversation, None, ()
            return _typed(await conversation.compute(parcels, question), type_)
        finally:
            for finished in (entry, *parents):
                finished.unreference()

    async def _conversation(self) -> Session:
        connection = self._connection
        if not connection.is_open and (attempt := connection.reconnect()):
            await asyncio.wait([attempt.over])
        if connection.conversation is None or not connection.is_open:
            raise WorkerLostError(str(connection.problem)).at(worker=connection.name)
        return connection.conversation


def _typed(value: Value, type_: Type) -> Value:
    if value.type_signature == type_:
        return value.with_equal_type(type_)
    if not type_.is_assignable_from(value.type_signature):
        raise FormatError(f"A result should be {type_}, but is {value.type_signature}.")
    return Value(type_, value.parts)


def _entries(handles: Sequence[Handle]) -> list[_Entry]:
    return [cast("_RemoteHandle", handle).entry for handle in handles]
