"""The executor whose handles stand for entries in a Ray actor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import attrs

from fedra.errors import ExecutionError, WorkerLostError
from fedra.executors import protocol
from fedra.executors.context import current_call
from fedra.executors.federating.merging import COUNT
from fedra.executors.lineage import lineage
from fedra.executors.protocol import Callee, Handle
from fedra.executors.ray.connection import ActorConnection, Life
from fedra.executors.ray.entries import Entry, SharedEntries
from fedra.executors.ray.messages import Parcel, Reply
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.failures import decode_error
from fedra.types import Type
from fedra.values.value import Value


@attrs.define(eq=False)
class _ActorHandle:
    owner: ActorExecutor
    entry: Entry | None
    type_signature: Type

    async def compute(self) -> Value:
        return Value(self.type_signature, (await self.owner._compute(_entry(self))).parts)

    def release(self) -> None:
        self.entry = None


class ActorExecutor:
    """Runs everything in an actor. Operations wait for a `compute`, and then travel together.

    Executors with the same `shared` entries are one another's peers.
    """

    def __init__(self, connection: ActorConnection, shared: SharedEntries) -> None:
        self._connection = connection
        self._shared = shared

    async def create_value(self, value: Value | Callee) -> Handle:
        return _ActorHandle(self, await self._shared.entry(value), value.type_signature)

    async def create_call(self, function: Handle, argument: Handle | None = None) -> Handle:
        operands = [function] if argument is None else [function, argument]
        type_ = protocol.call_type(function, argument)
        return _ActorHandle(self, Entry("call", _entries(operands)), type_)

    async def create_struct(
        self, elements: Sequence[Handle], names: Sequence[str | None] | None = None
    ) -> Handle:
        struct = protocol.struct_type(elements, names)
        return _ActorHandle(self, Entry("struct", _entries(elements), struct.names), struct)

    async def create_selection(self, source: Handle, index: int) -> Handle:
        type_ = protocol.selection_type(source, index)
        return _ActorHandle(self, Entry("selection", [_entry(source)], index), type_)

    async def create_deposit(self, partial: Handle) -> Handle:
        return _ActorHandle(self, Entry("deposit", [_entry(partial)]), COUNT)

    async def create_merge(
        self, merge: Handle, deposits: Sequence[Handle], captured: Sequence[Handle], result: Type
    ) -> Handle:
        places = [entry.deposit for entry in _entries(deposits)]
        return _ActorHandle(self, Entry("merge", _entries([merge, *captured]), places), result)

    async def close(self) -> None:
        await self._connection.close()

    async def _compute(self, wanted: Entry) -> Value:
        life = self._connection.life
        needed = lineage(wanted, lambda entry: () if entry.lives.get(life) else entry.parents)
        if not all(entry.is_shared or entry.lives.keys() <= {life} for entry in needed):
            raise WorkerLostError("It has restarted, and its values are gone.")
        new = [entry for entry in needed if not entry.lives.setdefault(life, False)]
        current_call().count(
            round_trips=1,
            bytes_sent=sum(map(_inline_bytes, new)),
            cache_hits=sum(entry.kind == "value" and entry.lives[life] for entry in needed),
        )
        operations = [entry.operation() for entry in new]
        reply = await self._connection.compute(life, operations, wanted.id, keep=wanted)
        return _accepted(reply, new, life)


def _accepted(reply: Reply, new: Sequence[Entry], life: Life) -> Value:
    call = current_call()
    call.recorder.stages += [attrs.evolve(stage, worker=call.worker) for stage in reply.stages]
    if reply.value is None:
        raise decode_error(pb.Error.FromString(reply.error))
    inline = [deposit for deposit in reply.deposits.values() if isinstance(deposit, Parcel)]
    call.count(bytes_received=sum(parcel.size for parcel in (reply.value, *inline)))
    for entry in new:
        entry.lives[life], entry.deposit = True, reply.deposits.get(entry.id)
    # A copy, since a result may be kept for long and would hold its place in the object store.
    return Parcel(reply.value.message, [array.copy() for array in reply.value.arrays]).value()


def _inline_bytes(entry: Entry) -> int:
    details = entry.detail if entry.kind == "merge" else [entry.detail]
    return sum(detail.size for detail in details if isinstance(detail, Parcel))


def _entry(handle: Handle) -> Entry:
    entry = cast("_ActorHandle", handle).entry
    if entry is None:
        raise ExecutionError("A handle was used after its release.")
    return entry


def _entries(handles: Sequence[Handle]) -> list[Entry]:
    return list(map(_entry, handles))
