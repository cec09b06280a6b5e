"""Writes out the steps of clients that take very few, for the planner on a driver or a worker.

Without a loop, each step's factors stay where they are, and are not copied onto a pile. The first
step also reads the shared weights, and not a copy for each client.
"""

from collections.abc import Sequence
from typing import Any

import attrs

from fedra.arrays.graph import Node
from fedra.planner.lockstep.machine import PlanningMachine
from fedra.planner.lockstep.opened import Opener
from fedra.planner.lockstep.plans import Variant, Weight
from fedra.planner.stages import ClientStage, bundle_of
from fedra.planner.steps import Body, Slot
from fedra.types import SequenceType, Type


class UnrollingMachine(PlanningMachine):
    """A machine for which a sequence is a list of elements, for a stage that has a plan with loops.

    In the place of a client's sequence, the new stage takes the atoms of each element in turn.
    """

    def __init__(self, stage: ClientStage, open_leaf: Opener, variant: Variant) -> None:
        sequences = {
            slot: [list(map(Slot, slot.type.element.atoms)) for _ in range(variant.unrolled or 0)]
            for slot in stage.inputs
            if isinstance(slot.type, SequenceType)
        }
        elements = (each for slot in stage.inputs for each in sequences.get(slot, [[slot]]))
        inputs = bundle_of(tuple(slot for element in elements for slot in element))
        super().__init__(attrs.evolve(stage, bundles=(inputs,)), open_leaf, variant)
        for slot, sequence in sequences.items():
            self._values[slot] = [[self._values[x] for x in element] for element in sequence]

    def map(self, body: Body, sequence: Any, types: Sequence[Type]) -> list[list[Node]]:
        return [self._step(body, element) for element in sequence]

    def reduce(
        self, body: Body, sequence: Any, initial: Sequence[Any], types: Sequence[Any]
    ) -> list[Node]:
        state = list(initial)
        for at, reason in self._trained_among(initial, types).items():
            self._weights.append(Weight(types[at], why_formed=reason))
            if reason is None:
                first = self._tracer.combination(initial[at])
                state[at] = self._tracer.factored(first)
                self._bases += first.wholes
        for element in sequence:
            state = self._step(body, [*state, *element])
        return state

    def _step(self, body: Body, arguments: Sequence[Node]) -> list[Node]:
        self._tracer.is_in_loop = True
        results = list(body(arguments))
        self._tracer.is_in_loop = False
        return results
