"""What a driver and its actors send each other.

Programs and values are in Fedra's own encoding. Ray's carries only the envelopes here.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import ray

from fedra.backends.protocol import Backend
from fedra.errors import ExecutionError, WorkerLostError
from fedra.executors.context import StageReport
from fedra.serialization import stored_pb2 as pb
from fedra.serialization.buffers import Buffers
from fedra.serialization.values import decode_value, encode_value
from fedra.values.value import Value

T = TypeVar("T")
Kind = Literal[
    "value", "definition", "view", "stage", "call", "struct", "selection", "deposit", "merge"
]

# Below this size, a reference to the object store would be no smaller than the content.
INLINE_BYTES = 2**10


class Parcel(NamedTuple):
    """A protobuf message and its buffers, as arrays, which Ray maps without a copy."""

    message: bytes
    arrays: Sequence[np.ndarray] = ()

    @classmethod
    def of(cls, encode: Callable[[T, Buffers], Any], content: T) -> Parcel:
        buffers = Buffers()
        message = encode(content, buffers).SerializeToString()
        return cls(message, [np.frombuffer(item, np.uint8) for item in buffers.items])

    @property
    def size(self) -> int:
        return len(self.message) + sum(map(len, self.arrays))

    @property
    def buffers(self) -> Buffers:
        return Buffers(array.data for array in self.arrays)

    def value(self) -> Value:
        return decode_value(pb.Value.FromString(self.message), self.buffers)


class Stored(NamedTuple):
    """A parcel in the object store, which keeps it for as long as any process has this."""

    reference: ray.ObjectRef[Parcel]
    size: int


class Operation(NamedTuple):
    """How to make the entry `id` from the entries `parents`."""

    id: int
    kind: Kind
    parents: Sequence[int]
    detail: Any


class Request(NamedTuple):
    """Ray may reorder requests, so each has all the operations that no reply has confirmed."""

    token: str
    operations: Sequence[Operation]
    wanted: int
    released: Sequence[int]
    backends: tuple[Backend, ...] | None


class Reply(NamedTuple):
    """Either `value` or `error`, and where each deposit among the operations is."""

    stages: Sequence[StageReport]
    value: Parcel | None = None
    deposits: Mapping[int, Parcel | Stored] = {}
    error: bytes = b""


class Greeting(NamedTuple):
    """An actor is ready.

    Attributes:
        token: Requests must quote it, so that none reaches an actor that has restarted since.
        stamps: The size and time of each file that it read.
    """

    token: str
    backends: Sequence[str]
    stamps: Mapping[str, tuple[int, int]]


async def parcel_of(value: Value) -> Parcel:
    if value.is_small:
        return Parcel.of(encode_value, value)
    return await asyncio.to_thread(Parcel.of, encode_value, value)


async def shipped(parcel: Parcel) -> Parcel | Stored:
    """The parcel itself if it is tiny, and otherwise its place in the object store."""
    if parcel.size < INLINE_BYTES:
        return parcel
    try:
        return Stored(await asyncio.to_thread(ray.put, parcel), parcel.size)
    except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError) as error:
        raise ExecutionError(
            f"Ray's object store has no room for {parcel.size:,} bytes. Give it more memory, or "
            "have the actors read their data from files, with on_ray(data=...).",
            detail=str(error),
        ) from None


async def delivered(shipment: Parcel | Stored) -> Parcel:
    if isinstance(shipment, Parcel):
        return shipment
    try:
        return await asyncio.wrap_future(shipment.reference.future())
    except ray.exceptions.ObjectLostError as error:
        raise WorkerLostError(
            f"A value that it needed has gone from the object store ({type(error).__name__})."
        ) from None
