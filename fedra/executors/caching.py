"""The executor that avoids sending a value, or making a pure call, twice."""

from __future__ import annotations

import asyncio
import collections
import functools
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import cast

import attrs

from fedra.data.site_functions.base import Reach, SiteFunction
from fedra.data.site_functions.client_keyed import KeyedByClient
from fedra.data.site_functions.dataset_views import HeldView
from fedra.errors import RefusedError, WorkerError
from fedra.executors import protocol
from fedra.executors.context import current_call
from fedra.executors.lineage import lineage
from fedra.executors.protocol import Callee, Executor, Handle
from fedra.executors.retention import Retention
from fedra.executors.tasks import Shared
from fedra.formats.effects import effects_of
from fedra.ir.leaf import Effect, Leaf
from fedra.ir.program import Program, functions_in
from fedra.planner.stages import Stage
from fedra.types import Type
from fedra.values.digests import digest_of
from fedra.values.value import Value
from fedra.worker.site_device import SiteDevice

DEFAULT_CACHE_BYTES = 2**30
_SMALL_RESULT_BYTES = 2**18


@attrs.define(eq=False)
class _Node:
    """How to make one handle of the inner executor, which happens only if a result needs it.

    Attributes:
        is_fleeting: Whether it is a value that will soon be replaced, such as a round's weights.
    """

    key: str | None
    type: Type
    parents: Sequence[_Node]
    create: Callable[..., Awaitable[Handle]] | None
    is_pure: bool = True
    is_fleeting: bool = False
    references: int = 0
    inner: Handle | None = None
    lock: asyncio.Lock = attrs.field(factory=asyncio.Lock)
    result: Shared[Value] | None = None


class _CachedHandle:
    def __init__(self, owner: CachingExecutor, node: _Node) -> None:
        self.node = node
        self._owner = owner
        self._is_released = False
        node.references += 1

    @property
    def type_signature(self) -> Type:
        return self.node.type

    async def compute(self) -> Value:
        return await self._owner._compute(self.node)

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self._owner._unreference(self.node)


@attrs.define(eq=False)
class _TinyCall:
    type_signature: Type
    executor: Executor
    function: Handle
    argument: Value

    async def compute(self) -> Value:
        return await protocol.compute_call(self.executor, self.function, self.argument)

    def release(self) -> None:
        """The inner executor has no handle for it."""


