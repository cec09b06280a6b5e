"""The table of operators. Each is defined once, by the rule that gives the type of its result.

The driver applies the rules while it traces, and a worker applies them again to a program that it
receives. `fedra.planner.lowering` says how each operator runs.
"""

import inspect
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, TypeVar

import attrs
import numpy as np

from fedra.errors import TypeCheckError
from fedra.ir import requirements as need
from fedra.ir.leaf import Leaf, require_local_data
from fedra.ir.program import Equation, Function, Program
from fedra.types import (
    CLIENTS,
    SERVER,
    AbstractType,
    FederatedType,
    Placement,
    PlacementType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    dtypes,
)
from fedra.types.relations import map_tensors, member_of, require_assignable
from fedra.values.value import Value

Rule = TypeVar("Rule", bound=Callable[..., Type])
# The type of one key of a `federated_select`.
KEY = TensorType("int32")
# A `federated_sum` that adds float32 tensors in float32, in half the memory and half the traffic.
FLOAT32_SUM = "federated_float32_sum"
# From this size up, a model is summed that way, and Fedra spends a little time to save memory.
LARGE_MODEL_BYTES = 2**24
# The operator behind a trainer's `steps`. Users do not call it themselves.
CYCLE = "sequence_cycle"


@attrs.frozen
class Names:
    """The attribute of a `struct` equation: the names of the elements, and a Python container.

    The container is not saved with the program.
    """

    names: tuple[str | None, ...]
    container: type | None = None

    def __str__(self) -> str:
        return ",".join(name or "" for name in self.names)


@attrs.frozen
class Operator:
    """One row of the table of operators.

    Attributes:
        rule: Gives the type of the result. It takes the equation's attribute, if the operator has
            one, and then the types of the operands.
        attribute: The class that the equation's attribute must have.
        signature: That of `rule`, to check the number of operands against.
    """

    rule: Callable[..., Type]
    attribute: Any
    signature: inspect.Signature


OPERATORS: dict[str, Operator] = {}


def equation(
    operator: str, attribute: Any, operands: Sequence[int], earlier: Sequence[Equation]
) -> Equation:
    """Type-checks and makes an equation. All are made here, so that every program is well typed."""
    row = OPERATORS.get(operator)
    if row is None:
        raise TypeCheckError(f"There is no operator {operator!r}.")
    if not all(0 <= operand < len(earlier) for operand in operands):
        raise TypeCheckError(f"An operand of {operator} is not defined.")
    arguments = [earlier[operand].type for operand in operands]
    if attribute is not None:
        arguments.insert(0, attribute)
    try:
        row.signature.bind(*arguments)
    except TypeError:
        raise TypeCheckError(f"{operator} cannot take {len(operands)} operands.") from None
    if not isinstance(attribute, row.attribute):
        raise TypeCheckError(f"{operator} cannot take {attribute!r:.80}.")
    try:
        return Equation(operator, attribute, tuple(operands), row.rule(*arguments))
    except TypeCheckError as error:
        raise TypeCheckError(f"{operator}: {error.message}") from None


def _defines(*names: str, attribute: Any = NoneType) -> Callable[[Rule], Rule]:
    """A decorator that adds a typing rule to the table, for the operators with these names."""

    def register(rule: Rule) -> Rule:
        OPERATORS.update(dict.fromkeys(names, Operator(rule, attribute, inspect.signature(rule))))
        return rule

    return register


@_defines("parameter", "capture", attribute=Type)
def _input(declared: Type) -> Type:
    if declared.contains(AbstractType, PlacementType):
        raise TypeCheckError(
            f"No value has the type {declared}. For a computation that takes any type, "
            "declare none: it is then traced for each type of argument."
        )
    return declared


@_defines("constant", attribute=Value)
def _constant(value: Value) -> Type:
    require_local_data(value.type_signature, "A constant")
    return value.type_signature


