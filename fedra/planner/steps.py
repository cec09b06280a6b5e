"""The steps that stages are made of, and how they are evaluated on a driver or a worker.

Structs and placements are gone at this level: a step reads and writes *slots*, which are variables
that each hold one tensor or sequence. `Block.evaluate` both runs steps on NumPy arrays and builds
them into a graph, depending on the `Machine` that it is given, so the two cannot drift apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import attrs

from fedra.arrays import array
from fedra.arrays.graph import Graph, Node, copy
from fedra.attributes import as_tuple, cached_property
from fedra.ir.leaf import Leaf
from fedra.types import TensorType, Type, dtypes
from fedra.types.relations import tensors_of
from fedra.values.columns import Atom

# Up to this many entries, a tensor's ops cost more to dispatch than to compute.
SMALL_TENSOR = 1024
_FEW_NODES = 128


Body = Callable[[Sequence[Any]], Sequence[Any]]


class Machine(Protocol):
    """An evaluator of steps, with its own kinds of tensor and sequence, such as a graph builder."""

    def constant(self, atom: Atom, type_: Type) -> Any: ...
    def compute(self, graph: Graph, arguments: Sequence[Any]) -> Sequence[Any]: ...
    def apply(self, leaf: Leaf, arguments: Sequence[Any]) -> Sequence[Any]: ...
    def map(self, body: Body, sequence: Any, types: Sequence[Type]) -> Any: ...
    def cycle(self, sequence: Any, count: Any) -> Any: ...

    def reduce(
        self, body: Body, sequence: Any, initial: Sequence[Any], types: Sequence[Type]
    ) -> Sequence[Any]:
        """Calls `body` on the state followed by each element."""


@attrs.frozen(eq=False)
class Slot:
    """A variable that holds one tensor or sequence. Slots are compared by identity."""

    type: Type


Slots = tuple[Slot, ...]
Environment = dict[Slot, Any]


def slots_for(type_: Type) -> Slots:
    return tuple(map(Slot, type_.atoms))


def types_of(slots: Iterable[Slot]) -> list[Type]:
    return [slot.type for slot in slots]


def holds_few_numbers(slot: Slot | Node) -> bool:
    type_ = slot.type
    if not isinstance(type_, TensorType) or type_.dtype == dtypes.STRING:
        return False
    return type_.static_shape is not None and math.prod(type_.static_shape) <= SMALL_TENSOR


def is_quick(graph: Graph) -> bool:
    """Whether an array graph is only a few primitives on small tensors."""
    return len(graph.nodes) <= _FEW_NODES and all(map(holds_few_numbers, graph.nodes))


@attrs.frozen(eq=False)
class Constant:
    """A step that gives fixed values."""

    atoms: tuple[Atom, ...]
    outputs: Slots
    inputs: Slots = ()


@attrs.frozen(eq=False)
class Apply:
    """A step that calls a leaf."""

    leaf: Leaf
    inputs: Slots
    outputs: Slots


@attrs.frozen(eq=False, slots=False)
class Compute:
    """A step of the planner's own arithmetic. Its kernel is array code from inputs to outputs."""

    kernel: Callable[..., Sequence[Any]]
    inputs: Slots
    outputs: Slots

    @classmethod
    def of_graph(cls, graph: Graph, inputs: Slots) -> Compute:
        def kernel(*arrays: array.Array) -> list[array.Array]:
            return list(map(array.Array, graph.evaluate(copy, [x.node for x in arrays])))

        return cls(kernel, inputs, tuple(Slot(node.type) for node in graph.results))

    @cached_property
    def graph(self) -> Graph:
        return array.trace(self.kernel, [t for slot in self.inputs for t in tensors_of(slot.type)])


@attrs.frozen(eq=False)
class Loop:
    """A step that reduces a sequence from an initial state, or maps it if there is none."""

    body: Block
    sequence: Slot
    initial: Slots | None
    outputs: Slots

    @property
    def inputs(self) -> Slots:
        return (self.sequence, *(self.initial or ()), *self.body.free)


@attrs.frozen(eq=False)
class Cycle:
    """A step from a sequence and an int32 count to that many of its elements, round and round."""

    inputs: Slots
    outputs: Slots


Step = Constant | Apply | Compute | Loop | Cycle


@attrs.frozen(eq=False, slots=False)
class Block:
    """A list of steps, with parameters and results. It may read the slots of an enclosing block."""

    parameters: Slots = attrs.field(converter=as_tuple)
    steps: tuple[Step, ...] = attrs.field(converter=as_tuple)
    results: Slots = attrs.field(converter=as_tuple)

    @classmethod
    def of_leaf(cls, leaf: Leaf) -> Block:
        """A block that only calls a leaf."""
        parameter, result = leaf.type_signature.parameter, leaf.type_signature.result
        inputs, outputs = slots_for(parameter) if parameter else (), slots_for(result)
        return cls(inputs, [Apply(leaf, inputs, outputs)], outputs)

    @cached_property
    def free(self) -> Slots:
        """The slots that are read here but defined outside."""
        defined = {*self.parameters, *(slot for step in self.steps for slot in step.outputs)}
        read = [*(slot for step in self.steps for slot in step.inputs), *self.results]
        return tuple(slot for slot in dict.fromkeys(read) if slot not in defined)

    def walk(self) -> Iterator[Step]:
        """All steps, those of loop bodies included."""
        for step in self.steps:
            yield step
            if isinstance(step, Loop):
                yield from step.body.walk()

    def evaluate(
        self, machine: Machine, values: Environment, arguments: Sequence[Any]
    ) -> list[Any]:
        """Gives the results. `values` must hold the free slots, and is used as scratch space."""
        values.update(zip(self.parameters, arguments, strict=True))
        for step, finished in zip(self.steps, self._finished_after, strict=True):
            values.update(zip(step.outputs, _evaluate(step, machine, values), strict=True))
            for slot in finished:
                del values[slot]
        return [values[slot] for slot in self.results]

    @cached_property
    def _finished_after(self) -> list[list[Slot]]:
        """For each step, the slots that no later step needs, so that their memory can be freed."""
        needed = {*self.results, *self.free, *self.parameters}
        finished = []
        for step in reversed(self.steps):
            used = dict.fromkeys(step.inputs + step.outputs)
            finished.append([slot for slot in used if slot not in needed])
            needed.update(step.inputs)
        return finished[::-1]


def leaves_in(*blocks: Block) -> tuple[Leaf, ...]:
    applied = (step.leaf for block in blocks for step in block.walk() if isinstance(step, Apply))
    return tuple({leaf.digest: leaf for leaf in applied}.values())


def _evaluate(step: Step, machine: Machine, values: Environment) -> Sequence[Any]:
    match step:
        case Apply():
            return machine.apply(step.leaf, [values[slot] for slot in step.inputs])
        case Compute():
            return machine.compute(step.graph, [values[slot] for slot in step.inputs])
        case Cycle():
            return [machine.cycle(*(values[slot] for slot in step.inputs))]
        case Constant():
            return list(map(machine.constant, step.atoms, types_of(step.outputs)))

    def body(arguments: Sequence[Any]) -> Sequence[Any]:
        return step.body.evaluate(machine, values, arguments)

    if step.initial is None:
        (element,) = step.outputs[0].type.children
        return [machine.map(body, values[step.sequence], element.atoms)]
    initial = [values[slot] for slot in step.initial]
    return machine.reduce(body, values[step.sequence], initial, types_of(step.outputs))
