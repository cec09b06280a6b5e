"""Converts values to and from protobuf, on both driver and worker.

The message has the type and a dtype for each array of the packed form. The bytes go in buffers.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fedra.errors import FormatError
from fedra.serialization import stored_pb2 as pb
from fedra.serialization.buffers import Buffer, Buffers
from fedra.serialization.types import decode_type, encode_type
from fedra.types import CLIENTS, FederatedType, Type, dtypes
from fedra.values import arrays, packing
from fedra.values.columns import Atom
from fedra.values.value import Value

_LENGTH = np.dtype(np.int64)
_MAX_CACHED_BYTES = 2**14


class _Place(NamedTuple):
    """Which buffers hold an array. Strings have a second one, for their lengths."""

    dtype: np.dtype
    buffer: int
    lengths_buffer: int


def encode_value(value: Value, buffers: Buffers) -> pb.Value:
    """The message is cached and shared, so the caller must not change it."""
    packed, first_buffer = value.pack(), len(buffers.items)
    for array in packed:
        buffers.items += _buffers_of(array)
    return _message(value.type_signature, tuple([array.dtype for array in packed]), first_buffer)


def encode_clients(
    ids: np.ndarray, rows: Iterable[Sequence[Atom]], member: Type, buffers: list[list[Buffer]]
) -> pb.Value:
    """Encodes a value at the clients from each one's atoms, without joining them in memory.

    It appends each of its buffers to `buffers`, in pieces.
    """
    own_dtypes, first_buffer = packing.packed_dtypes(member.atoms), len(buffers)
    buffers += ([piece] for piece in _buffers_of(ids))
    joined = [[piece] for dtype in own_dtypes for piece in _buffers_of(np.empty(0, dtype))]
    for row in rows:
        own = [piece for array in Value(member, row).pack() for piece in _buffers_of(array)]
        for pieces, piece in zip(joined, own, strict=True):
            pieces.append(piece)
    buffers += joined
    return _message(FederatedType(member, CLIENTS), (ids.dtype, *own_dtypes), first_buffer)


def decode_value(message: pb.Value, buffers: Buffers) -> Value:
    encoded = message.SerializeToString()
    type_, places = (_layout if len(encoded) > _MAX_CACHED_BYTES else _cached_layout)(encoded)
    return Value.unpack([_array_at(place, buffers) for place in places], type_)


@functools.lru_cache(maxsize=1024)
def _message(type_: Type, array_dtypes: tuple[np.dtype, ...], first_buffer: int) -> pb.Value:
    message, numbers = pb.Value(type=encode_type(type_)), itertools.count(first_buffer)
    for dtype in array_dtypes:
        if dtype.hasobject:
            message.arrays.add(dtype="str", buffer=next(numbers), lengths_buffer=next(numbers))
        else:
            message.arrays.add(dtype=dtypes.name_of(dtype), buffer=next(numbers))
    return message


def _layout(encoded: bytes) -> tuple[Type, list[_Place]]:
    message = pb.Value.FromString(encoded)
    places = [
        _Place(dtypes.storage_of(dtypes.to_dtype(array.dtype)), array.buffer, array.lengths_buffer)
        for array in message.arrays
    ]
    return decode_type(message.type), places


_cached_layout = functools.lru_cache(maxsize=1024)(_layout)


def _buffers_of(array: np.ndarray) -> list[Buffer]:
    if not array.dtype.hasobject:
        return [arrays.bytes_of(array)]
    return [b"".join(array), arrays.bytes_of(np.fromiter(map(len, array), _LENGTH, len(array)))]


def _array_at(place: _Place, buffers: Buffers) -> np.ndarray:
    content = buffers.take(place.buffer)
    if not place.dtype.hasobject:
        return _numbers(content, place.dtype)
    lengths = _numbers(buffers.take(place.lengths_buffer), _LENGTH).tolist()
    if min(lengths, default=0) < 0 or sum(lengths) != len(content):
        raise FormatError("An array of strings is damaged.")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    strings = (bytes(content[start:stop]) for start, stop in bounds)
    return arrays.freeze(np.fromiter(strings, object, len(lengths)))


def _numbers(content: Buffer, dtype: np.dtype) -> np.ndarray:
    if len(content) % dtype.itemsize:
        raise FormatError("An array is damaged.")
    array = np.frombuffer(content, dtype)
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise FormatError("An array is damaged.")
    return arrays.freeze(array if array.flags.aligned else array.copy())