@_defines("function", attribute=Leaf | Program)
def _function(function: Function, *captured: Type) -> Type:
    expected = function.capture_types if isinstance(function, Program) else ()
    require_assignable(StructType(expected), StructType(captured), f"What {function.name} captures")
    return function.type_signature


@_defines("call")
def _call(function: Type, argument: Type | None = None) -> Type:
    return need.application(function, argument, "function")


@_defines("cast", attribute=Type)
def _cast(target: Type, value: Type) -> Type:
    require_assignable(target, value, "The value")
    return target


@_defines("struct", attribute=Names)
def _struct(names: Names, *elements: Type) -> Type:
    if len(names.names) != len(elements):
        raise TypeCheckError("Each element needs one name, or None.")
    return StructType(zip(names.names, elements, strict=True), container=names.container)


@_defines("select", attribute=int)
def _select(index: int, value: Type) -> Type:
    struct = member_of(value)
    if not isinstance(struct, StructType) or not 0 <= index < len(struct.children):
        raise TypeCheckError(f"{value} has no element {index}.")
    return need.placed_like(value, struct.children[index])


@_defines("add", "subtract", "multiply")
def _arithmetic(left: Type, right: Type) -> Type:
    placed = [type_ for type_ in (left, right) if isinstance(type_, FederatedType)]
    if len(placed) == 1 or len({type_.placement for type_ in placed}) > 1:
        raise TypeCheckError(
            f"{left} and {right} are in different places. Bring them together with "
            "federated_value, federated_broadcast or an aggregation."
        )
    members = member_of(left), member_of(right)
    for member in members:
        need.tensors(member, dtypes.is_numeric, "numbers", static=False)
    for full, other in (members, members[::-1]):
        # A Python number is traced as a scalar for each tensor, and applies to every entry.
        scalars = map_tensors(lambda tensor: TensorType(tensor.dtype), full)
        if other.is_equivalent_to(full) or other == scalars:
            # The result is the same at all participants only if both operands are.
            most_varied = min(placed, key=lambda type_: type_.all_equal, default=full)
            return need.placed_like(most_varied, full)
    raise TypeCheckError(f"The operands must have equivalent types, but are {left} and {right}.")


@_defines("divide")
def _divide(left: Type, right: Type) -> Type:
    operand = _arithmetic(left, right)
    return need.placed_like(operand, map_tensors(_quotient_type, member_of(operand)))


def _quotient_type(tensor: TensorType) -> TensorType:
    """Dividing integers gives floats, as it does in a TensorFlow leaf."""
    if not dtypes.is_integer(tensor.dtype):
        return tensor
    return TensorType("float32" if tensor.dtype.itemsize <= 2 else "float64", tensor.shape)


@_defines("federated_value", attribute=Placement)
def _federated_value(placement: Placement, value: Type) -> Type:
    return FederatedType(value, placement, all_equal=True)


@_defines("federated_eval", attribute=Placement)
def _federated_eval(placement: Placement, function: Type) -> Type:
    return FederatedType(need.application(function, None, "function"), placement)


@_defines("federated_broadcast")
def _federated_broadcast(value: Type) -> Type:
    return FederatedType(need.member_at(SERVER, value, "value"), CLIENTS, all_equal=True)


@_defines("federated_map")
def _federated_map(function: Type, value: Type) -> Type:
    placement = need.one_placement(value)
    member = need.member_at(placement, value, "value")
    return FederatedType(need.application(function, member, "function"), placement)


@_defines("federated_map_all_equal")
def _federated_map_all_equal(function: Type, value: Type) -> Type:
    """Only programs from TensorFlow Federated use it. The function runs once for all clients."""
    member = need.member_at(CLIENTS, value, "value")
    require_assignable(FederatedType(member, CLIENTS, all_equal=True), value, "The value")
    return FederatedType(need.application(function, member, "function"), CLIENTS, all_equal=True)


