"""The driver's record of what actors have, and the values and programs that they all share."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs

from fedra.data.site_functions.base import SiteFunction
from fedra.errors import TypeCheckError
from fedra.executors.caching import DEFAULT_CACHE_BYTES
from fedra.executors.context import current_call
from fedra.executors.protocol import Callee
from fedra.executors.ray import messages
from fedra.executors.ray.connection import Life
from fedra.executors.ray.messages import Kind, Operation, Parcel, Stored
from fedra.executors.ray.ray_session import Session
from fedra.executors.retention import Retention
from fedra.ir.leaf import Leaf
from fedra.ir.program import Program
from fedra.planner.stages import Stage
from fedra.serialization.programs import encode_definition
from fedra.serialization.site_functions import encode_site_function
from fedra.values.value import Value

_ids = itertools.count()


@attrs.define(eq=False)
class Entry:
    """An operation. Actors drop its result when nothing at the driver refers to it any more.

    Attributes:
        is_shared: Whether any actor may make it, at any time. Other entries belong to one life.
        lives: Those that it was sent to, and whether each has confirmed it.
        deposit: For a deposit that is made, where it is.
    """

    kind: Kind
    parents: Sequence[Entry] = ()
    detail: Any = None
    is_shared: bool = False
    id: int = attrs.field(factory=_ids.__next__, init=False)
    lives: dict[Life, bool] = attrs.field(factory=dict, init=False)
    deposit: Parcel | Stored | None = attrs.field(default=None, init=False)

    def __del__(self) -> None:
        for life in self.lives:
            life.released.append(self.id)

    def operation(self) -> Operation:
        return Operation(self.id, self.kind, [parent.id for parent in self.parents], self.detail)


@attrs.define
class _Slot:
    lock: asyncio.Lock = attrs.field(factory=asyncio.Lock)
    entry: Entry | None = None


class SharedEntries:
    """Puts each value and program into the object store once, however many actors need it.

    A value stays there for as long as its `Value` lives, as a share of `ClientData` does. Within a
    bound it stays longer, in case a later call has the same content.
    """

    def __init__(self, session: Session) -> None:
        # Actors map what they keep, so Ray cannot move it to disk to make room.
        max_bytes = min(DEFAULT_CACHE_BYTES, session.smallest_store() // 4)
        self._session = session
        self._by_object = weakref.WeakKeyDictionary[Value, _Slot]()
        self._by_digest = weakref.WeakValueDictionary[str, Entry]()
        self._making = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._kept = Retention[Entry](max_bytes, lambda _: None)

    async def entry(self, content: Value | Callee) -> Entry:
        match content:
            case Value():
                return await self._value(content)
            case Leaf() | Program():
                return await self._shared(
                    "definition",
                    content.digest,
                    lambda: asyncio.to_thread(Parcel.of, encode_definition, content),
                )
            case Stage():
                return await self._stage(content)
            case SiteFunction():
                return await self._shared("view", content.digest, lambda: _view(content))
        raise TypeCheckError(f"{content.name} needs a FederatingExecutor.")

    def clear(self) -> None:
        self._by_object.clear()
        self._kept.clear()

    async def _value(self, value: Value) -> Entry:
        slot = self._by_object.get(value) or self._by_object.setdefault(value, _Slot())
        async with slot.lock:
            if slot.entry is None:
                digest = (
                    value.digest
                    if value.is_small
                    else await asyncio.to_thread(lambda: value.digest)
                )
                slot.entry = await self._shared("value", digest, lambda: messages.parcel_of(value))
        return slot.entry

    async def _stage(self, stage: Stage) -> Entry:
        if (entry := self._kept.get(stage.digest)) is None:
            entry = Entry("stage", [await self.entry(stage.function)], stage.index, is_shared=True)
            entry = self._by_digest.setdefault(stage.digest, entry)
            self._kept.put(stage.digest, entry, 0)
        return entry

    async def _shared(
        self, kind: Kind, digest: str, pack: Callable[[], Awaitable[Parcel]]
    ) -> Entry:
        async with self._making.setdefault(digest, asyncio.Lock()):
            if (entry := self._kept.get(digest) or self._by_digest.get(digest)) is not None:
                return entry
            parcel = await pack()
            self._session.require_open()
            shipment = await messages.shipped(parcel)
            self._by_digest[digest] = entry = Entry(kind, (), shipment, is_shared=True)
            if isinstance(shipment, Stored):
                current_call().count(bytes_sent=shipment.size)
                if kind != "view":
                    self._kept.put(digest, entry, shipment.size)
            return entry


async def _view(function: SiteFunction) -> Parcel:
    return Parcel(encode_site_function(function).SerializeToString())
