"""Lowers a program to steps on slots. Functions are inlined; structs and placements vanish."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from fedra.errors import TypeCheckError
from fedra.ir.leaf import Leaf
from fedra.ir.operators import KEY, quotient_dtype
from fedra.ir.program import Equation, Function, Program
from fedra.ir.requirements import fold_state
from fedra.planner import accumulators, aggregations
from fedra.planner.emitter import Emitter
from fedra.planner.exchanges import Bundle, Fetch, Fold, Node, Scatter
from fedra.planner.steps import Apply, Arrays, Constant, Loop, Slot, Slots, slots_for
from fedra.types import CLIENTS, FederatedType, FunctionType, StructType, TensorType, Type
from fedra.types.relations import member_of
from fedra.values.value import part_types

_ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}


@attrs.frozen
class Lowered:
    """A program as nodes in order. There is a parameter or a result for each part of a value."""

    parameters: tuple[Slot | Bundle, ...]
    nodes: Sequence[Node]
    results: Slots


@attrs.frozen
class _Closure:
    """The atom of a function type."""

    function: Function
    captured: Sequence[_Operand]


@attrs.frozen
class _Operand:
    type: Type
    atoms: tuple[Any, ...]


def lower(function: Function) -> Lowered:
    signature = function.type_signature
    if any(part.contains(FunctionType) for part in signature.children):
        raise TypeCheckError(f"{function.name} takes a computation, so it cannot run by itself.")
    parameters = tuple(
        Bundle(part, slots_for(part)) if isinstance(part, FederatedType) else Slot(part)
        for part in (part_types(signature.parameter) if signature.parameter else ())
    )
    argument = [s for p in parameters for s in (p.slots if isinstance(p, Bundle) else [p])]
    emitter = Emitter()
    atoms = iter(_Lowering(emitter).call(_Closure(function, ()), argument))
    results: list[Slot] = []
    for part in part_types(signature.result):
        slots = tuple(next(atoms) for _ in part.atoms)
        results += (
            emitter.add(Fetch(slots, (Slot(part),))) if isinstance(part, FederatedType) else slots
        )
    return Lowered(parameters, emitter.nodes, tuple(results))


class _Lowering:
    def __init__(self, emitter: Emitter) -> None:
        self._emitter = emitter

    def call(self, closure: _Closure, argument: Sequence[Any]) -> tuple[Any, ...]:
        function = closure.function
        if isinstance(function, Leaf):
            outputs = slots_for(function.type_signature.result)
            return self._emitter.add(Apply(function, tuple(argument), outputs))
        with self._emitter.nested(len(function.equations)):
            return self._inline(function, closure.captured, tuple(argument))

    def _inline(
        self, program: Program, captured: Sequence[_Operand], argument: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        captures = iter(captured)
        variables: list[_Operand] = []
        for equation in program.equations:
            if equation.operator == "parameter":
                atoms = argument
            elif equation.operator == "capture":
                atoms = next(captures).atoms
            else:
                atoms = self._lower(equation, [variables[number] for number in equation.operands])
            variables.append(_Operand(equation.type, atoms))
        return variables[program.result].atoms

    def _lower(self, equation: Equation, operands: Sequence[_Operand]) -> tuple[Any, ...]:
        emitter, result = self._emitter, equation.type
        match equation.operator:
            case "struct" | "cast" | "federated_zip" | "federated_value" | "federated_broadcast":
                return tuple(atom for operand in operands for atom in operand.atoms)
            case "select":
                struct = member_of(operands[0].type)
                assert isinstance(struct, StructType)
                return operands[0].atoms[struct.atom_range(equation.attribute)]
            case "constant":
                return emitter.add(Constant(equation.attribute.parts, slots_for(result)))
            case "function":
                return (_Closure(equation.attribute, operands),)
            case "call" | "federated_map" | "federated_map_all_equal" | "federated_eval":
                argument = operands[1].atoms if len(operands) > 1 else ()
                if equation.operator == "call":
                    return self.call(operands[0].atoms[0], argument)
                with emitter.at(result):
                    return self.call(operands[0].atoms[0], argument)
            case name if name in _ARITHMETIC:
                with emitter.at(result):
                    return self._arithmetic(name, result, *operands)
            case "sequence_map":
                function, sequence = operands
                body = emitter.block(sequence.type.children[0].atoms, self._body(function))
                return emitter.add(Loop(body, sequence.atoms[0], None, (Slot(result),)))
            case "sequence_reduce":
                sequence, zero, step = operands
                body = emitter.block(
                    result.atoms + sequence.type.children[0].atoms, self._body(step)
                )
                return emitter.add(Loop(body, sequence.atoms[0], zero.atoms, slots_for(result)))
            case "federated_aggregate":
                return self._aggregate(*operands)
            case "federated_select":
                return self._select(result, *operands)
        return aggregations.lower(emitter, equation.operator, [(o.type, o.atoms) for o in operands])

    def _body(self, function: _Operand, *before: Slot) -> Callable[[Slots], Slots]:
        return lambda slots: self.call(function.atoms[0], before + slots)

    def _arithmetic(self, name: str, result: Type, left: _Operand, right: _Operand) -> Slots:
        def kernel(type_: Type) -> Callable[..., Any]:
            assert isinstance(type_, TensorType)
            dtype = quotient_dtype(type_.dtype) if name == "divide" else type_.dtype

            def compute(xp: Arrays, x: Any, y: Any) -> Any:
                return [_ARITHMETIC[name](xp.cast(x, dtype), xp.cast(y, dtype))]

            return compute

        return tuple(
            self._emitter.compute(kernel(type_), pair, [type_])[0]
            for type_, *pair in zip(result.atoms, left.atoms, right.atoms, strict=True)
        )

    def _aggregate(
        self,
        value: _Operand,
        zero: _Operand,
        accumulate: _Operand,
        merge: _Operand,
        report: _Operand,
    ) -> Slots:
        emitter = self._emitter
        state = fold_state(accumulate.type, zero.type, member_of(value.type), "accumulate")
        fold = Fold(
            "federated_aggregate",
            start=emitter.block((), lambda _: zero.atoms),
            accumulate=emitter.block(
                state.atoms, lambda s: self.call(accumulate.atoms[0], s + value.atoms)
            ),
            merge=emitter.block(state.atoms * 2, self._body(merge)),
            outputs=slots_for(state),
        )
        return self.call(report.atoms[0], emitter.add(fold))

    def _select(
        self, result: Type, keys: _Operand, max_key: _Operand, value: _Operand, select: _Operand
    ) -> Slots:
        emitter = self._emitter
        assert isinstance(result, FederatedType)
        with emitter.at(result):
            checked = emitter.compute(
                lambda xp, *inputs: [accumulators.checked_keys(xp, *inputs)],
                keys.atoms + max_key.atoms,
                keys.type.atoms,
            )
        (fetched,) = emitter.add(
            Fetch(checked, (Slot(FederatedType(member_of(keys.type), CLIENTS)),))
        )
        lookup = emitter.block([KEY], self._body(select, *value.atoms))
        return emitter.add(Scatter(fetched, lookup, Bundle(result, slots_for(result))))
