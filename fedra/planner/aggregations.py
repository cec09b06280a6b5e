"""Lowers the built-in aggregations, such as `federated_sum`, to steps that use accumulators.

It is part of planning, which a driver and a worker each do for themselves.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from fedra.ir.operators import FLOAT32_SUM
from fedra.ir.requirements import bound_positions
from fedra.planner import accumulators
from fedra.planner.accumulators import FLOAT64, UINT64, Accumulator, FloatSum, Lanes, MinOrMax
from fedra.planner.emitter import Emitter
from fedra.planner.exchanges import Addend, Fold
from fedra.planner.steps import Loop, Slot, Slots
from fedra.types import CLIENTS, FederatedType, TensorType, Type
from fedra.types.relations import member_of, tensors_of

Operand = tuple[Type, Slots]

_SUMS = ("federated_sum", FLOAT32_SUM, "federated_secure_sum", "federated_secure_sum_bitwidth")
_SCALAR = TensorType(FLOAT64)
_AT_CLIENTS = FederatedType(_SCALAR, CLIENTS)


def lower(emitter: Emitter, operator: str, operands: Sequence[Operand]) -> Slots:
    """Emits the nodes of one aggregation, and gives the slots of its result."""
    (type_, slots), *others = operands
    if operator == "sequence_sum":
        return _sequence_sum(emitter, type_.children[0], slots[0])
    tensors = tensors_of(type_)
    if operator == "federated_mean":
        return _mean(emitter, tensors, slots, others[0][1] if others else ())
    if operator in ("federated_min", "federated_max"):
        return _min_or_max(emitter, operator, tensors, slots)
    if operator not in _SUMS:
        raise NotImplementedError(f"The planner has no rule that lowers {operator} to steps.")
    if others:  # Only a secure sum has a second operand here, which is its bound.
        slots = _within_bounds(emitter, operator, operands[0], others[0])
    keeps_float32 = operator == FLOAT32_SUM
    sums = _Accumulators(
        emitter, [accumulators.sum_of(tensor, keeps_float32) for tensor in tensors]
    )
    return sums.finish(sums.fold(operator, slots))


class _Accumulators:
    """One accumulator for each tensor of a value, with methods that emit their steps.

    A state is a slot for each lane of each accumulator, in order.
    """

    def __init__(self, emitter: Emitter, members: Sequence[Accumulator]) -> None:
        self._emitter = emitter
        self._members = members
        self._lane_types = [[TensorType(dtype, m.shape) for dtype in m.lanes] for m in members]
        self._result_types = [[member.tensor] for member in members]
        self.types = [type_ for types in self._lane_types for type_ in types]

    def start(self, _: Slots = ()) -> Slots:
        no_inputs = [()] * len(self._members)
        return self._emit(lambda member: member.start(), no_inputs, self._lane_types)

    def add(self, state: Slots, values: Slots, *weight: Slot) -> Slots:
        def kernel(member: Any, *inputs: Any) -> Lanes:
            count = len(member.lanes)
            return member.combine(inputs[:count], member.to_lanes(*inputs[count:]))

        pairs = zip(self._split(state), values, strict=True)
        inputs = [(*lanes, value, *weight) for lanes, value in pairs]
        return self._emit(kernel, inputs, self._lane_types)

    def merge(self, states: Slots) -> Slots:
        def kernel(member: Accumulator, *lanes: Any) -> Lanes:
            return member.combine(lanes[: len(member.lanes)], lanes[len(member.lanes) :])

        left, right = states[: len(self.types)], states[len(self.types) :]
        inputs = [a + b for a, b in zip(self._split(left), self._split(right), strict=True)]
        return self._emit(kernel, inputs, self._lane_types)

    def fold(self, operator: str, values: Slots, *weight: Slot) -> Slots:
        """Emits the aggregation over the clients, and gives the merged state."""
        block = self._emitter.block
        combiners = {member.combiner for member in self._members} or {"sum"}
        first_lanes = itertools.accumulate(map(len, self._lane_types), initial=0)
        addends = [
            Addend(lane, value, weight[0] if weight else None)
            for lane, member, value in zip(first_lanes, self._members, values, strict=False)
            if isinstance(member, FloatSum) and len(member.lanes) == 1
        ]
        fold = Fold(
            operator,
            start=block((), self.start),
            accumulate=block(self.types, lambda state: self.add(state, values, *weight)),
            merge=block(self.types * 2, self.merge),
            outputs=tuple(map(Slot, self.types)),
            combiner=combiners.pop() if len(combiners) == 1 else None,
            addends=tuple(addends),
        )
        return self._emitter.add(fold)

    def finish(self, state: Slots, *divisor: Slot) -> Slots:
        def kernel(member: Any, *inputs: Any) -> Lanes:
            count = len(member.lanes)
            return [member.finish(inputs[:count], *inputs[count:])]

        inputs = [lanes + divisor for lanes in self._split(state)]
        return self._emit(kernel, inputs, self._result_types)

    def _split(self, state: Slots) -> list[Slots]:
        remaining = iter(state)
        return [tuple(itertools.islice(remaining, len(types))) for types in self._lane_types]

    def _emit(
        self, kernel: Callable[..., Lanes], inputs: Sequence[Slots], types: list[list[TensorType]]
    ) -> Slots:
        """Emits a step for each accumulator, which has an entry in `inputs` and in `types`."""
        outputs: list[Slot] = []
        for member, slots, results in zip(self._members, inputs, types, strict=True):
            outputs += self._emitter.compute(functools.partial(kernel, member), slots, results)
        return tuple(outputs)


def _sequence_sum(emitter: Emitter, element: Type, sequence: Slot) -> Slots:
    sums = _Accumulators(emitter, [accumulators.sum_of(tensor) for tensor in tensors_of(element)])
    count = len(sums.types)
    body = emitter.block([*sums.types, *element.atoms], lambda s: sums.add(s[:count], s[count:]))
    loop = Loop(body, sequence, sums.start(), tuple(map(Slot, sums.types)))
    return sums.finish(emitter.add(loop))


def _apply(
    emitter: Emitter, function: Callable[..., Any], inputs: Slots, type_: Type, **fixed: Any
) -> Slot:
    """Emits a step that gives the one result of `function(*inputs, **fixed)`."""
    return emitter.compute(lambda *values: [function(*values, **fixed)], inputs, [type_])[0]


def _total(emitter: Emitter, operator: str, addend: Slot) -> Slot:
    sums = _Accumulators(emitter, [FloatSum(_SCALAR)])
    return sums.finish(sums.fold(operator, (addend,)))[0]


def _count(emitter: Emitter, operator: str) -> Slot:
    """The number of clients, which must not be zero."""
    with emitter.at(_AT_CLIENTS):
        one = _apply(emitter, lambda: FLOAT64.type(1), (), _SCALAR)
    count = _total(emitter, operator, one)
    return _apply(emitter, accumulators.checked_count, (count,), _SCALAR, name=operator)


def _mean(emitter: Emitter, tensors: Sequence[TensorType], values: Slots, weight: Slots) -> Slots:
    divisor = _count(emitter, "federated_mean")
    if weight:
        with emitter.at(_AT_CLIENTS):
            weight = (_apply(emitter, accumulators.checked_weight, weight, _SCALAR),)
        totals = (_total(emitter, "federated_mean", *weight), divisor)
        divisor = _apply(emitter, _total_weight, totals, _SCALAR)
    sums = _Accumulators(emitter, [FloatSum(tensor) for tensor in tensors])
    return sums.finish(sums.fold("federated_mean", values, *weight), divisor)


def _total_weight(total: Any, _count: Any) -> Any:
    """The count is an input only so that its check stays in the program, and comes first."""
    return accumulators.checked_total_weight(total)


def _min_or_max(
    emitter: Emitter, operator: str, tensors: Sequence[TensorType], values: Slots
) -> Slots:
    extremes = _Accumulators(
        emitter, [MinOrMax(tensor, operator == "federated_min") for tensor in tensors]
    )
    results = extremes.finish(extremes.fold(operator, values))
    # The count is an input only so that its check stays in the program.
    inputs = (_count(emitter, operator), *results)
    return emitter.compute(lambda count, *rest: rest, inputs, tensors)


def _within_bounds(emitter: Emitter, operator: str, value: Operand, bound: Operand) -> Slots:
    """The inputs of a secure sum, after each client has checked them against the bound."""
    value_type, values = value
    bound_type, given_bounds = bound
    to_bound = functools.partial(
        accumulators.secure_bound, is_bitwidth=operator.endswith("bitwidth")
    )
    bounds = [_apply(emitter, to_bound, (slot,), TensorType(UINT64)) for slot in given_bounds]
    check = functools.partial(accumulators.checked_secure_input, name=operator)
    positions = bound_positions(bound_type, member_of(value_type))
    tensors = tensors_of(value_type)
    with emitter.at(_AT_CLIENTS):
        return tuple(
            _apply(emitter, check, (slot, bounds[position]), tensor)
            for slot, position, tensor in zip(values, positions, tensors, strict=True)
        )
