"""The federated and sequence operators, as users call them while the driver traces a computation.

Wherever an operator takes a placed value, a tuple or dict of placed values is zipped first.
Wherever it takes a function, that may be a computation or a plain Python function, and may use
values of the enclosing computation.
"""

from typing import Any

import attrs

from fedra.ir import requirements
from fedra.ir.operators import CYCLE, KEY
from fedra.language import operands
from fedra.language.arguments import Arguments
from fedra.language.operands import declared_parameter, to_function, to_placed, to_traced
from fedra.language.tracing import Closure, Trace, Traced, require_trace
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
    containers,
)
from fedra.types.core import as_placement
from fedra.types.relations import common_supertype, member_of

__all__ = [
    "federated_aggregate",
    "federated_broadcast",
    "federated_eval",
    "federated_map",
    "federated_max",
    "federated_mean",
    "federated_min",
    "federated_secure_sum",
    "federated_secure_sum_bitwidth",
    "federated_select",
    "federated_sum",
    "federated_value",
    "federated_zip",
    "sequence_map",
    "sequence_reduce",
    "sequence_sum",
]


def federated_value(value: Any, placement: Placement) -> Traced:
    """Places an unplaced value: `T -> T@placement`."""
    trace = require_trace("federated_value")
    return trace.emit("federated_value", to_traced(trace, value), attribute=as_placement(placement))


def federated_eval(fn: Any, placement: Placement) -> Traced:
    """Calls a function of no arguments at the server, or once at each client."""
    return _apply_at(require_trace("federated_eval"), as_placement(placement), fn, None)


def federated_broadcast(value: Any) -> Traced:
    """Sends the server's value to every client: `T@SERVER -> T@CLIENTS`."""
    trace = require_trace("federated_broadcast")
    return trace.emit("federated_broadcast", to_placed(trace, value, default=SERVER))


def federated_map(fn: Any, arg: Any) -> Traced:
    """Applies a function at each client, or at the server, wherever its argument is."""
    trace = require_trace("federated_map")
    value = to_placed(trace, arg, declared_parameter(fn), where="The argument of federated_map")
    return _apply_at(trace, requirements.one_placement(value.type_signature), fn, value)


def federated_zip(value: Any) -> Traced:
    """Turns a struct of placed values into a placed struct."""
    trace = require_trace("federated_zip")
    if isinstance(value, Traced):
        return trace.emit("federated_zip", value)
    zipped = to_placed(trace, value)
    requirements.one_placement(zipped.type_signature)
    return zipped


def federated_sum(value: Any) -> Traced:
    """Adds up the clients' values: `{T}@CLIENTS -> T@SERVER`.

    Integers add exactly, and a sum that does not fit its dtype is an error. Floats add in double
    precision. The sum over no clients is zero.
    """
    return _aggregation("federated_sum", value)


def federated_mean(value: Any, weight: Any = None) -> Traced:
    """The mean of the clients' floating values, weighted by a number at each client if given.

    A client with weight 0 has no effect, even if its value is NaN. No clients, a total weight of
    zero, and a negative or non-finite weight are errors.
    """
    if weight is None:
        return _aggregation("federated_mean", value)
    return _aggregation("federated_mean", value, weight)


def federated_min(value: Any) -> Traced:
    """The least of the clients' values, entry by entry. There must be a client."""
    return _aggregation("federated_min", value)


def federated_max(value: Any) -> Traced:
    """The greatest of the clients' values, entry by entry. There must be a client."""
    return _aggregation("federated_max", value)


def federated_secure_sum(value: Any, max_input: Any) -> Traced:
    """Adds up integers from 0 to `max_input`, which is one integer or a matching struct.

    Between workers, each one's part is masked, so that the driver sees only the total.
    """
    return _secure_sum("federated_secure_sum", value, max_input)


def federated_secure_sum_bitwidth(value: Any, bitwidth: Any) -> Traced:
    """Adds up integers from 0 to `2**bitwidth - 1`. The sum itself may need more bits."""
    return _secure_sum("federated_secure_sum_bitwidth", value, bitwidth)


def federated_aggregate(value: Any, zero: Any, accumulate: Any, merge: Any, report: Any) -> Traced:
    """A custom aggregation of the clients' values.

    Each group of clients is folded from `zero` with `accumulate(state, value)`. The groups' states
    are combined with `merge(state, state)`, and the result is `report(state)`. The grouping is the
    runtime's choice, so `zero` must be neutral and `merge` associative.
    """
    trace = require_trace("federated_aggregate")
    value = to_placed(trace, value, _declared_element(accumulate, 1))
    member = requirements.member_at(CLIENTS, value.type_signature, "value to aggregate")
    zero = to_traced(trace, zero, _declared_element(accumulate, 0), "The zero")
    accumulate = _fold_step(trace, accumulate, zero.type_signature, member)
    state = requirements.fold_state(
        accumulate.type_signature, zero.type_signature, member, "accumulate"
    )
    merge = to_function(trace, merge, StructType([state, state]))
    report = to_function(trace, report, state)
    return trace.emit("federated_aggregate", value, zero, accumulate, merge, report)


def federated_select(client_keys: Any, max_key: Any, server_val: Any, select_fn: Any) -> Traced:
    """Gives each client the sequence of `select_fn(server_val, key)` for its keys.

    The keys are `{int32[n]}@CLIENTS`, each in `0 <= key < max_key`. The server sees them.
    """
    trace = require_trace("federated_select")
    keys = to_placed(trace, client_keys)
    max_key = to_placed(trace, max_key, KEY, SERVER, "max_key")
    value = to_placed(trace, server_val, _declared_element(select_fn, 0), SERVER)
    member = requirements.member_at(SERVER, value.type_signature, "value to select from")
    select = to_function(trace, select_fn, StructType([member, KEY]))
    return trace.emit("federated_select", keys, max_key, value, select)


