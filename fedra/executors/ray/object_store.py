"""Puts the driver's values and programs into Ray's object store, once for all the actors."""

import asyncio
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import ray

from fedra.errors import ExecutionError
from fedra.executors.caching import DEFAULT_CACHE_BYTES
from fedra.executors.context import current_call
from fedra.executors.ray.ray_session import RaySession
from fedra.executors.remote import encoding
from fedra.executors.remote.encoding import Encoded
from fedra.executors.retention import Retention
from fedra.executors.tasks import Shared
from fedra.ir.program import Function
from fedra.serialization.buffers import Buffer
from fedra.values.value import Value

# Below this size, a reference to the object store would be no smaller than the content.
INLINE_BYTES = 2**10


class Arrays(NamedTuple):
    """Buffers as arrays, which Ray maps into another process without a copy."""

    items: Sequence[np.ndarray]

    @classmethod
    def of(cls, buffers: Sequence[Buffer]) -> "Arrays":
        return cls([np.frombuffer(buffer, np.uint8) for buffer in buffers])

    @property
    def size(self) -> int:
        return sum(map(len, self.items))


@attrs.frozen
class StoredBuffer:
    """What the driver sends in place of a buffer: its position among some stored `Arrays`."""

    reference: Any
    position: int
    size: int

    def __len__(self) -> int:
        return self.size


class ObjectStore:
    """The record of what the driver has stored.

    A value stays stored for as long as its `Value` lives, as a share of `ClientData` does. Within
    a bound it stays longer, in case a later call has the same content.
    """

    def __init__(self, session: RaySession) -> None:
        self._session = session
        self.size = session.smallest_store()
        self._by_digest = weakref.WeakValueDictionary[str, Shared[Encoded]]()
        self._by_value = weakref.WeakKeyDictionary[Value, Shared[Encoded]]()
        # Actors map what they keep, so Ray cannot move it to disk to make room.
        self._recent = Retention[Shared[Encoded]](min(DEFAULT_CACHE_BYTES, self.size // 4))

    async def encode(self, content: Value | Function) -> Encoded:
        """The content's message, with a `StoredBuffer` for each buffer unless it is tiny."""
        if not isinstance(content, Value) or content.is_hashed:
            digest = content.digest
        else:
            digest = await asyncio.to_thread(lambda: content.digest)
        if isinstance(content, Value) and content.size < INLINE_BYTES:
            return await encoding.encode(content)
        stored = self._by_digest.setdefault(digest, Shared(functools.partial(self._put, content)))
        encoded = await stored.result()
        if isinstance(content, Value):
            self._by_value[content] = stored
        if self._recent.get(digest) is None:
            self._recent.put(digest, stored, encoded.size)
        return encoded

    def clear(self) -> None:
        self._by_value.clear()
        self._recent = Retention(0)

    async def _put(self, content: Value | Function) -> Encoded:
        message, buffers = await encoding.encode(content)
        arrays = Arrays.of(buffers)
        self._session.require_open()
        try:
            reference = await asyncio.to_thread(ray.put, arrays)
        except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
            raise ExecutionError(
                f"Ray's object store has no room for {arrays.size:,} bytes. Give it more memory, "
                "or have the actors read their data from files, with on_ray(data=...).",
                detail=str(error),
            ) from None
        current_call().count(bytes_sent=arrays.size)
        stored: list[Any] = [StoredBuffer(reference, at, len(b)) for at, b in enumerate(buffers)]
        return Encoded(message, stored)
