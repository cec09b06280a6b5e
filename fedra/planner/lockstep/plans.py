"""Traces a client stage into one graph and cuts that at its loops, on a driver or a worker."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array, apply
from fedra.arrays.graph import INPUT, Graph, Node, placeholder
from fedra.errors import TypeCheckError
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir.leaf import Effect, Leaf
from fedra.planner.lockstep.factors import Term, Whole
from fedra.planner.lockstep.opened import (
    OPAQUE,
    TRIAL_ROWS,
    Opened,
    Opener,
    UnsuitableError,
    name_of,
)
from fedra.planner.lockstep.rewriting import Rewriter, Steps
from fedra.planner.lockstep.sums import Sums
from fedra.planner.lockstep.tracing import Tracer, all_hold, ancestors
from fedra.planner.lockstep.weights import (
    Carried,
    FactoredWeight,
    NotFactoredError,
    why_not_factor,
)
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Body, Slot
from fedra.types import SequenceType, TensorType, Type, dtypes

# Alone, a client gains from factors only if its own copy of a weight would not stay in the cache,
# or if most of that would never be read.
_LEAST_MATRIX_ALONE, _LEAST_TABLE_ALONE = 2**20, 2**17


@attrs.frozen
class Weight:
    """What is done with a tensor that a client trains.

    Attributes:
        most_rows: The most rows that a client can have for factors to pay.
        why_formed: The reason that it is not kept as factors, or None if it is.
        is_table: Whether it is kept as the rows that a client has looked up.
    """

    type: TensorType
    most_rows: float = 0
    why_formed: str | None = None
    is_table: bool = False

    @property
    def entries(self) -> int:
        return math.prod(self.type.static_shape or ())

    @property
    def pays_alone(self) -> bool:
        """Whether factors are quicker even for a client that is in no group."""
        return self.entries >= (_LEAST_TABLE_ALONE if self.is_table else _LEAST_MATRIX_ALONE)

    def with_norm(self) -> "Weight":
        """A norm takes a product of all pairs of rows in double precision, so fewer rows pay."""
        return self if self.is_table else attrs.evolve(self, most_rows=self.most_rows / 10)


class Variant(NamedTuple):
    """One way to rewrite a stage.

    Attributes:
        is_for_groups: Whether the new stage takes groups of clients, or one client at a time.
        formed: The numbers of the weights for which factors are not to be tried.
        masks: Whether a client that is left out may have factors that are not finite. If not, such
            a client makes the stage fail.
    """

    is_for_groups: bool
    formed: frozenset[int] = frozenset()
    masks: bool = False


class Memory(NamedTuple):
    """An estimate of the bytes that one client needs."""

    fixed: int
    per_batch_row: float
    per_piled_row: float

    def of(self, batch: int, rows: Any) -> Any:
        return self.fixed + self.per_batch_row * batch + self.per_piled_row * rows


@attrs.frozen(eq=False)
class LockstepPlan:
    """A rewritten stage, with what is needed to choose its clients.

    Attributes:
        has_doubts: Whether it adds some values up in less precision than the original does.
    """

    variant: Variant
    stage: ClientStage
    weights: Sequence[Weight]
    memory: Memory
    has_doubts: bool
    takes_one_row: bool


def why_not_rewrite(stage: ClientStage) -> str | None:
    """What keeps a stage's clients in their order and one at a time, whatever its leaves hold."""
    if not all(fold.combiner for fold in stage.folds):
        return "an aggregation may depend on the order of the clients"
    return "a leaf draws random numbers without a seed" if Effect.RANDOM in stage.effects else None


def plan_lockstep(stage: ClientStage, open_leaf: Opener, variant: Variant) -> LockstepPlan:
    """The plan for a variant of a stage. It raises `UnsuitableError` if there can be none."""
    if reason := why_not_rewrite(stage):
        raise UnsuitableError(reason)
    try:
        return _Planner(stage, open_leaf, variant).plan()
    except TypeCheckError:
        raise UnsuitableError("the shapes inside a leaf are not known well enough") from None


