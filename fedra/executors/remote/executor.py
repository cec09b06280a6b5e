"""The executor whose handles stand for those of an executor in a worker."""

from __future__ import annotations

import asyncio
import itertools
import os
from collections.abc import Sequence
from typing import Any, cast

import attrs
import cachetools

from fedra.data.site_functions import SiteFunction
from fedra.data.values import Value
from fedra.errors import FormatError, TypeCheckError, WorkerLostError
from fedra.executors import protocol
from fedra.executors.context import DEFAULT_TIMEOUT
from fedra.executors.lineage import lineage
from fedra.executors.protocol import Callee, Handle
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.connections import DialledConnection, WorkerConnection
from fedra.executors.remote.conversation import Conversation, Parcel
from fedra.executors.remote.credentials import Credentials
from fedra.ir.leaf import Leaf
from fedra.ir.program import Function, Program
from fedra.planner.stages import Stage
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.buffers import Buffers
from fedra.serialization.programs import encode_definition
from fedra.serialization.types import encode_names
from fedra.serialization.values import encode_value
from fedra.serialization.views import encode_view
from fedra.types import Type

_DEFINITIONS_KEPT = 64


@attrs.define(eq=False)
class _Entry:
    """Until it is sent, an entry holds its operation and keeps its parents alive."""

    id: int
    parcel: Parcel | None
    parents: Sequence[_Entry]
    references: int = 1
    conversation: Conversation | None = None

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
        value = await self.owner._compute(self.entry)
        if not self.type_signature.is_assignable_from(value.type_signature):
            raise FormatError(
                f"A result should be {self.type_signature}, but is {value.type_signature}."
            )
        return Value(self.type_signature, value.parts)

    def release(self) -> None:
        if not self.is_released:
            self.is_released = True
            self.entry.unreference()


class _Definitions(cachetools.LRUCache[str, _Entry]):
    def popitem(self) -> tuple[str, _Entry]:
        digest, entry = super().popitem()
        entry.unreference()
        return digest, entry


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
        credentials: str | os.PathLike[str] | None = None,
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
        self._definitions = _Definitions(_DEFINITIONS_KEPT)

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
                entry = self._entry([], view=encode_view(value))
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
            return self._entry([], buffers, value=encode_value(value, buffers))
        return self._entry([], buffers, value=await asyncio.to_thread(encode_value, value, buffers))

    def _definition(self, function: Function) -> _Entry:
        entry = self._definitions.get(function.digest)
        if entry is None or (entry.conversation and entry.conversation.loss):
            buffers = Buffers()
            entry = self._entry([], buffers, definition=encode_definition(function, buffers))
            self._definitions[function.digest] = entry
        return entry

    def _entry(
        self, parents: Sequence[_Entry], buffers: Buffers | None = None, **kind: Any
    ) -> _Entry:
        for parent in parents:
            parent.references += 1
        number, buffers = next(self._ids), buffers or Buffers()
        return _Entry(
            number,
            Parcel(pb.Operation(id=number, buffers=len(buffers.items), **kind), buffers),
            parents,
        )

    async def _compute(self, entry: _Entry) -> Value:
        entry.references += 1
        parents: list[_Entry] = []
        try:
            conversation = entry.conversation or await self._conversation()
            members = lineage(entry, lambda member: member.parents)
            for member in members:
                if member.conversation not in (None, conversation):
                    raise WorkerLostError(f"Its values are gone. {member.conversation.loss}")
            parcels = [member.parcel for member in members if member.parcel]
            conversation.check(parcels)
            for member in members:
                parents += member.parents
                member.conversation, member.parcel, member.parents = conversation, None, ()
            return await conversation.compute(entry.id, parcels)
        finally:
            for finished in (entry, *parents):
                finished.unreference()

    async def _conversation(self) -> Conversation:
        connection = self._connection
        if not connection.is_open and (attempt := connection.reconnect()):
            await asyncio.wait([attempt.over])
        if connection.conversation is None or not connection.is_open:
            raise WorkerLostError(str(connection.problem)).at(worker=connection.name)
        return connection.conversation


def _entries(handles: Sequence[Handle]) -> list[_Entry]:
    return [cast("_RemoteHandle", handle).entry for handle in handles]
