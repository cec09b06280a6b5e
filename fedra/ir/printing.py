"""Prints a program as a listing, for a user on the driver or a site's operator to review."""

import numpy as np

from fedra.ir.leaf import Leaf
from fedra.ir.operators import Names
from fedra.ir.program import Equation, Function, Program, functions_in
from fedra.types import StructType, TensorType
from fedra.types.relations import member_of
from fedra.values.reading import to_python
from fedra.values.value import Value

_MAX_ENTRIES_SHOWN = 8


def describe(root: Function) -> str:
    """The listing of a function, then those of the functions that it uses."""
    return "\n\n".join(map(_definition, reversed(functions_in(root))))


def label_of(function: Function) -> str:
    # A name may come from an untrusted file, so it must not send control codes to a terminal.
    name = function.name if function.name.isprintable() else ascii(function.name)
    return f"{name}#{function.digest[:8]}"


def _definition(function: Function) -> str:
    if isinstance(function, Leaf):
        size = f"{function.format!r}, {len(function.payload):,} bytes"
        return f"leaf {label_of(function)}: {function.type_signature}\n  {size}"
    lines = [
        f"v{number}: {equation.type} = {_expression(equation, function)}"
        for number, equation in enumerate(function.equations)
    ]
    heading = f"program {label_of(function)}: {function.type_signature}"
    return "\n  ".join([heading, *lines, f"return v{function.result}"])


def _expression(equation: Equation, program: Program) -> str:
    operands = [f"v{number}" for number in equation.operands]
    match equation.attribute:
        case Leaf() | Program() as function:
            return label_of(function) + (f" capturing {', '.join(operands)}" if operands else "")
        case Value() as value:
            return f"constant {_constant(value)}"
        case Names(names=names):
            fields = (f"{n}={v}" if n else v for n, v in zip(names, operands, strict=True))
            return f"<{', '.join(fields)}>"
        case int() as index:
            struct = member_of(program.equations[equation.operands[0]].type)
            assert isinstance(struct, StructType)
            return operands[0] + struct.step(index)
    return f"{equation.operator}({', '.join(operands)})" if operands else equation.operator


def _constant(value: Value) -> str:
    type_ = value.type_signature
    if isinstance(type_, TensorType) and value.parts[0].size <= _MAX_ENTRIES_SHOWN:
        tensor = to_python(value)
        if isinstance(tensor, bytes):
            return f"{tensor!r:.80}"
        return f"{np.asarray(tensor).tolist()!r:.200}"
    return f"#{value.digest[:8]}"