@_defines("federated_zip")
def _federated_zip(value: Type) -> Type:
    placement = need.one_placement(value)

    def members(type_: Type) -> Type:
        if isinstance(type_, StructType):
            return type_.with_children(map(members, type_.children))
        return need.member_at(placement, type_, "element")

    if not isinstance(value, StructType):
        raise TypeCheckError(f"The value must be a struct of placed values, but is {value}.")
    return FederatedType(members(value), placement)


def _aggregate_of(value: Type, accepts: Callable[[np.dtype], bool], kind: str) -> FederatedType:
    member = need.member_at(CLIENTS, value, "value")
    need.tensors(member, accepts, kind)
    return FederatedType(member, SERVER)


@_defines("federated_sum", FLOAT32_SUM)
def _federated_sum(value: Type) -> Type:
    return _aggregate_of(value, dtypes.is_numeric, "numbers")


@_defines("federated_min", "federated_max")
def _federated_extreme(value: Type) -> Type:
    return _aggregate_of(value, dtypes.is_real, "real numbers")


@_defines("federated_mean")
def _federated_mean(value: Type, weight: Type | None = None) -> Type:
    if weight is not None:
        scalar = need.member_at(CLIENTS, weight, "weight")
        if (
            not isinstance(scalar, TensorType)
            or scalar.shape != ()
            or not dtypes.is_real(scalar.dtype)
        ):
            raise TypeCheckError(f"The weight must be one real number, but is {weight}.")
    return _aggregate_of(value, dtypes.is_inexact, "floating or complex numbers")


@_defines("federated_secure_sum", "federated_secure_sum_bitwidth")
def _federated_secure_sum(value: Type, bound: Type) -> Type:
    result = _aggregate_of(value, dtypes.is_integer, "integers")
    need.bound_positions(bound, result.member)
    return result


@_defines("federated_aggregate")
def _federated_aggregate(
    value: Type, zero: Type, accumulate: Type, merge: Type, report: Type
) -> Type:
    state = need.fold_state(accumulate, zero, need.member_at(CLIENTS, value, "value"), "accumulate")
    merged = need.application(merge, StructType([state, state]), "merge")
    require_assignable(state, merged, "The result of merge")
    return FederatedType(need.application(report, state, "report"), SERVER)


@_defines("federated_select")
def _federated_select(keys: Type, max_key: Type, value: Type, select: Type) -> Type:
    vector = need.member_at(CLIENTS, keys, "keys")
    is_vector = isinstance(vector, TensorType) and len(vector.static_shape or ()) == 1
    if not (is_vector and TensorType("int32", None).is_assignable_from(vector)):
        raise TypeCheckError(
            f"The keys must be int32 vectors of a known length, such as {{int32[4]}}@CLIENTS, "
            f"but are {keys}."
        )
    require_assignable(FederatedType(KEY, SERVER), max_key, "max_key")
    argument = StructType([need.member_at(SERVER, value, "server value"), KEY])
    return FederatedType(SequenceType(need.application(select, argument, "select_fn")), CLIENTS)


@_defines("sequence_map")
def _sequence_map(function: Type, sequence: Type) -> Type:
    return SequenceType(need.application(function, need.element_of(sequence), "function"))


@_defines("sequence_reduce")
def _sequence_reduce(sequence: Type, zero: Type, step: Type) -> Type:
    return need.fold_state(step, zero, need.element_of(sequence), "op")


@_defines(CYCLE)
def _sequence_cycle(sequence: Type, count: Type) -> Type:
    """The first `count` elements, going round again as need be. An empty sequence stays empty."""
    require_assignable(TensorType("int32"), count, "The count")
    return SequenceType(need.element_of(sequence))


@_defines("sequence_sum")
def _sequence_sum(sequence: Type) -> Type:
    need.tensors(need.element_of(sequence), dtypes.is_numeric, "numbers")
    return need.element_of(sequence)
