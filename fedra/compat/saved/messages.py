"""Reads TFF's protocol buffers for types, arrays and bindings, on the driver."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from fedra.errors import FormatError
from fedra.serialization import tff_pb2 as pb
from fedra.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    PlacementType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    dtypes,
)
from fedra.types.core import MAX_DEPTH

MessageT = TypeVar("MessageT", bound=Message)

_PLACEMENTS = {"clients": CLIENTS, "server": SERVER}
_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    7: "str",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
}
# TFF lists 16-bit floats as their bit patterns, and complex numbers as pairs of floats.
_LISTED_AS = {
    "float16": "uint16",
    "bfloat16": "uint16",
    "complex64": "float32",
    "complex128": "float64",
}


def damaged(cause: str) -> FormatError:
    return FormatError(
        f"It is damaged, or is not a computation from TensorFlow Federated: {cause}. Save it "
        "again with tff.framework.serialize_computation(computation).SerializeToString()."
    )


def parse(kind: type[MessageT], data: bytes) -> MessageT:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise damaged("it ends too soon, or is no protocol buffer") from None


def read_type(data: bytes, depth: int = 1) -> Type:
    if depth > MAX_DEPTH:
        raise FormatError(f"It has a type nested over {MAX_DEPTH} deep. Flatten that type.")
    message = parse(pb.Type, data)
    match message.WhichOneof("kind"):
        case "tensor":
            dims = [None if dim == -1 else dim for dim in message.tensor.dims]
            shape = None if message.tensor.unknown_rank else dims
            return TensorType(_dtype(message.tensor.dtype), shape)
        case "struct":
            fields = message.struct.fields
            return StructType([(f.name or None, read_type(f.value, depth + 1)) for f in fields])
        case "sequence":
            return SequenceType(read_type(message.sequence.element, depth + 1))
        case "function":
            function = message.function
            has_parameter = function.HasField("parameter")
            parameter = read_type(function.parameter, depth + 1) if has_parameter else None
            return FunctionType(parameter, read_type(function.result, depth + 1))
        case "federated":
            federated = message.federated
            placement = read_placement(federated.place.placement.text)
            member = read_type(federated.member, depth + 1)
            return FederatedType(member, placement, federated.all_equal)
        case "placement":
            return PlacementType()
        case "abstract":
            raise FormatError(
                f"It has the abstract type {message.abstract.text!r:.80}, which no value can "
                "have. Save the computation for concrete types."
            )
    raise damaged("a type is missing")


def read_placement(name: str) -> Placement:
    if name not in _PLACEMENTS:
        raise FormatError(
            f"It has the placement {name!r:.80}. Fedra has only the clients and the server."
        )
    return _PLACEMENTS[name]


def read_array(message: pb.Array) -> np.ndarray:
    name, shape = _dtype(message.dtype), tuple(message.shape.dims)
    dtype = dtypes.storage_of(dtypes.to_dtype(name))
    try:
        if message.HasField("raw"):
            entries = np.frombuffer(message.raw, dtype)
        else:
            values = list(getattr(message, f"of_{name}").values)
            listed = np.array(values, _LISTED_AS.get(name, dtype))
            if listed.dtype.kind in "iu" and listed.tolist() != values:
                raise OverflowError  # NumPy 1 wraps around instead.
            entries = listed.view(dtype) if name in _LISTED_AS else listed
    except (ValueError, OverflowError):
        raise damaged(f"a literal's entries are not {name}") from None
    if min(shape, default=0) < 0 or entries.size != math.prod(shape):
        raise damaged(f"a literal of shape {list(shape)} has {entries.size} entries")
    return entries.reshape(shape)


def bindings_of(
    kind: type[pb.Graph.Binding | pb.Hlo.Binding], data: bytes, type_: Type | None
) -> Iterator[Any]:
    """The binding of each atom of a leaf's parameter or result."""
    if type_ is None:
        return
    binding = parse(kind, data)
    expected = {StructType: "struct", TensorType: "tensor", SequenceType: "sequence"}[type(type_)]
    if binding.WhichOneof("kind") != expected:
        raise damaged(f"a leaf does not say where its {type_} is")
    if not isinstance(type_, StructType):
        yield binding
    elif len(binding.struct.elements) != len(type_.children):
        raise damaged(f"a leaf does not say where each element of {type_} is")
    else:
        for element, child in zip(binding.struct.elements, type_.children, strict=True):
            yield from bindings_of(kind, element, child)


def unpack(packed: pb.Packed, name: str) -> bytes:
    if packed.type_url.rpartition("/")[2] != name:
        raise damaged(f"a leaf holds {packed.type_url!r:.100} in place of a {name}")
    return packed.value


def _dtype(number: int) -> str:
    if number not in _DTYPES:
        raise damaged(f"there is no dtype number {number}")
    return _DTYPES[number]
