"""Converts types to and from protobuf, on both driver and worker.

A type is stored as a flat list of nodes in postfix order, so that decoding it needs no recursion.
"""

import functools
from collections.abc import Iterable, Iterator

from fedra.errors import FormatError
from fedra.serialization import stored_pb2 as pb
from fedra.types import (
    AbstractType,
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

_MAX_CACHED_BYTES = 2**14
_PLACEMENTS = {pb.CLIENTS: Placement.CLIENTS, pb.SERVER: Placement.SERVER}


@functools.lru_cache(maxsize=1024)
def encode_type(type_: Type) -> pb.Type:
    """The result is cached and shared, so the caller must not change it."""
    return pb.Type(nodes=_postfix(type_))


def decode_type(message: pb.Type) -> Type:
    encoded = message.SerializeToString()
    return _decode(encoded) if len(encoded) > _MAX_CACHED_BYTES else _decode_cached(encoded)


def _decode(encoded: bytes) -> Type:
    stack: list[Type] = []
    for node in pb.Type.FromString(encoded).nodes:
        stack.append(_decode_node(node, stack))
    if len(stack) != 1:
        raise FormatError("A type is damaged.")
    return stack[0]


_decode_cached = functools.lru_cache(maxsize=1024)(_decode)


def encode_names(names: Iterable[str | None]) -> pb.Names:
    return pb.Names(names=[name or "" for name in names])


def decode_names(message: pb.Names) -> tuple[str | None, ...]:
    return tuple(name or None for name in message.names)


def decode_placement(number: pb.Placement) -> Placement:
    if number not in _PLACEMENTS:
        raise FormatError("A placement is damaged.")
    return _PLACEMENTS[number]


def _postfix(type_: Type) -> Iterator[pb.TypeNode]:
    for child in type_.children:
        yield from _postfix(child)
    node = pb.TypeNode
    match type_:
        case TensorType(dtype, shape):
            dims = [-1 if dim is None else dim for dim in shape or ()]
            tensor = node.Tensor(dtype=dtypes.name_of(dtype), dims=dims, unknown_rank=shape is None)
            yield node(tensor=tensor)
        case StructType():
            yield node(struct=encode_names(type_.names))
        case SequenceType():
            yield node(sequence=node.Plain())
        case FunctionType():
            yield node(function=node.Function(has_parameter=type_.parameter is not None))
        case FederatedType():
            federated = node.Federated(placement=type_.placement.name, all_equal=type_.all_equal)
            yield node(federated=federated)
        case AbstractType():
            yield node(abstract=type_.label)
        case PlacementType():
            yield node(placement=node.Plain())


def _decode_node(node: pb.TypeNode, stack: list[Type]) -> Type:
    def pop(count: int) -> list[Type]:
        if count > len(stack):
            raise FormatError("A type is damaged.")
        return [stack.pop() for _ in range(count)][::-1]

    match node.WhichOneof("kind"):
        case "tensor":
            dims = [None if dim == -1 else dim for dim in node.tensor.dims]
            return TensorType(node.tensor.dtype, None if node.tensor.unknown_rank else dims)
        case "struct":
            names = decode_names(node.struct)
            return StructType(zip(names, pop(len(names)), strict=True))
        case "sequence":
            return SequenceType(*pop(1))
        case "function":
            if node.function.has_parameter:
                return FunctionType(*pop(2))
            return FunctionType(None, *pop(1))
        case "federated":
            placement = decode_placement(node.federated.placement)
            return FederatedType(pop(1)[0], placement, node.federated.all_equal)
        case "abstract":
            return AbstractType(node.abstract)
        case "placement":
            return PlacementType()
    raise FormatError("A type is damaged.")
