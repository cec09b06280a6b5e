"""The values that a TFF expression evaluates to, while the driver traces it into a program.

TFF's functions can return functions, and Fedra's cannot. So functions, and the structs that may
hold them, stay Python objects, and become equations only where an operator needs them.
"""

from __future__ import annotations

from collections.abc import Callable

import attrs

from fedra.compat.saved.messages import damaged
from fedra.errors import FormatError
from fedra.ir.leaf import Leaf
from fedra.language.arguments import Arguments
from fedra.language.operands import conform, trace_program
from fedra.language.tracing import Closure, Trace, Traced, require_trace
from fedra.types import FunctionType, Placement, StructType, Type


@attrs.frozen(eq=False)
class Struct:
    """A struct whose elements are not in the trace yet, and may be functions."""

    names: tuple[str | None, ...]
    elements: tuple[Operand, ...]


@attrs.frozen(eq=False)
class Inlined:
    """A function that is inlined at each call.

    Its `body` takes the argument, if there is one, and adds equations to the open trace.
    """

    name: str
    type_signature: FunctionType
    body: Callable[..., Operand]


Operand = Traced | Struct | Inlined | Leaf | Placement


def open_trace() -> Trace:
    return require_trace("load_tff")


def elements_of(operand: Operand) -> tuple[Operand, ...]:
    if isinstance(operand, Struct):
        return operand.elements
    if isinstance(operand, Traced) and isinstance(operand.type_signature, StructType):
        return tuple(operand)
    raise damaged("it takes apart something that is not a struct")


def call(function: Operand, *argument: Operand) -> Operand:
    """Applies a function to one argument, or to none."""
    signature = None if isinstance(function, Struct | Placement) else function.type_signature
    if not isinstance(signature, FunctionType) or bool(argument) != bool(signature.parameter):
        raise damaged("a call does not fit its function")
    if not isinstance(function, Inlined):
        return open_trace().emit("call", traced(function), *map(traced, argument))
    given = [_conformed(x, signature.children[0], "An argument") for x in argument]
    return _conformed(function.body(*given), signature.result, f"The result of {function.name}")


def traced(operand: Operand) -> Traced:
    """Converts an operand to a variable of the open trace."""
    trace = open_trace()
    match operand:
        case Traced():
            return trace.adopt(operand)
        case Struct():
            return trace.struct(operand.names, [traced(element) for element in operand.elements])
        case Leaf():
            return trace.emit("function", attribute=operand)
        case Inlined():
            return trace.function(program_of(operand, is_local=True))
    raise FormatError(
        f"It has {operand} as a value. In Fedra a placement is only part of a type, "
        "so save a computation that does not return it."
    )


def program_of(function: Inlined, *, is_local: bool) -> Closure:
    return trace_program(
        lambda *argument: traced(call(function, *argument)),
        Arguments.of_parameter(function.type_signature.parameter),
        function.name,
        is_local=is_local,
    )


def _conformed(operand: Operand, type_: Type, where: str) -> Operand:
    """The operand with the names, shapes and placements that TFF declared for it."""
    if isinstance(operand, Struct) and isinstance(type_, StructType):
        if len(operand.elements) != len(type_.children):
            raise damaged(f"a struct of {len(operand.elements)} elements stands for {type_}")
        pairs = zip(operand.elements, type_.children, strict=True)
        return Struct(type_.names, tuple(_conformed(x, child, where) for x, child in pairs))
    if isinstance(type_, FunctionType) or isinstance(operand, Placement):
        return operand  # It is checked where it is used.
    return conform(open_trace(), traced(operand), type_, where)