class CachingExecutor:
    """Keys values on their content and type, and calls of pure functions on what goes into them.

    Equal work that is in flight is shared. A failure drops all that it could have come from.

    Args:
        inner: The executor to wrap.
        max_bytes: A bound on the values kept in `inner` and the results kept here.
    """

    def __init__(self, inner: Executor, *, max_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self._inner = inner
        self._max_bytes = max_bytes
        # Only a worker can know that its held data has not changed, and so keep results over it.
        self._is_at_worker = isinstance(inner, SiteDevice)
        self._live: dict[str, _Node] = {}
        self._kept: Retention[_CachedHandle | Value] = Retention(max_bytes, _let_go)
        # The keys of values whose sealed arrays are gone. Any thread may add to it.
        self._expired: collections.deque[str] = collections.deque()

    @property
    def size(self) -> int:
        """The bytes that are kept."""
        return self._kept.size

    def __len__(self) -> int:
        return len(self._kept)

    async def create_value(self, value: Value | Callee) -> Handle:
        while self._expired:
            self._kept.discard(self._expired.popleft())
        key, size = await self._identify(value)
        if key is not None and (kept := self._kept.get(key)) is not None:
            assert isinstance(kept, _CachedHandle)
            if isinstance(value, Value):
                current_call().count(cache_hits=1)
            return _CachedHandle(self, kept.node)
        is_pure = isinstance(value, Value) or await self._is_pure(value)
        handle = self._handle(
            key, value.type_signature, (), functools.partial(self._inner.create_value, value)
        )
        handle.node.is_pure = is_pure
        # A worker's driver says which values to keep, by holding on to their handles.
        if key is not None and not (self._is_at_worker and isinstance(value, Value)):
            seal = value.seal if isinstance(value, Value) else None
            is_lasting = seal is not None and seal.is_lasting
            if seal is not None and not is_lasting:
                handle.node.is_fleeting = True
                weakref.finalize(seal, self._expired.append, key)
            self._kept.put(key, _CachedHandle(self, handle.node), size, will_be_reused=is_lasting)
        return handle

    async def create_call(self, function: Handle, argument: Handle | None = None) -> Handle:
        operands = [function] if argument is None else [function, argument]
        type_ = protocol.call_type(function, argument)
        return self._derive(_call_label(function), type_, operands, self._inner.create_call)

    async def create_struct(
        self, elements: Sequence[Handle], names: Sequence[str | None] | None = None
    ) -> Handle:
        struct = protocol.struct_type(elements, names)
        return self._derive(
            f"struct {struct.names}",
            struct,
            elements,
            lambda *inner: self._inner.create_struct(inner, names),
        )

    async def create_selection(self, source: Handle, index: int) -> Handle:
        selected = protocol.selection_type(source, index)
        return self._derive(
            f"select {index}",
            selected,
            [source],
            lambda inner: self._inner.create_selection(inner, index),
        )

    def clear(self, *, max_bytes: int | None = None) -> None:
        """Forgets everything, and takes a new bound if given. Handles in use stay valid."""
        self._live.clear()
        self._kept.clear()
        if max_bytes is not None:
            self._max_bytes = max_bytes
            self._kept = Retention(max_bytes, _let_go)

    async def close(self) -> None:
        self.clear()
        await self._inner.close()

    async def _compute_call(self, function: Handle, argument: Value) -> Value:
        callee = _node(function)
        if self._is_at_worker and not callee.parents:
            # No held data goes in, so the driver's own cache has seen to repeats.
            await self._realize(callee)
            assert callee.inner is not None
            return await protocol.compute_call(self._inner, callee.inner, argument)
        type_, label = protocol.call_type(function, argument), _call_label(function)

        async def create(inner: Handle) -> Handle:
            return _TinyCall(type_, self._inner, inner, argument)

        handle = self._derive(label and f"{label} on {argument.digest}", type_, [function], create)
        try:
            return await handle.compute()
        finally:
            handle.release()

    async def _identify(self, value: Value | Callee) -> tuple[str | None, int]:
        if not isinstance(value, Value):
            return value.digest, len(value.payload) if isinstance(value, Leaf) else 0
        if value.is_small or value.is_hashed:
            return value.fingerprint
        size = value.least_size
        if size > self._max_bytes or any(
            isinstance(p, HeldView | KeyedByClient) for p in value.parts
        ):
            return None, size
        return await asyncio.to_thread(lambda: value.fingerprint)

    async def _is_pure(self, function: Callee) -> bool:
        if isinstance(function, Stage):
            effects = await asyncio.to_thread(lambda: function.effects)
        elif isinstance(function, Leaf | Program):
            leaves = [inner for inner in functions_in(function) if isinstance(inner, Leaf)]
            effects = await asyncio.to_thread(effects_of, *leaves)
        else:
            reach = function.reach if isinstance(function, SiteFunction) else Reach.CHANGES_SITE
            return reach is Reach.NOTHING or (reach is Reach.READS_SITE and self._is_at_worker)
        return not effects & (Effect.RANDOM | Effect.EXTERNAL)

    def _derive(
        self,
        label: str | None,
        type_: Type,
        operands: Sequence[Handle],
        create: Callable[..., Awaitable[Handle]],
    ) -> Handle:
        parents = list(map(_node, operands))
        keys = [key for key in (label, *(parent.key for parent in parents)) if key is not None]
        return self._handle(
            digest_of(*keys) if len(keys) > len(parents) else None, type_, parents, create
        )

    def _handle(
        self,
        key: str | None,
        type_: Type,
        parents: Sequence[_Node],
        create: Callable[..., Awaitable[Handle]],
    ) -> _CachedHandle:
        node = self._live.get(key) if key else None
        # A node is no good if something that it was built on has been dropped since.
        if node is None or list(node.parents) != list(parents):
            node = _Node(key, type_, parents, create)
            for parent in parents:
                parent.references += 1
            if key is not None:
                self._live[key] = node
        return _CachedHandle(self, node)

    async def _compute(self, node: _Node) -> Value:
        kept = self._kept.get(f"result {node.key}") if node.key else None
        if isinstance(kept, Value):
            current_call().count(cache_hits=1)
            return kept
        node.result = node.result or Shared(functools.partial(self._fetch, node))
        node.references += 1
        try:
            return await node.result.result()
        finally:
            self._unreference(node)

    async def _fetch(self, node: _Node) -> Value:
        members = lineage(node, lambda member: member.parents)
        try:
            for member in members:
                await self._realize(member)
            assert node.inner is not None
            value = await node.inner.compute()
        except (WorkerError, RefusedError):
            self.clear()
            raise
        except Exception:
            # Creation may fail late, so the fault can lie with anything that went into the result.
            for member in members:
                self._forget(member)
            raise
        if node.key is not None and node.parents:
            # A model's update would take as much memory as the model, and never be asked for again.
            may_be_update = self._is_at_worker or any(member.is_fleeting for member in members)
            if value.size <= _SMALL_RESULT_BYTES or not may_be_update:
                self._kept.put(f"result {node.key}", value, value.size)
        return value

    async def _realize(self, node: _Node) -> None:
        if node.create is None:
            return
        async with node.lock:
            if node.create is not None:
                node.inner = await node.create(*(parent.inner for parent in node.parents))
                node.create = None

    def _forget(self, node: _Node) -> None:
        if node.key is not None and self._live.get(node.key) is node:
            del self._live[node.key]
            self._kept.discard(node.key)

    def _unreference(self, node: _Node) -> None:
        pending = [node]
        while pending:
            node = pending.pop()
            node.references -= 1
            if not node.references:
                self._forget(node)
                if node.inner is not None:
                    node.inner.release()
                pending += node.parents
                node.parents, node.inner, node.create, node.result = (), None, None, None


def _call_label(function: Handle) -> str | None:
    call = current_call()
    return f"call with {call.backends} {call.num_clients}" if _node(function).is_pure else None


def _node(handle: Handle) -> _Node:
    return cast("_CachedHandle", handle).node


def _let_go(kept: _CachedHandle | Value) -> None:
    if isinstance(kept, _CachedHandle):
        kept.release()
