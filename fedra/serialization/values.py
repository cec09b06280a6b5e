"""Values to and from protobuf."""

import functools
import itertools
from collections.abc import Iterable, Sequence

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
_dtype_named = functools.cache(dtypes.to_dtype)


def encode_value(value: Value, buffers: Buffers) -> pb.Value:
    packed = [_encode_array(array, buffers) for array in value.pack()]
    return pb.Value(type=encode_type(value.type_signature), arrays=packed)


def encode_clients(
    ids: np.ndarray, rows: Iterable[Sequence[Atom]], member: Type, buffers: list[list[Buffer]]
) -> pb.Value:
    """Encodes a value at the clients from each one's atoms, without joining them in memory.

    It appends each of its buffers to `buffers`, in pieces.
    """
    layout = Buffers([b""] * len(buffers))
    nobody = [np.empty(0, dtype) for dtype in packing.packed_dtypes(member.atoms)]
    packed = [_encode_array(array, layout) for array in (ids, *nobody)]
    buffers += ([item] for item in layout.items[len(buffers) :])
    for row in rows:
        own = Buffers()
        for array in Value(member, row).pack():
            _encode_array(array, own)
        for pieces, piece in zip(reversed(buffers), reversed(own.items), strict=False):
            pieces.append(piece)
    return pb.Value(type=encode_type(FederatedType(member, CLIENTS)), arrays=packed)


def decode_value(message: pb.Value, buffers: Buffers) -> Value:
    packed = [_decode_array(array, buffers) for array in message.arrays]
    return Value.unpack(packed, decode_type(message.type))


def _encode_array(array: np.ndarray, buffers: Buffers) -> pb.Array:
    if not array.dtype.hasobject:
        return pb.Array(
            dtype=dtypes.name_of(array.dtype), buffer=buffers.add(arrays.bytes_of(array))
        )
    lengths = arrays.bytes_of(np.fromiter(map(len, array), _LENGTH, len(array)))
    return pb.Array(
        dtype="str", buffer=buffers.add(b"".join(array)), lengths_buffer=buffers.add(lengths)
    )


def _decode_array(message: pb.Array, buffers: Buffers) -> np.ndarray:
    content = buffers.take(message.buffer)
    if message.dtype != "str":
        return _numbers(content, _dtype_named(message.dtype))
    lengths = _numbers(buffers.take(message.lengths_buffer), _LENGTH).tolist()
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
