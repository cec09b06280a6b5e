"""Evaluates the steps of a plan by writing calls onto a tape, on a driver or a worker."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedra.arrays import primitives
from fedra.arrays.graph import Graph, Node
from fedra.backends.eager import loops, sequences
from fedra.backends.eager.engine import Engine
from fedra.backends.eager.tape import Register, Tape
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir.leaf import Leaf
from fedra.planner.lockstep.opened import ADD_ROWS, NATIVE, OUTPUT, is_matrix
from fedra.planner.steps import SMALL_TENSOR, Body, holds_few_numbers
from fedra.types import SequenceType, TensorType, Type
from fedra.values.columns import Atom

# The results of these may share their first operand's memory. So may a conversion that is idle.
_VIEWS = ("reshape", "expand_dims", "squeeze", "permute_dims", "slice", "bitcast", "astype")
_OVERLAPPING_VIEWS = ("full", "broadcast", "append", "real", "imag", "conj")


class TapeMachine:
    """A machine that evaluates steps by adding calls to a tape. Its values are `Register`s.

    Args:
        has_piles: As for a `ClientStage`.

    Attributes:
        tape: The tape being written. Its first input is the `Run`.
    """

    def __init__(self, engine: Engine, has_piles: bool = False) -> None:
        self.tape = Tape(engine.shortcut)
        self._engine, self._has_piles = engine, has_piles
        self._run = self.tape.input()
        # The register of each primitive on the tape so far, so that none is computed twice.
        self._known: dict[Any, Register] = {}
        # For each product that may be a rate times a gradient, those two.
        self._scalings: dict[Register, tuple[Register, Register]] = {}
        # For each sequence, the types of the atoms of an element.
        self._elements: dict[Register, Sequence[Type]] = {}

    def inputs(self, types: Sequence[Type]) -> list[Register]:
        return [self._typed(self.tape.input(), type_) for type_ in types]

    def finish(self, results: Sequence[Register]) -> Tape:
        return self.tape.finish(results)

    def constant(self, atom: Atom, type_: Type) -> Register:
        return self._typed(Register(sequences.placed_atom(self._engine, atom, type_)), type_)

    def compute(self, graph: Graph, arguments: Sequence[Register]) -> list[Register]:
        return graph.evaluate(self._add_node, arguments)

    def apply(self, leaf: Leaf, arguments: Sequence[Register]) -> list[Register]:
        if leaf.format == ARRAY_FORMAT:
            return self.compute(array_graphs.runnable(leaf), arguments)
        return self._engine.add_leaf(self.tape, self._run, leaf, arguments)

    def map(self, body: Body, sequence: Register, types: Sequence[Type]) -> Register:
        tape, around = self._body(body, [], sequence)
        operands = (self._run, sequence, *around)
        output = Register(sources=operands, is_writable=False)
        function = functools.partial(loops.mapped, tape)
        self.tape.call(function, operands, output, has_effect=tape.has_effect, is_loop=True)
        self._elements[output] = types
        return output

    def cycle(self, sequence: Register, count: Register) -> Register:
        output = Register(sources=(sequence,), is_writable=False)
        self._elements[output] = self._elements[sequence]
        return self.tape.call(sequences.Cycled, [sequence, count], output, is_loop=True)

    def reduce(
        self, body: Body, sequence: Register, initial: Sequence[Any], types: Sequence[Type]
    ) -> list[Register]:
        tape, around = self._body(body, types, sequence)
        operands = (self._run, sequence, *initial, *around)
        fresh = tape.fresh()
        outputs = tuple(
            Register() if position in fresh else Register(sources=operands, is_writable=False)
            for position in range(len(initial))
        )
        for inside, after, type_ in zip(tape.inputs, outputs, types, strict=False):
            inside.is_pile = after.is_pile = self._has_piles and _may_grow(type_)
        function = loops.Reduction(self._engine, tape, len(initial), len(self._elements[sequence]))
        self.tape.call(function, operands, outputs, has_effect=tape.has_effect, is_loop=True)
        return list(outputs)

    def _typed(self, register: Register, type_: Type) -> Register:
        if isinstance(type_, SequenceType):
            self._elements[register] = type_.element.atoms
        return register

    def _body(
        self, body: Body, types: Sequence[Type], sequence: Register
    ) -> tuple[Tape, list[Register]]:
        """The tape of a loop's body, and the registers around the loop that it reads.

        The tape takes the state, then the element, and then those registers.
        """
        outer, known = self.tape, self._known
        self.tape, self._known = Tape(self._engine.shortcut), {}
        arguments = self.inputs([*types, *self._elements[sequence]])
        tape = self.finish(body(arguments))
        self.tape, self._known = outer, known
        return tape, tape.inputs[len(arguments) :]

    def _add_node(self, node: Node, operands: list[Any]) -> Register:
        if node.primitive == NATIVE:
            return self._engine.add_native(self.tape, self._run, node, operands)
        if node.primitive == OUTPUT:
            return operands[0][node.options["index"]]
        if node.primitive == "constant":
            return Register(self._engine.place(node.options["value"]))
        if node.primitive == "checked":
            error, message = primitives.ERRORS[node.options["error"]], node.options["message"]
            check = functools.partial(self._engine.check, error, message)
            self.tape.call(check, [self._run, operands[1]], has_effect=True)
            return operands[0]
        key = (node.primitive, *operands, *node.options.values())
        if key not in self._known:
            self._known[key] = self._add_call(node, operands)
        return self._known[key]

    def _add_call(self, node: Node, operands: list[Register]) -> Register:
        engine = self._engine
        function = (engine.steady_function_of if self._has_piles else engine.function_of)(node)
        is_cheap = node.primitive == "full" or holds_few_numbers(node)
        if is_cheap and all(x.is_constant for x in operands):
            return Register(function(*(x.value for x in operands)))
        output, add_step = Register(), engine.add_step
        if add_step and _is_difference(node) and operands[1] in self._scalings:
            return add_step(self.tape, operands[0], *self._scalings[operands[1]])
        if node.primitive == "multiply" and () in (shapes := [x.type.shape for x in node.operands]):
            scalar = shapes.index(())
            self._scalings[output] = operands[scalar], operands[1 - scalar]
        if node.primitive == "matmul" and all(is_matrix(x.type) for x in node.operands):
            output = Register(factors=tuple(operands))
        if node.primitive in (*_VIEWS, *_OVERLAPPING_VIEWS):
            is_copy = node.primitive == "astype" and node.type.dtype != node.operands[0].type.dtype
            sources = () if is_copy else (operands[0],)
            output = Register(sources=sources, is_writable=node.primitive in _VIEWS)
        overwrites = _like_the_result(node) if node.primitive in engine.overwriting else []
        is_entrywise = node.primitive in primitives.ELEMENTWISE
        return self.tape.call(
            function, operands, output, overwrites=overwrites, may_broadcast=is_entrywise
        )


def _may_grow(type_: Type) -> bool:
    return isinstance(type_, TensorType) and type_.static_shape is None


def _is_difference(node: Node) -> bool:
    """Whether a node subtracts float32 tensors of one known shape, as gradient descent does."""
    is_weight = node.type.dtype == np.float32 and bool(node.type.static_shape)
    is_alike = all(x.type == node.type for x in node.operands)
    return node.primitive == "subtract" and is_weight and is_alike


def _like_the_result(node: Node) -> list[int]:
    """The positions of the operands that have the type of the result, if that is large."""
    shape = node.type.shape or ()
    if math.prod(size or 64 for size in shape) <= 4 * SMALL_TENSOR:
        return []
    if node.primitive == ADD_ROWS:  # It adds to the table, even if the rows have the same type.
        table, rows, _ = node.operands
        return [0] if table is not rows else []
    return [position for position, x in enumerate(node.operands) if x.type == node.type]
