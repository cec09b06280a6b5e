"""Makes a client stage out of the pieces of a graph, for the planner on a driver or a worker.

A stage for groups has a record for each group. Its inputs and outputs are the original's with an
axis for the members in front, and its last input is a vector with an entry for each member.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import attrs

from fedra.arrays import batching
from fedra.arrays.graph import Graph, Node
from fedra.planner.exchanges import Addend, Fold
from fedra.planner.lockstep import grouping
from fedra.planner.lockstep.sums import Sums
from fedra.planner.lockstep.tracing import all_hold, graph_of
from fedra.planner.lockstep.weights import Carried
from fedra.planner.stages import ClientStage, bundle_of
from fedra.planner.steps import Block, Compute, Loop, Slot, Slots, Step
from fedra.types import SequenceType, StructType, Type


class Steps(NamedTuple):
    """A loop over one of the client's sequences.

    Attributes:
        column: The position of the sequence among the client's inputs.
        element: The placeholders of its elements.
        done: A node that makes the checks of each step run.
    """

    column: int
    element: Sequence[Node]
    carried: Sequence[Carried]
    done: Node


class Rewriter:
    """Writes the steps of the new stage, in order.

    Args:
        given: The nodes of the original's shared values, state and inputs that are tensors.

    Attributes:
        known: The slot of each node that the steps so far have computed.
        own: The nodes that differ between clients, among those and the placeholders of loops.
    """

    def __init__(self, stage: ClientStage, given: dict[Slot, Node], is_for_groups: bool) -> None:
        self._stage, self._given, self._is_for_groups = stage, given, is_for_groups
        self._members = Slot(grouping.MEMBERS)
        self._inputs = {slot: self._slot_for_each(slot.type) for slot in stage.inputs}
        self.known = {node: self._inputs.get(slot, slot) for slot, node in given.items()}
        self.own = {given[slot] for slot in stage.inputs if slot in given}
        self._steps: list[Step] = []

    def compute(self, nodes: Sequence[Node], is_for_each: bool) -> None:
        """Adds a step that computes some nodes, for each client or once for all."""
        graph = graph_of(nodes, self.known)
        step = self._step_for_each(graph) if is_for_each else self._step(graph)
        self._steps.append(step)
        self.known.update(zip(nodes, step.outputs, strict=True))
        self.own.update(nodes if is_for_each else ())

    def loop(self, steps: Steps) -> None:
        """Adds a loop. From then on, the placeholders of its state stand for their last values."""
        current, first, following = ([each[at] for each in steps.carried] for at in range(3))
        start = self._step_for_each(graph_of(first, self.known))
        inside = {node: self._slot_for_each(node.type) for node in (*current, *steps.element)}
        self.known |= inside
        self.own.update(inside)
        step = self._step_for_each(graph_of([*following, steps.done], self.known))
        body = Block(inside.values(), [step], step.outputs[:-1])
        last = tuple(Slot(inside[node].type) for node in current)
        sequence = self._inputs[self._stage.inputs[steps.column]]
        self._steps += [start, Loop(body, sequence, start.outputs, last)]
        self.known.update(zip(current, last, strict=True))
        for node in steps.element:
            del self.known[node]

    def finish(self, sums: Sums, done: Node, requirements: Sequence[Node]) -> ClientStage:
        """The new stage.

        Args:
            done: A node that makes the checks of each client run.
            requirements: Conditions on the shared values, which are checked once.
        """
        stage, done = self._stage, sums.of_group(done)
        if self._is_for_groups:
            each = self._step_for_each(graph_of(list(sums.gathered), self.known))
            self._steps.append(each)
            self.known.update(zip(sums.gathered.values(), each.outputs, strict=True))
        nodes = [*sums.results, *sums.addends.values(), done, all_hold(sums.doubts)]
        last = self._step(graph_of(nodes, self.known))
        results, rest = last.outputs[: len(sums.results)], last.outputs[len(sums.results) :]
        shared = {self._given[slot]: slot for slot in stage.shared}
        check = graph_of([all_hold(requirements)], shared)
        checking = Compute.of_graph(check, tuple(shared[node] for node in check.inputs))
        members = (self._members,) if self._is_for_groups else ()
        return attrs.evolve(
            stage,
            bundles=(bundle_of((*self._inputs.values(), *members)),),
            start=attrs.evolve(stage.start, steps=[checking, *stage.start.steps]),
            step=Block(stage.step.parameters, [*self._steps, last], results),
            folds=tuple(_with_addends(stage.folds, sums.addends, rest)),
            has_piles=not self._is_for_groups,
        )

    def _step(self, graph: Graph) -> Compute:
        return Compute.of_graph(graph, self._slots_of(graph))

    def _step_for_each(self, graph: Graph) -> Compute:
        if not self._is_for_groups:
            return self._step(graph)
        batched = grouping.batched(graph, [node in self.own for node in graph.inputs])
        return Compute.of_graph(batched, (self._members, *self._slots_of(graph)))

    def _slots_of(self, graph: Graph) -> Slots:
        return tuple(self.known[node] for node in graph.inputs)

    def _slot_for_each(self, type_: Type) -> Slot:
        if not self._is_for_groups:
            return Slot(type_)
        if isinstance(type_, SequenceType):
            atoms = [self._slot_for_each(atom).type for atom in type_.element.atoms]
            return Slot(SequenceType(StructType(atoms)))
        return Slot(batching.batched_type(type_))  # type: ignore[arg-type]


def _with_addends(folds: Sequence[Fold], lanes: Collection[int], values: Slots) -> list[Fold]:
    """The same folds, with notes of what the new stage adds to some lanes."""
    added, found, first = dict(zip(lanes, values, strict=False)), [], 0
    for fold in folds:
        own = (lane for lane in range(len(fold.outputs)) if first + lane in added)
        addends = tuple(Addend(lane, added[first + lane], None) for lane in own)
        found.append(attrs.evolve(fold, addends=addends))
        first += len(fold.outputs)
    return found
