"""Compares, combines and transforms types, for the type checks of both driver and worker."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fedra.errors import TypeCheckError
from fedra.types.core import FederatedType, SequenceType, StructType, TensorType, Type


def require_assignable(expected: Type, actual: Type, what: str) -> None:
    """Raises an error that shows both types and their first difference, unless there is none."""
    difference = expected.difference_from(actual)
    if difference is None:
        return
    lines = [f"{what} has the wrong type.", f"expected: {expected}", f"actual:   {actual}"]
    if difference.expected is not expected:
        where = f" at {difference.path}" if difference.path else ""
        lines.append(f"first difference{where}: {difference.actual} is not {difference.expected}")
    raise TypeCheckError("\n  ".join(lines))


def common_supertype(left: Type, right: Type) -> Type | None:
    """The narrowest type that is assignable from both, if there is one."""
    if left.is_assignable_from(right):
        return left
    match left, right:
        case TensorType(), TensorType() if left.dtype == right.dtype:
            if left.shape is None or right.shape is None or len(left.shape) != len(right.shape):
                return TensorType(left.dtype, None)
            dims = zip(left.shape, right.shape, strict=True)
            return TensorType(left.dtype, [a if a == b else None for a, b in dims])
        case StructType(), StructType() if len(left.names) == len(right.names):
            pairs = zip(left.children, right.children, strict=True)
            children = list(filter(None, (common_supertype(a, b) for a, b in pairs)))
            if len(children) < len(left.names):
                return None
            for named in (left, right):
                joined = named.with_children(children)
                if joined.is_assignable_from(left) and joined.is_assignable_from(right):
                    return joined
        case SequenceType(), SequenceType():
            element = common_supertype(left.element, right.element)
            return None if element is None else SequenceType(element)
    return None


def promoted(types: Sequence[Type]) -> Type | None:
    """The type that NumPy's promotion gives, if the types differ only in dtypes. Text wins."""
    first = types[0]
    tensors = [type_ for type_ in types if isinstance(type_, TensorType)]
    if len(tensors) == len(types):
        if len({tensor.shape for tensor in tensors}) > 1:
            return None
        return TensorType(np.result_type(*(tensor.dtype for tensor in tensors)), tensors[0].shape)
    if not isinstance(first, StructType):
        return None
    if not all(isinstance(other, StructType) and other.names == first.names for other in types):
        return None
    children = [promoted(parts) for parts in zip(*(type_.children for type_ in types), strict=True)]
    return None if None in children else first.with_children(filter(None, children))


def member_of(type_: Type) -> Type:
    """The type that one participant has of a placed value. An unplaced type is its own member."""
    return type_.member if isinstance(type_, FederatedType) else type_


def unplaced(type_: Type) -> Type:
    """The same type with each placed part replaced by its member."""
    if isinstance(type_, StructType):
        return type_.with_children(map(unplaced, type_.children))
    return member_of(type_)


def tensors_of(type_: Type) -> tuple[TensorType, ...]:
    """The tensors in a type. It is an error if the type holds anything else."""
    tensors = tuple(atom for atom in type_.atoms if isinstance(atom, TensorType))
    if len(tensors) != len(type_.atoms):
        raise TypeCheckError(f"Only tensors and structs of tensors will do here, not {type_}.")
    return tensors


def map_tensors(function: Callable[[TensorType], Type], type_: Type) -> Type:
    """Replaces each tensor in a struct of tensors."""
    if isinstance(type_, StructType):
        return type_.with_children(map_tensors(function, child) for child in type_.children)
    return function(*tensors_of(type_))


def least_bytes(type_: Type) -> int:
    """A lower bound on the size of one participant's value: that of its tensors of known shape."""
    tensors = (atom for atom in type_.atoms if isinstance(atom, TensorType))
    return sum(
        math.prod(t.static_shape) * t.dtype.itemsize for t in tensors if t.static_shape is not None
    )
