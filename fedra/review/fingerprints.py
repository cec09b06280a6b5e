"""A digest of what a function does, which stays the same when only its names change."""

import functools

from fedra.ir.leaf import Leaf
from fedra.ir.operators import Names
from fedra.ir.program import Equation, Function, Program, functions_in
from fedra.review import leaves
from fedra.types import FederatedType, StructType, TensorType, Type
from fedra.values.digests import digest_of
from fedra.values.value import Value


def fingerprint(root: Function) -> str:
    known: dict[str, str] = {}

    @functools.cache
    def of_type(type_: Type) -> str:
        """A program refers to the elements of a struct by position, so their names do nothing."""
        if isinstance(type_, TensorType) or not (type_.children or isinstance(type_, StructType)):
            return str(type_)
        place = f"{type_.placement} {type_.all_equal}" if isinstance(type_, FederatedType) else ""
        return digest_of(type(type_).__name__, place, *map(of_type, type_.children))

    def of_attribute(equation: Equation) -> str:
        match equation.attribute:
            case Leaf() | Program() as function:
                return known[function.digest]
            case Value() as value:
                return digest_of(of_type(value.type_signature), *value.pack())
            case Type() as type_:
                return of_type(type_)
            case Names():
                return ""
        return equation.attribute_key

    for function in functions_in(root):
        if isinstance(function, Leaf):
            payload = leaves.nameless_payload(function)
            found = digest_of(of_type(function.type_signature), function.format, payload)
        else:
            steps = (f"{x.operator} {of_attribute(x)} {x.operands}" for x in function.equations)
            found = digest_of(str(function.result), *steps)
        known[function.digest] = found
    return known[root.digest]