class _Elements(NamedTuple):
    """A client's sequence, or what a map has made of it."""

    column: int
    placeholders: Sequence[Node]
    nodes: Sequence[Node]
    conditions: Sequence[Node] = ()


class _Planner:
    """A machine whose values are the nodes of one graph, which it cuts at each loop."""

    def __init__(self, stage: ClientStage, open_leaf: Opener, variant: Variant) -> None:
        self._stage, self._open_leaf, self._variant = stage, open_leaf, variant
        self._values: dict[Slot, Any] = {
            **{slot: _placeholder(slot.type) for slot in (*stage.shared, *stage.step.parameters)},
            **{slot: _input(column, slot.type) for column, slot in enumerate(stage.inputs)},
        }
        tensors = {slot: x for slot, x in self._values.items() if isinstance(x, Node)}
        self._rewriter = Rewriter(stage, tensors, variant.is_for_groups)
        self._known, self._own = self._rewriter.known, self._rewriter.own
        self._tracer = Tracer(variant.masks)
        self._opened: dict[str, Opened] = {}
        self._weights: list[Weight] = []
        self._bases: list[Node] = []
        self._carried: list[Carried] = []
        self._unread_maps: list[_Elements] = []

    def plan(self) -> LockstepPlan:
        stage, sums = self._stage, Sums(self._variant.is_for_groups, self._is_own)
        state = [self._values[slot] for slot in stage.step.parameters]
        sums.add(stage, self, dict(self._values), state, self._tracer)
        if self._unread_maps:
            raise UnsuitableError("a sequence is mapped but not reduced")
        self._prepare(sums.shared)
        finite = [xp.isfinite(xp.sum(Array(base))).node for base in self._bases]
        return LockstepPlan(
            self._variant,
            self._rewriter.finish(sums, all_hold(self._tracer.conditions), finite),
            [x.with_norm() if self._tracer.takes_norms else x for x in self._weights],
            self._memory([*sums.gathered, *(x.following for x in self._carried)]),
            bool(sums.doubts),
            all(opened.takes_one_row for opened in self._opened.values()),
        )

    def constant(self, atom: Any, type_: Type) -> Node:
        _placeholder(type_)
        return apply("constant", value=atom).node

    def compute(self, graph: Graph, arguments: Sequence[Any]) -> list[Node]:
        return self._inline(Opened(graph), arguments, len(graph.results))

    def apply(self, leaf: Leaf, arguments: Sequence[Any]) -> list[Node]:
        if leaf.format == ARRAY_FORMAT:
            return self.compute(array_graphs.runnable(leaf), arguments)
        for part in leaf.type_signature.children:
            list(map(_placeholder, part.atoms))
        if leaf.digest not in self._opened:
            self._opened[leaf.digest] = self._open_leaf(leaf)
        count = len(leaf.type_signature.result.atoms)
        return self._inline(self._opened[leaf.digest], arguments, count)

    def map(self, body: Body, sequence: Any, types: Sequence[Type]) -> _Elements:
        nodes, conditions = self._trace(body, [], self._read(sequence))
        self._unread_maps.append(sequence._replace(nodes=nodes, conditions=conditions))
        return self._unread_maps[-1]

    def cycle(self, sequence: Any, count: Any) -> Any:
        raise UnsuitableError("a loop counts its own steps")

    def reduce(
        self, body: Body, sequence: Any, initial: Sequence[Any], types: Sequence[Type]
    ) -> list[Node]:
        sequence, state = self._read(sequence), list(map(_placeholder, types))
        if any(x.type.static_shape is None for x in state):
            raise UnsuitableError("the state of a loop may change its shape")
        trained = [at for at, first in enumerate(initial) if _is_trained(first, state[at].type)]
        reasons = {
            at: self._why_not_try(initial[at], state[at].type, number)
            for number, at in enumerate(trained, len(self._weights))
        }
        self._own.update(state, sequence.placeholders)
        start = placeholder(OPAQUE).serial
        while True:
            weights = {
                at: FactoredWeight(self._tracer, self._tracer.combination(initial[at]))
                for at, reason in reasons.items()
                if reason is None
            }
            steps = self._steps(body, sequence, initial, state, weights, reasons, start)
            if steps is not None:
                break
        self._add_loop(steps, start)
        self._bases += [base for weight in weights.values() for base in weight.bases]
        self._weights += [
            Weight(state[at].type, weights[at].most_rows, is_table=weights[at].is_table)
            if at in weights
            else Weight(state[at].type, why_formed=reasons[at])
            for at in trained
        ]
        return [weights[at].node if at in weights else x for at, x in enumerate(state)]

    def _why_not_try(self, first: Node, type_: TensorType, number: int) -> str | None:
        if reason := why_not_factor(type_):
            return reason
        terms = self._tracer.combination(first).coefficients()
        if first.type != type_ or any(self._is_own(x) for term in terms for x in term.nodes):
            return "each client starts from its own"
        return "factors would not pay" if number in self._variant.formed else None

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
        outer, self._tracer.conditions = self._tracer.conditions, conditions
        for at, weight in weights.items():
            weight.finish(following[at])
            carried += weight.carried
        done, self._tracer.conditions = all_hold(conditions), outer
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

    def _prepare(self, nodes: Sequence[Node]) -> None:
        wanted = [node for node in dict.fromkeys(nodes) if node not in self._known]
        own = set(filter(self._is_own, wanted))
        for is_for_each in (False, True):
            if results := [node for node in wanted if (node in own) == is_for_each]:
                self._rewriter.compute(results, is_for_each)

    def _inline(self, opened: Opened, arguments: Sequence[Any], count: int) -> list[Node]:
        nodes = (*opened.graph.inputs, *opened.graph.results[:count])
        list(map(_placeholder, (node.type for node in nodes)))
        return self._tracer.inline(opened, arguments, count)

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

    def _is_own(self, node: Node) -> bool:
        return not self._own.isdisjoint(ancestors([node], self._known))

    def _is_own_matrix(self, term: Term) -> bool:
        return isinstance(term, Whole) and self._is_own(term.node)

    def _memory(self, results: Sequence[Node]) -> Memory:
        """The state of a client's loops, and the largest tensors that it computes."""

        def size(node: Node) -> int:
            return math.prod(self._tracer.shape_of(node)) * node.type.dtype.itemsize

        own: set[Node] = set()
        for node in sorted(ancestors(results), key=lambda x: x.serial):
            if node in self._own or not own.isdisjoint(node.operands):
                own.add(node)
        sizes = {True: [0], False: [0]}
        for node in own:
            sizes[node.type.static_shape is None].append(size(node))
        state = [x.current for x in self._carried]
        piled = sum(size(x) for x in state if x.type.static_shape is None)
        fixed = sum(map(size, state)) - piled + max(sizes[False])
        return Memory(fixed, max(sizes[True]) / TRIAL_ROWS[0], piled / TRIAL_ROWS[0])


def _can_be_kept(node: Node) -> bool:
    """Whether a node may be computed before a loop. Libraries need their constants at hand."""
    return node.type.shape is not None and any(x.primitive == INPUT for x in ancestors([node]))


def _placeholder(type_: Type) -> Node:
    if not isinstance(type_, TensorType) or type_.dtype == dtypes.STRING or type_.shape is None:
        raise UnsuitableError(f"the stage handles {type_}")
    return placeholder(type_)


def _input(column: int, type_: Type) -> Node | _Elements:
    if not isinstance(type_, SequenceType):
        return _placeholder(type_)
    placeholders = list(map(_placeholder, type_.element.atoms))
    return _Elements(column, placeholders, placeholders)


def _is_trained(first: Node, type_: TensorType) -> bool:
    """Whether a loop's state is a weight, as opposed to a total or an optimizer's slot."""
    is_given = any(node.primitive == INPUT for node in ancestors([first]))
    return is_given and dtypes.is_floating(type_.dtype)