def sequence_map(fn: Any, arg: Any) -> Traced:
    """Applies a function to each element of a sequence, which may be placed."""
    trace = require_trace("sequence_map")
    sequence = _to_sequence(trace, arg, declared_parameter(fn))
    if isinstance(sequence.type_signature, FederatedType):

        def map_elements(local: Traced) -> Traced:
            return sequence_map(fn, local)

        return federated_map(map_elements, sequence)
    function = to_function(trace, fn, requirements.element_of(sequence.type_signature))
    return trace.emit("sequence_map", function, sequence)


def sequence_reduce(value: Any, zero: Any, op: Any) -> Traced:
    """Folds a sequence from `zero` with `op(state, element)`.

    If the sequence is placed, the zero is a Python constant or is placed there too.
    """
    trace = require_trace("sequence_reduce")
    state = _declared_element(op, 0)
    sequence = _to_sequence(trace, value, _declared_element(op, 1))
    placed = sequence.type_signature
    if isinstance(placed, FederatedType):
        zero = to_placed(trace, zero, state, placed.placement, "The zero")
        requirements.member_at(placed.placement, zero.type_signature, "zero")

        def reduce_elements(local: Traced, start: Traced) -> Traced:
            return sequence_reduce(local, start, op)

        return federated_map(reduce_elements, (sequence, zero))
    zero = to_traced(trace, zero, state, "The zero")
    element = requirements.element_of(sequence.type_signature)
    step = _fold_step(trace, op, zero.type_signature, element)
    return trace.emit("sequence_reduce", sequence, zero, step)


def sequence_sum(value: Any) -> Traced:
    """Adds up the elements of a sequence, which may be placed, as `federated_sum` would."""
    trace = require_trace("sequence_sum")
    sequence = to_traced(trace, value)
    if isinstance(sequence.type_signature, FederatedType):
        return federated_map(sequence_sum, sequence)
    return trace.emit("sequence_sum", sequence)


def cycled(sequence: Any, count: Any) -> Traced:
    """The first `count` elements of a sequence or of a list of int32, going round as need be."""
    trace = require_trace("A loop over a number of steps")
    elements = _to_sequence(trace, sequence, TensorType("int32"))
    return trace.emit(CYCLE, elements, to_traced(trace, count))


def _to_sequence(trace: Trace, value: Any, element: Type | None) -> Traced:
    return to_traced(trace, value, None if element is None else SequenceType(element))


def _aggregation(name: str, *values: Any) -> Traced:
    trace = require_trace(name)
    return trace.emit(name, *(to_placed(trace, value) for value in values))


def _secure_sum(name: str, value: Any, bound: Any) -> Traced:
    trace = require_trace(name)
    value = to_placed(trace, value)

    def arranged(part: Any, model: Type) -> Traced:
        """The bound, with its fields in the order of the value's."""
        if not isinstance(model, StructType) or containers.fields_of(part) is None:
            return to_traced(trace, part, where="The bound")
        fields = containers.match_fields(part, model, "The bound")
        return trace.struct(model.names, list(map(arranged, fields, model.children)))

    return trace.emit(name, value, arranged(bound, member_of(value.type_signature)))


def _declared_element(function: Any, index: int) -> Type | None:
    """The declared type of the first or second argument of a function that takes a pair."""
    pair = declared_parameter(function)
    return pair.children[index] if isinstance(pair, StructType) and len(pair.names) == 2 else None


def _fold_step(trace: Trace, function: Any, state: Type, element: Type) -> Traced:
    """Traces the step of a fold. If it changes the state's shape, traces it for a wider state."""
    while True:
        step = to_function(trace, function, StructType([state, element]))
        if not isinstance(step.type_signature, FunctionType) or declared_parameter(function):
            return step
        wider = common_supertype(state, step.type_signature.result)
        if wider is None or wider == state:
            return step
        state = wider


def _apply_at(trace: Trace, placement: Placement, function: Any, value: Traced | None) -> Traced:
    """Maps a function over a placed value, or evaluates it at `placement` if there is no value."""
    if isinstance(function, Traced) or not callable(function):
        operand = to_traced(trace, function)
    else:
        member = None if value is None else member_of(value.type_signature)
        closure = operands.to_closure(function, member, placement)
        if any(isinstance(captured.type_signature, FederatedType) for captured in closure.captured):
            return _apply_with_members(trace, closure, value)
        operand = trace.function(closure)
    if value is None:
        return trace.emit("federated_eval", operand, attribute=placement)
    return trace.emit("federated_map", operand, value)


def _apply_with_members(trace: Trace, closure: Closure, value: Traced | None) -> Traced:
    """Maps a function that captures placed values, by zipping those with its argument."""
    placed = [c for c in closure.captured if isinstance(c.type_signature, FederatedType)]
    zipped = to_placed(trace, (placed, () if value is None else value))

    def body(members: Traced, argument: Traced) -> Traced:
        member_for = dict(zip(placed, members, strict=True))
        captured = tuple(member_for.get(c, c) for c in closure.captured)
        return operands.call_closure(attrs.evolve(closure, captured=captured), argument)

    arguments = Arguments.of_types(body, [member_of(zipped.type_signature)])
    wrapper = operands.trace_program(body, arguments, closure.function.name, is_local=True)
    return trace.emit("federated_map", trace.function(wrapper), zipped)
