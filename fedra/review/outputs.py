"""Finds what leaves a site, by following its data through the stages that a worker would run."""

import collections
from collections.abc import Iterator, Sequence

import attrs

from fedra.ir.program import Function
from fedra.planner.exchanges import Bundle, Fold
from fedra.planner.plans import Plan, plan_for
from fedra.planner.stages import ClientStage, SelectStage, ServerStage
from fedra.planner.steps import Apply, Block, Compute, Constant, Cycle, Slot, Slots, Step
from fedra.review import leaves, wording
from fedra.review.flows import Flow, Trait, declared, mixed
from fedra.review.inputs import Inputs
from fedra.review.leaves import arrays
from fedra.review.trail import TooMuchWorkError, Trail
from fedra.types import Type
from fedra.worker.policy import RELEASE_OF_FOLD, Release


@attrs.frozen
class Output:
    """One tensor or sequence that leaves a site.

    Attributes:
        name: The name that the leaf which made it gives it, if any. It is the driver's claim.
        operator: The aggregation that it goes into, or None if each client's own value leaves.
    """

    stage: int
    name: str
    type: Type
    operator: str | None
    flow: Flow

    @property
    def kind(self) -> Release:
        return Release.PER_CLIENT if self.operator is None else RELEASE_OF_FOLD[self.operator]


@attrs.frozen
class Findings:
    """All that a pass through a program finds.

    Attributes:
        checked: All that decides whether the program's own checks fail at a site.
        unfollowed: What the rows could not be followed through.
    """

    inputs: Inputs
    stages: Sequence[ClientStage]
    outputs: Sequence[Output]
    checked: Flow
    unfollowed: Sequence[str]


def findings_of(function: Function) -> Findings:
    plan, inputs = plan_for(function), Inputs(function.type_signature.parameter)
    follower = _Follower(plan, inputs)
    outputs = list(follower.outputs())
    trail = follower.trail
    return Findings(inputs, plan.client_stages, outputs, trail.checked, list(trail.unfollowed))


class _Follower:
    """One pass through a plan."""

    def __init__(self, plan: Plan, inputs: Inputs) -> None:
        self.trail = Trail()
        self._plan = plan
        self._flows: dict[Slot, Flow] = collections.defaultdict(Flow)
        self._names: dict[Slot, str] = {}
        parts = (part.slots if isinstance(part, Bundle) else (part,) for part in plan.parameters)
        self._flows.update(zip((x for part in parts for x in part), inputs.flows, strict=True))

    def outputs(self) -> Iterator[Output]:
        for phase in self._plan.phases:
            if isinstance(phase, ServerStage):
                for step in phase.block.steps:
                    self._from_driver(step.outputs, step.inputs)
            elif isinstance(phase, SelectStage):
                self._from_driver(phase.bundle.slots, phase.lookup.block.parameters)
            else:
                yield from self._outputs_of(phase)

    def _from_driver(self, slots: Slots, origins: Slots) -> None:
        """A site cannot check what the driver computes, so even a constant there is its choice."""
        sources = mixed(*self._read(origins)).sources
        for slot in slots:
            self._flows[slot] = declared(Flow(sources, traits=Trait.DRIVER), slot.type)

    def _outputs_of(self, stage: ClientStage) -> Iterator[Output]:
        for slot in stage.shared:
            self._from_driver((slot,), (slot,))
        accumulating = {step for fold in stage.folds for step in fold.accumulate.steps}
        self._run_or_give_up([step for step in stage.step.steps if step not in accumulating])
        for fold in stage.folds:
            for slot, flow in self._sent_by(fold):
                yield Output(stage.index, self._names.get(slot, ""), slot.type, fold.operator, flow)
        for slot in (slot for fetch in stage.fetches for slot in fetch.inputs):
            yield Output(stage.index, self._names.get(slot, ""), slot.type, None, self._flows[slot])

    def _sent_by(self, fold: Fold) -> Iterator[tuple[Slot, Flow]]:
        if RELEASE_OF_FOLD.get(fold.operator) != Release.CUSTOM:
            # Each step takes the lanes of one total, the value to add, and perhaps a weight.
            for step in fold.accumulate.steps:
                value, *weight = step.inputs[len(step.outputs) :]
                flow = self._flows[value]
                yield value, mixed(flow, *self._read(weight), shape=flow.shape)
            return
        # Its state goes round from client to client, so any part may end up in any other.
        read = mixed(*self._read(fold.inputs))
        for slot in fold.accumulate.parameters:
            self._flows[slot] = declared(read, slot.type)
        self._run_or_give_up(fold.accumulate.steps)
        state = self._read(fold.accumulate.results)
        for slot, flow in zip(fold.outputs, state, strict=True):
            yield slot, mixed(flow, read, shape=flow.shape)

    def _run_or_give_up(self, steps: Sequence[Step]) -> None:
        for step in steps:
            try:
                self._run(step)
            except TooMuchWorkError:
                result = self.trail.give_up("a program of this size", self._read(step.inputs))
                self._flows.update({slot: declared(result, slot.type) for slot in step.outputs})

    def _run(self, step: Step) -> None:
        self.trail.spend(1 + len(step.outputs))
        self._flows.update(zip(step.outputs, self._results_of(step), strict=True))
        if isinstance(step, Apply):
            paths = wording.paths_in(step.leaf.type_signature.result)
            names = (path.lstrip("[0123456789].") for path in paths)
            self._names.update(zip(step.outputs, names, strict=True))
        elif isinstance(step, Compute) and step.inputs and step.inputs[0] in self._names:
            self._names.update(dict.fromkeys(step.outputs, self._names[step.inputs[0]]))

    def _results_of(self, step: Step) -> Sequence[Flow]:
        trail = self.trail
        match step:
            case Constant():
                return [declared(Flow(), slot.type) for slot in step.outputs]
            case Apply():
                return leaves.follow(step.leaf, self._read(step.inputs), trail)
            case Compute():
                # The checks here are Fedra's own, such as that a sum does not overflow.
                checked = trail.checked
                results = arrays.follow(step.graph, self._read(step.inputs), trail)
                trail.checked = checked
                return results
            case Cycle():
                rows, count = self._read(step.inputs)
                return [mixed(rows, count)._replace(elements=rows.elements)]

        def body(arguments: Sequence[Flow]) -> Sequence[Flow]:
            return self._evaluate(step.body, arguments)

        rows = self._flows[step.sequence]
        if step.initial is None:
            return [trail.map(body, rows)]
        return trail.reduce(body, rows, self._read(step.initial))

    def _evaluate(self, block: Block, arguments: Sequence[Flow]) -> list[Flow]:
        self.trail.spend(len(arguments))
        self._flows.update(zip(block.parameters, arguments, strict=True))
        for step in block.steps:
            self._run(step)
        return self._read(block.results)

    def _read(self, slots: Sequence[Slot]) -> list[Flow]:
        return [self._flows[slot] for slot in slots]
