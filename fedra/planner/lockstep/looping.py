"""Cuts the graph of a client stage at its loops, for the planner on a driver or a worker."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fedra.arrays.graph import INPUT, Node, placeholder
from fedra.planner.lockstep.factors import Term, Whole
from fedra.planner.lockstep.machine import PlanningMachine, placeholder_of
from fedra.planner.lockstep.opened import OPAQUE, TRIAL_ROWS, Opener, UnsuitableError, name_of
from fedra.planner.lockstep.plans import LockstepPlan, Variant, Weight
from fedra.planner.lockstep.rewriting import Steps
from fedra.planner.lockstep.tracing import all_hold, ancestors
from fedra.planner.lockstep.weights import Carried, FactoredWeight, NotFactoredError
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Body
from fedra.types import SequenceType, Type


class _Elements(NamedTuple):
    """A client's sequence, or what a map has made of it."""

    column: int
    placeholders: Sequence[Node]
    nodes: Sequence[Node]
    conditions: Sequence[Node] = ()


class LoopingMachine(PlanningMachine):
    """A machine that keeps each loop, and has it pile up the factors of its weights."""

    def __init__(self, stage: ClientStage, open_leaf: Opener, variant: Variant) -> None:
        super().__init__(stage, open_leaf, variant)
        self._unread_maps: list[_Elements] = []
        for column, slot in enumerate(stage.inputs):
            if isinstance(slot.type, SequenceType):
                element = list(map(placeholder_of, slot.type.element.atoms))
                self._values[slot] = _Elements(column, element, element)

    def plan(self) -> LockstepPlan:
        plan = super().plan()
        if self._unread_maps:
            raise UnsuitableError("a sequence is mapped but not reduced")
        return plan

    def map(self, body: Body, sequence: Any, types: Sequence[Type]) -> _Elements:
        nodes, conditions = self._trace(body, [], self._read(sequence))
        self._unread_maps.append(sequence._replace(nodes=nodes, conditions=conditions))
        return self._unread_maps[-1]

    def reduce(
        self, body: Body, sequence: Any, initial: Sequence[Any], types: Sequence[Type]
    ) -> list[Node]:
        sequence, state = self._read(sequence), list(map(placeholder_of, types))
        if any(x.type.static_shape is None for x in state):
            raise UnsuitableError("the state of a loop may change its shape")
        reasons = self._trained_among(initial, [x.type for x in state])
        self._own.update(state, sequence.placeholders)
        start, self._rows = placeholder(OPAQUE).serial, _trial_rows(sequence.placeholders)
        while True:
            weights = {
                at: FactoredWeight(self._tracer, self._tracer.combination(initial[at]), self._rows)
                for at, reason in reasons.items()
                if reason is None
            }
            steps = self._steps(body, sequence, initial, state, weights, reasons, start)
            if steps is not None:
                break
        self._add_loop(steps, start)
        self._bases += [x for at in weights for x in self._tracer.combination(initial[at]).wholes]
        self._weights += [
            Weight(state[at].type, weights[at].most_rows, lookups=weights[at].lookups)
            if at in weights
            else Weight(state[at].type, why_formed=reasons[at])
            for at in reasons
        ]
        return [weights[at].node if at in weights else x for at, x in enumerate(state)]

    def _steps(
        self,
        body: Body,
        sequence: _Elements,
        initial: Sequence[Node],
        state: Sequence[Node],
        weights: Mapping[int, FactoredWeight],
        reasons: dict[int, str | None],
        start: int,
    ) -> Steps | None:
        """The loop with these weights as factors, or None after noting why some cannot be."""
        in_loop = set(sequence.placeholders)

        def is_invariant(term: Term) -> bool:
            is_older = all(node.serial < start for node in term.nodes)
            if is_older and self._is_own_matrix(term):
                raise NotFactoredError(
                    "its update adds a matrix of each client's own, as momentum does"
                )
            return is_older and in_loop.isdisjoint(ancestors(term.nodes, self._known))

        is_settled = False
        while not is_settled:
            current = [weights[at].start() if at in weights else x for at, x in enumerate(state)]
            following, conditions = self._trace(body, current, sequence)
            is_settled = True
            for at, weight in weights.items():
                try:
                    is_settled &= not weight.learn(following[at], is_invariant)
                except NotFactoredError as error:
                    reasons[at] = str(error)
            if any(reasons[at] for at in weights):
                return None
        triples = enumerate(zip(state, initial, following, strict=True))
        carried = [Carried(*triple) for at, triple in triples if at not in weights]
        for at, weight in weights.items():
            weight.finish(following[at])
            carried += weight.carried
        done = all_hold(conditions)
        results = [*(x.following for x in carried), done]
        needed = ancestors(results, self._known)
        for at in (at for at, weight in weights.items() if weight.node in needed):
            reasons[at] = f"{self._reader_of(weights[at].node, needed)} needs the whole matrix"
        if any(reasons[at] for at in weights):
            return None
        return Steps(sequence.column, sequence.placeholders, carried, done)

    def _reader_of(self, node: Node, needed: Sequence[Node]) -> str:
        """The first op that needs a matrix to be formed."""
        while node in self._tracer.unformed:
            readers = [x for x in needed if node in x.operands]
            if not readers:
                return "another weight's update"
            node = min(readers, key=lambda x: x.serial)
        return name_of(node)

    def _add_loop(self, steps: Steps, start: int) -> None:
        """Adds a loop, after the steps that compute what it needs from before it."""
        results = [*(x.following for x in steps.carried), steps.done]
        inside = {*steps.element, *(x.current for x in steps.carried)}
        needed = sorted(ancestors(results, self._known), key=lambda x: x.serial)
        for node in needed:
            if not inside.isdisjoint(node.operands):
                inside.add(node)
        earlier = {x for x in needed if x.serial < start and _can_be_kept(x)} - inside
        self._prepare([x for x in ancestors(results, {*self._known, *earlier}) if x in earlier])
        self._rewriter.loop(steps)
        self._carried += steps.carried

    def _read(self, sequence: Any) -> _Elements:
        if self._tracer.is_in_loop or not isinstance(sequence, _Elements):
            raise UnsuitableError("one loop is inside another")
        self._unread_maps = [x for x in self._unread_maps if x is not sequence]
        return sequence

    def _trace(
        self, body: Body, state: Sequence[Node], sequence: _Elements
    ) -> tuple[list[Node], list[Node]]:
        """The results of a loop's body, and the conditions that must hold at each element."""
        tracer = self._tracer
        outer, tracer.conditions, tracer.is_in_loop = tracer.conditions, [], True
        results = list(body([*state, *sequence.nodes]))
        conditions, tracer.conditions, tracer.is_in_loop = tracer.conditions, outer, False
        if not all(isinstance(result, Node) for result in results):
            raise UnsuitableError("a loop gives a sequence")
        return results, [*sequence.conditions, *conditions]

    def _is_own_matrix(self, term: Term) -> bool:
        return isinstance(term, Whole) and self._is_own(term.node)


def _trial_rows(element: Sequence[Node]) -> int:
    """The number of rows in a batch. If that varies, the number at which shapes are worked out."""
    sizes = [node.type.shape[0] for node in element if node.type.shape]
    return TRIAL_ROWS[0] if None in sizes else next(iter(sizes), 1) or 1


def _can_be_kept(node: Node) -> bool:
    """Whether a node may be computed before a loop. Libraries need their constants at hand."""
    return node.type.shape is not None and any(x.primitive == INPUT for x in ancestors([node]))
