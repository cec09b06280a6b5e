"""The checks that typing rules make of their operands, on both driver and worker.

Each raises a `TypeCheckError` that says how to fix the program. A parameter named `what` is what
that error calls the operand.
"""

from collections.abc import Callable, Iterator

import numpy as np

from fedra.errors import TypeCheckError
from fedra.ir.leaf import require_local_data
from fedra.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    TensorType,
    Type,
    dtypes,
)
from fedra.types.relations import require_assignable

# The fix, for where a value is (None if it is unplaced) and where it should be.
_HOW_TO_MOVE = {
    (None, CLIENTS): "Declare a type such as {float32}@CLIENTS, or place it with federated_value.",
    (None, SERVER): "Declare a type such as float32@SERVER, or place it with federated_value.",
    (SERVER, CLIENTS): "Send it there with federated_broadcast.",
    (CLIENTS, SERVER): "Aggregate it first, for example with federated_sum.",
    (SERVER, SERVER): "There is one server: write the type without braces.",
}


def member_at(placement: Placement, type_: Type, what: str) -> Type:
    """The member of a type that must be at `placement`."""
    actual = type_.placement if isinstance(type_, FederatedType) else None
    is_there = isinstance(type_, FederatedType) and (type_.all_equal or type_.is_per_client)
    if actual is placement and is_there:
        return type_.children[0]
    raise TypeCheckError(
        f"The {what} must be at {placement}, but is {type_}. {_HOW_TO_MOVE[actual, placement]}"
    )


def placements_in(type_: Type) -> set[Placement]:
    if isinstance(type_, StructType):
        return set().union(*map(placements_in, type_.children))
    return {type_.placement} if isinstance(type_, FederatedType) else set()


def one_placement(type_: Type) -> Placement:
    """The placement that all the placed parts of a type must share."""
    placements = placements_in(type_)
    if isinstance(type_, FunctionType):
        raise TypeCheckError(f"The value is the computation {type_}. Pass the function first.")
    if not placements:
        raise TypeCheckError(f"The value must be placed, but is {type_}. Use federated_value.")
    if len(placements) > 1:
        raise TypeCheckError(
            f"The parts of {type_} are in different places. "
            "Send those at the server to the clients with federated_broadcast."
        )
    return placements.pop()


def placed_like(template: Type, member: Type) -> Type:
    """`member` with the placement of `template`, if that has one."""
    return template.with_member(member) if isinstance(template, FederatedType) else member


def element_of(type_: Type) -> Type:
    if not isinstance(type_, SequenceType):
        raise TypeCheckError(f"The value must be a sequence, but is {type_}.")
    return type_.element


def tensors(
    type_: Type, accepts: Callable[[np.dtype], bool], kind: str, static: bool = True
) -> None:
    """Requires that all atoms be tensors of an accepted dtype and, if `static`, a known shape."""
    for atom in type_.atoms:
        part = "" if atom is type_ else f", which has {atom}"
        if not (isinstance(atom, TensorType) and accepts(atom.dtype)):
            raise TypeCheckError(f"The value must hold only {kind}, but is {type_}{part}.")
        if static and atom.static_shape is None:
            raise TypeCheckError(
                f"The value must have a known shape, but is {type_}{part}. "
                "Declare the shape, or map a leaf that reduces it or fixes it with tf.ensure_shape."
            )


def application(function: Type, argument: Type | None, what: str) -> Type:
    """The type of the result of applying a function."""
    if not isinstance(function, FunctionType):
        raise TypeCheckError(f"The {what} must be a computation, but is {function}.")
    if function.parameter is None and argument is not None:
        raise TypeCheckError(f"The {what} {function} takes no argument, but gets {argument}.")
    if function.parameter is not None:
        if argument is None:
            raise TypeCheckError(f"The {what} {function} needs an argument, but gets none.")
        require_assignable(function.parameter, argument, f"The argument of the {what}")
    return function.result


def fold_state(step: Type, zero: Type, element: Type, what: str) -> Type:
    """The type of the state of a fold, which must cover both the zero and each result of `step`."""
    require_local_data(zero, "The zero")
    result = application(step, StructType([zero, element]), what)
    application(step, StructType([result, element]), what)
    assert isinstance(step, FunctionType)
    assert step.parameter is not None
    return result if result.is_assignable_from(zero) else step.parameter.children[0]


def bound_positions(bound: Type, value: Type) -> list[int]:
    """For each tensor of a secure sum's value, which tensor of the bound applies to it."""

    def match(bound: Type, value: Type, first: int) -> Iterator[int]:
        if isinstance(bound, TensorType) and dtypes.is_integer(bound.dtype):
            if bound.static_shape is not None and np.prod(bound.static_shape) == 1:
                yield from [first] * len(value.atoms)
                return
        elif (
            isinstance(bound, StructType)
            and isinstance(value, StructType)
            and bound.names == value.names
        ):
            for index, pair in enumerate(zip(bound.children, value.children, strict=True)):
                yield from match(*pair, first + bound.atom_range(index).start)
            return
        raise TypeCheckError(
            f"The bound for {value} must be one unplaced integer, or a matching struct of them, "
            f"but is {bound}."
        )

    return list(match(bound, value, 0))
