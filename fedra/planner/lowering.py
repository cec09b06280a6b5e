"""Lowers a program to a flat list of nodes, the first step of planning on a driver or a worker.

Functions are inlined, and structs and placements disappear: each variable of the program becomes a
slot for each of its atoms.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from fedra.arrays import namespace as xp
from fedra.errors import TypeCheckError
from fedra.ir.leaf import Leaf
from fedra.ir.operators import KEY
from fedra.ir.program import Equation, Function, Program
from fedra.ir.requirements import fold_state
from fedra.planner import accumulators, aggregations
from fedra.planner.emitter import Emitter
from fedra.planner.exchanges import Bundle, Fetch, Fold, Node, Scatter
from fedra.planner.steps import Apply, Constant, Cycle, Loop, Slot, Slots, slots_for
from fedra.types import CLIENTS, FederatedType, FunctionType, StructType, Type
from fedra.types.relations import member_of, tensors_of
from fedra.values.value import part_types

_ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}


@attrs.frozen
class Lowered:
    """A program as a list of nodes, with a parameter or a result for each part of a `Value`."""

    parameters: tuple[Slot | Bundle, ...]
    nodes: Sequence[Node]
    results: Slots


@attrs.frozen
class _Closure:
    """A function with the variables that it captures. It is the one atom of a function's type."""

    function: Function
    captured: Sequence[_Operand]


@attrs.frozen
class _Operand:
    """A variable of the program: its type, and a slot or a `_Closure` for each atom of the type."""

    type: Type
    atoms: tuple[Any, ...]


def lower(function: Function) -> Lowered:
    signature = function.type_signature
    if any(part.contains(FunctionType) for part in signature.children):
        raise TypeCheckError(f"{function.name} takes a computation, so it cannot run by itself.")
    parameters: list[Slot | Bundle] = []
    argument: list[Slot] = []
    for part in part_types(signature.parameter) if signature.parameter else ():
        slots = slots_for(part)
        parameters.append(Bundle(part, slots) if isinstance(part, FederatedType) else slots[0])
        argument += slots
    emitter = Emitter()
    atoms = iter(_Lowering(emitter).call(_Closure(function, ()), argument))
    results: list[Slot] = []
    for part in part_types(signature.result):
        slots = tuple(next(atoms) for _ in part.atoms)
        if isinstance(part, FederatedType):
            slots = emitter.add(Fetch(slots, (Slot(part),)))
        results += slots
    return Lowered(tuple(parameters), emitter.nodes, tuple(results))


class _Lowering:
    """An interpreter of programs that emits nodes instead of computing values."""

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
                closure = operands[0].atoms[0]
                argument = operands[1].atoms if len(operands) > 1 else ()
                if equation.operator == "call":
                    return self.call(closure, argument)
                with emitter.at(result):
                    return self.call(closure, argument)
            case name if name in _ARITHMETIC:
                with emitter.at(result):
                    return self._arithmetic(name, result, *operands)
            case "sequence_map":
                function, sequence = operands
                body = emitter.block(sequence.type.children[0].atoms, self._body(function))
                return emitter.add(Loop(body, sequence.atoms[0], None, (Slot(result),)))
            case "sequence_reduce":
                sequence, zero, step = operands
                element = sequence.type.children[0]
                body = emitter.block(result.atoms + element.atoms, self._body(step))
                return emitter.add(Loop(body, sequence.atoms[0], zero.atoms, slots_for(result)))
            case "sequence_cycle":
                inputs = tuple(operand.atoms[0] for operand in operands)
                return emitter.add(Cycle(inputs, (Slot(result),)))
            case "federated_aggregate":
                return self._aggregate(*operands)
            case "federated_select":
                return self._select(result, *operands)
        return aggregations.lower(emitter, equation.operator, [(o.type, o.atoms) for o in operands])

    def _body(self, function: _Operand, *before: Slot) -> Callable[[Slots], Slots]:
        """The body of a block that calls `function` on `before` and the block's parameters."""
        return lambda slots: self.call(function.atoms[0], before + slots)

    def _arithmetic(self, name: str, result: Type, left: _Operand, right: _Operand) -> Slots:
        outputs: list[Slot] = []
        for tensor, x, y in zip(tensors_of(result), left.atoms, right.atoms, strict=True):
            kernel = functools.partial(_in_dtype, _ARITHMETIC[name], tensor.dtype)
            outputs += self._emitter.compute(kernel, (x, y), [tensor])
        return tuple(outputs)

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
                lambda *inputs: [accumulators.checked_keys(*inputs)],
                keys.atoms + max_key.atoms,
                keys.type.atoms,
            )
        fetched = Slot(FederatedType(member_of(keys.type), CLIENTS))
        emitter.add(Fetch(checked, (fetched,)))
        lookup = emitter.block([KEY], self._body(select, *value.atoms))
        return emitter.add(Scatter(fetched, lookup, Bundle(result, slots_for(result))))


def _in_dtype(operation: Callable[..., Any], dtype: Any, x: Any, y: Any) -> list[Any]:
    """Casts to the result's dtype first, which matters when integers are divided."""
    return [operation(xp.astype(x, dtype), xp.astype(y, dtype))]
