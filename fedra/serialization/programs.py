"""Converts leaves and programs to and from protobuf, for files and for sending to workers.

Decoding a program type-checks it, so a worker need not trust the driver's checks.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fedra.errors import FormatError
from fedra.ir import operators
from fedra.ir.leaf import Leaf
from fedra.ir.program import Equation, Function, Program, functions_in
from fedra.serialization import stored_pb2 as pb
from fedra.serialization import types
from fedra.serialization.buffers import Buffers
from fedra.serialization.values import decode_value, encode_value
from fedra.types import FunctionType, Placement, Type
from fedra.values.value import Value


def encode_definition(root: Function, buffers: Buffers) -> pb.Definition:
    """Encodes a function with all those that it uses, each of them once."""
    functions = functions_in(root)
    numbers = {function.digest: number for number, function in enumerate(functions)}
    return pb.Definition(functions=[_encode_function(f, numbers, buffers) for f in functions])


def decode_definition(message: pb.Definition, buffers: Buffers) -> Function:
    functions: list[Function] = []
    for function in message.functions:
        functions.append(_decode_function(function, functions, buffers))
    if not functions or (isinstance(functions[-1], Program) and functions[-1].capture_types):
        raise FormatError("A computation is damaged: it is incomplete.")
    return functions[-1]


def _encode_function(
    function: Function, numbers: Mapping[str, int], buffers: Buffers
) -> pb.Function:
    if isinstance(function, Leaf):
        leaf = pb.Leaf(
            type=types.encode_type(function.type_signature),
            format=function.format,
            payload_buffer=buffers.add(function.payload),
        )
        return pb.Function(name=function.name, leaf=leaf)
    equations = [
        pb.Equation(
            operator=e.operator,
            operands=e.operands,
            **_encode_attribute(e.attribute, numbers, buffers),
        )
        for e in function.equations
    ]
    program = pb.Program(equations=equations, result=function.result)
    return pb.Function(name=function.name, program=program)


def _encode_attribute(
    attribute: Any, numbers: Mapping[str, int], buffers: Buffers
) -> dict[str, Any]:
    """The field of `pb.Equation` that holds the attribute. `numbers` maps digests to positions."""
    match attribute:
        case Type():
            return {"type": types.encode_type(attribute)}
        case Value():
            return {"value": encode_value(attribute, buffers)}
        case Leaf() | Program():
            return {"function": numbers[attribute.digest]}
        case operators.Names():
            return {"names": types.encode_names(attribute.names)}
        case int():
            return {"index": attribute}
        case Placement():
            return {"placement": attribute.name}
    return {}


def _decode_function(
    message: pb.Function, earlier: Sequence[Function], buffers: Buffers
) -> Function:
    if message.HasField("leaf"):
        signature = types.decode_type(message.leaf.type)
        if not isinstance(signature, FunctionType):
            raise FormatError("A leaf is damaged: its type is not a function.")
        payload = bytes(buffers.take(message.leaf.payload_buffer))
        return Leaf(message.name, signature, message.leaf.format, payload)
    equations: list[Equation] = []
    for stored in message.program.equations:
        attribute = _decode_attribute(stored, earlier, buffers)
        equations.append(operators.equation(stored.operator, attribute, stored.operands, equations))
    return Program(message.name, equations, message.program.result)


def _decode_attribute(message: pb.Equation, functions: Sequence[Function], buffers: Buffers) -> Any:
    match message.WhichOneof("attribute"):
        case "type":
            return types.decode_type(message.type)
        case "value":
            return decode_value(message.value, buffers)
        case "function":
            if message.function >= len(functions):
                raise FormatError("A program is damaged: it uses a function that is not there.")
            return functions[message.function]
        case "names":
            return operators.Names(types.decode_names(message.names))
        case "index":
            return message.index
        case "placement":
            return types.decode_placement(message.placement)
    return None
