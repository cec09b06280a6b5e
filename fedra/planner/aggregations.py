"""Lowers the built-in aggregations, which are all made of accumulators."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from fedra.ir.operators import FLOAT32_SUM
from fedra.ir.requirements import bound_positions
from fedra.planner import accumulators
from fedra.planner.accumulators import FLOAT64, UINT64, Accumulator, Extreme, FloatSum, Lanes
from fedra.planner.emitter import Emitter
from fedra.planner.exchanges import Addend, Combiner, Fold
from fedra.planner.steps import Arrays, Loop, Slot, Slots
from fedra.types import CLIENTS, FederatedType, TensorType, Type
from fedra.types.relations import member_of, tensors_of

Operand = tuple[Type, Slots]

_EXTREMES: dict[str, Combiner] = {"federated_min": "min", "federated_max": "max"}
_SCALAR = TensorType(FLOAT64)
_AT_CLIENTS = FederatedType(_SCALAR, CLIENTS)


def lower(emitter: Emitter, operator: str, operands: Sequence[Operand]) -> Slots:
    (type_, slots), *others = operands
    if operator == "sequence_sum":
        return _sequence_sum(emitter, type_.children[0], slots[0])
    tensors = tensors_of(type_)
    if operator == "federated_mean":
        return _mean(emitter, tensors, slots, others[0][1] if others else ())
    if operator in _EXTREMES:
        return _extreme(emitter, operator, tensors, slots)
    if others:
        slots = _within_bounds(emitter, operator, operands[0], others[0])
    keeps_float32 = operator == FLOAT32_SUM
    sums = _Tally(emitter, [accumulators.sum_of(tensor, keeps_float32) for tensor in tensors])
    return sums.finish(sums.fold(operator, slots))


class _Tally:
    """Several accumulators side by side. A state is all their lanes."""

    def __init__(self, emitter: Emitter, members: Sequence[Accumulator]) -> None:
        self._emitter = emitter
        self._members = members
        self._lane_types = [[TensorType(dtype, m.shape) for dtype in m.lanes] for m in members]
        self.types = [type_ for types in self._lane_types for type_ in types]

    def start(self, _: Slots = ()) -> Slots:
        return self._each(lambda member, xp: member.start(xp), [()] * len(self._members))

    def add(self, state: Slots, values: Slots, *weight: Slot) -> Slots:
        def kernel(member: Any, xp: Arrays, *inputs: Any) -> Lanes:
            count = len(member.lanes)
            return member.combine(xp, inputs[:count], member.spread(xp, *inputs[count:]))

        pairs = zip(self._split(state), values, strict=True)
        return self._each(kernel, [(*lanes, value, *weight) for lanes, value in pairs])

    def merge(self, states: Slots) -> Slots:
        def kernel(member: Accumulator, xp: Arrays, *lanes: Any) -> Lanes:
            return member.combine(xp, lanes[: len(member.lanes)], lanes[len(member.lanes) :])

        left, right = states[: len(self.types)], states[len(self.types) :]
        return self._each(
            kernel, [a + b for a, b in zip(self._split(left), self._split(right), strict=True)]
        )

    def fold(self, operator: str, values: Slots, *weight: Slot) -> Slots:
        block = self._emitter.block
        is_extreme = any(isinstance(member, Extreme) for member in self._members)
        firsts = itertools.accumulate(map(len, self._lane_types), initial=0)
        fold = Fold(
            operator,
            start=block((), self.start),
            accumulate=block(self.types, lambda state: self.add(state, values, *weight)),
            merge=block(self.types * 2, self.merge),
            outputs=tuple(map(Slot, self.types)),
            combiner=_EXTREMES[operator] if is_extreme else "sum",
            addends=tuple(
                Addend(lane, value, next(iter(weight), None))
                for lane, member, value in zip(firsts, self._members, values, strict=False)
                if isinstance(member, FloatSum) and len(member.lanes) == 1
            ),
        )
        return self._emitter.add(fold)

    def finish(self, state: Slots, *divisor: Slot) -> Slots:
        def kernel(member: Any, xp: Arrays, *inputs: Any) -> Lanes:
            count = len(member.lanes)
            return [member.finish(xp, inputs[:count], *inputs[count:])]

        return tuple(
            self._emitter.compute(
                functools.partial(kernel, member), lanes + divisor, [member.tensor]
            )[0]
            for member, lanes in zip(self._members, self._split(state), strict=True)
        )

    def _split(self, state: Slots) -> list[Slots]:
        remaining = iter(state)
        return [tuple(itertools.islice(remaining, len(types))) for types in self._lane_types]

    def _each(self, kernel: Callable[..., Lanes], inputs: Sequence[Slots]) -> Slots:
        return tuple(
            slot
            for member, slots, types in zip(self._members, inputs, self._lane_types, strict=True)
            for slot in self._emitter.compute(functools.partial(kernel, member), slots, types)
        )


def _sequence_sum(emitter: Emitter, element: Type, sequence: Slot) -> Slots:
    sums = _Tally(emitter, [accumulators.sum_of(tensor) for tensor in tensors_of(element)])
    count = len(sums.types)
    body = emitter.block([*sums.types, *element.atoms], lambda s: sums.add(s[:count], s[count:]))
    return sums.finish(
        emitter.add(Loop(body, sequence, sums.start(), tuple(map(Slot, sums.types))))
    )


def _apply(
    emitter: Emitter, function: Callable[..., Any], inputs: Slots, type_: Type, **fixed: Any
) -> Slot:
    return emitter.compute(lambda xp, *values: [function(xp, *values, **fixed)], inputs, [type_])[0]


def _total(emitter: Emitter, operator: str, addend: Slot) -> Slot:
    sums = _Tally(emitter, [FloatSum(_SCALAR)])
    return sums.finish(sums.fold(operator, (addend,)))[0]


def _count(emitter: Emitter, operator: str) -> Slot:
    """The number of clients, which must not be zero."""
    with emitter.at(_AT_CLIENTS):
        one = _apply(emitter, lambda xp: xp.full((), 1, FLOAT64), (), _SCALAR)
    return _apply(
        emitter,
        accumulators.checked_count,
        (_total(emitter, operator, one),),
        _SCALAR,
        name=operator,
    )


def _mean(emitter: Emitter, tensors: Sequence[TensorType], values: Slots, weight: Slots) -> Slots:
    divisor = _count(emitter, "federated_mean")
    if weight:
        with emitter.at(_AT_CLIENTS):
            weight = (_apply(emitter, accumulators.checked_weight, weight, _SCALAR),)
        totals = (_total(emitter, "federated_mean", *weight), divisor)
        divisor = _apply(
            emitter,
            lambda xp, total, _: accumulators.checked_total_weight(xp, total),
            totals,
            _SCALAR,
        )
    sums = _Tally(emitter, [FloatSum(tensor) for tensor in tensors])
    return sums.finish(sums.fold("federated_mean", values, *weight), divisor)


def _extreme(
    emitter: Emitter, operator: str, tensors: Sequence[TensorType], values: Slots
) -> Slots:
    extremes = _Tally(emitter, [Extreme(tensor, operator == "federated_min") for tensor in tensors])
    results = extremes.finish(extremes.fold(operator, values))
    # Reading the count keeps its check in the program.
    return emitter.compute(
        lambda xp, count, *rest: rest, (_count(emitter, operator), *results), tensors
    )


def _within_bounds(emitter: Emitter, operator: str, value: Operand, bound: Operand) -> Slots:
    (value_type, values), (bound_type, given) = value, bound
    is_bitwidth = operator.endswith("bitwidth")
    bounds = [
        _apply(
            emitter,
            accumulators.secure_bound,
            (slot,),
            TensorType(UINT64),
            dtype=tensor.dtype,
            is_bitwidth=is_bitwidth,
        )
        for slot, tensor in zip(given, tensors_of(bound_type), strict=True)
    ]
    positions = bound_positions(bound_type, member_of(value_type))
    with emitter.at(_AT_CLIENTS):
        return tuple(
            _apply(
                emitter,
                accumulators.checked_secure_input,
                (slot, bounds[position]),
                tensor,
                dtype=tensor.dtype,
                name=operator,
            )
            for slot, position, tensor in zip(
                values, positions, tensors_of(value_type), strict=True
            )
        )
