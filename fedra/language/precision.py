"""Gives the floats in a traced value the precision that a type asks for, on the driver."""

from typing import Any

from fedra.errors import TypeCheckError
from fedra.language import front_ends, leaves, operands
from fedra.language.arguments import Arguments
from fedra.language.tracing import Traced
from fedra.types import TensorType, Type, dtypes


def in_precision_of(wanted: Type, value: Traced, where: str) -> Traced:
    """Converts floats to other floats. Any other difference from the type is an error."""
    found = value.type_signature
    if wanted.is_assignable_from(found):
        return value

    def to_declared_precision(value: Any) -> Any:
        return leaves.nested(wanted, leaves.flattened(value, wanted, where, converted))

    def converted(x: Any, type_: TensorType, where: str) -> Any:
        if isinstance(actual := getattr(x, "type_signature", None), TensorType):
            if type_.is_assignable_from(actual):
                return x
            are_floats = dtypes.is_floating(actual.dtype) and dtypes.is_floating(type_.dtype)
            if are_floats and type_.admits_shape(actual.shape):
                return x.astype(type_.dtype)
        raise TypeCheckError(f"{where} should be {type_}, but is {actual or 'a struct'}.")

    trace = front_ends.tracer_of(front_ends.ARRAYS)
    return operands.call_closure(trace(to_declared_precision, Arguments.of_parameter(found)), value)
