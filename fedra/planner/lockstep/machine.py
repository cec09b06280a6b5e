"""Traces a client stage into one graph, for the planner on a driver or a worker."""

import abc
import math
from collections.abc import Sequence
from typing import Any

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array, apply
from fedra.arrays.graph import INPUT, Graph, Node, placeholder
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir.leaf import Leaf
from fedra.planner.lockstep.opened import TRIAL_ROWS, Opened, Opener, UnsuitableError
from fedra.planner.lockstep.plans import LockstepPlan, Memory, Variant, Weight
from fedra.planner.lockstep.rewriting import Rewriter
from fedra.planner.lockstep.sums import Sums
from fedra.planner.lockstep.tracing import Tracer, all_hold, ancestors
from fedra.planner.lockstep.weights import Carried, why_not_factor
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Body, Slot
from fedra.types import SequenceType, TensorType, Type, dtypes


class PlanningMachine(abc.ABC):
    """A machine whose values are the nodes of one graph. A subclass deals with the loops."""

    def __init__(self, stage: ClientStage, open_leaf: Opener, variant: Variant) -> None:
        self._stage, self._open_leaf, self._variant = stage, open_leaf, variant
        own_tensors = (slot for slot in stage.inputs if not isinstance(slot.type, SequenceType))
        given = (*stage.shared, *stage.step.parameters, *own_tensors)
        self._values: dict[Slot, Any] = {slot: placeholder_of(slot.type) for slot in given}
        self._rewriter = Rewriter(stage, dict(self._values), variant.is_for_groups)
        self._known, self._own = self._rewriter.known, self._rewriter.own
        self._tracer = Tracer(variant.masks)
        self._opened: dict[str, Opened] = {}
        self._weights: list[Weight] = []
        self._bases: list[Node] = []
        self._carried: list[Carried] = []
        # The number of rows in a batch, in the shapes that the tracer knows.
        self._rows = TRIAL_ROWS[0]

    def plan(self) -> LockstepPlan:
        stage, sums = self._stage, Sums(self._variant.is_for_groups, self._is_own)
        state = [self._values[slot] for slot in stage.step.parameters]
        sums.add(stage, self, dict(self._values), state, self._tracer)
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
        placeholder_of(type_)
        return apply("constant", value=atom).node

    def compute(self, graph: Graph, arguments: Sequence[Any]) -> list[Node]:
        return self._inline(Opened(graph), arguments, len(graph.results))

    def apply(self, leaf: Leaf, arguments: Sequence[Any]) -> list[Node]:
        if leaf.format == ARRAY_FORMAT:
            return self.compute(array_graphs.runnable(leaf), arguments)
        for part in leaf.type_signature.children:
            list(map(placeholder_of, part.atoms))
        if leaf.digest not in self._opened:
            self._opened[leaf.digest] = self._open_leaf(leaf)
        count = len(leaf.type_signature.result.atoms)
        return self._inline(self._opened[leaf.digest], arguments, count)

    @abc.abstractmethod
    def map(self, body: Body, sequence: Any, types: Sequence[Type]) -> Any: ...

    @abc.abstractmethod
    def reduce(
        self, body: Body, sequence: Any, initial: Sequence[Any], types: Sequence[Type]
    ) -> list[Node]: ...

    def cycle(self, sequence: Any, count: Any) -> Any:
        raise UnsuitableError("a loop counts its own steps")

    def _trained_among(
        self, initial: Sequence[Node], types: Sequence[TensorType]
    ) -> dict[int, str | None]:
        """The position of each weight in a loop's state, and why not to try factors for it."""
        trained = [at for at, first in enumerate(initial) if _is_trained(first, types[at])]
        return {
            at: self._why_not_try(initial[at], types[at], number)
            for number, at in enumerate(trained, len(self._weights))
        }

    def _why_not_try(self, first: Node, type_: TensorType, number: int) -> str | None:
        if reason := why_not_factor(type_):
            return reason
        terms = self._tracer.combination(first).coefficients()
        if first.type != type_ or any(self._is_own(x) for term in terms for x in term.nodes):
            return "each client starts from its own"
        return "factors would not pay" if number in self._variant.formed else None

    def _prepare(self, nodes: Sequence[Node]) -> None:
        wanted = [node for node in dict.fromkeys(nodes) if node not in self._known]
        own = set(filter(self._is_own, wanted))
        for is_for_each in (False, True):
            if results := [node for node in wanted if (node in own) == is_for_each]:
                self._rewriter.compute(results, is_for_each)

    def _inline(self, opened: Opened, arguments: Sequence[Any], count: int) -> list[Node]:
        nodes = (*opened.graph.inputs, *opened.graph.results[:count])
        list(map(placeholder_of, (node.type for node in nodes)))
        return self._tracer.inline(opened, arguments, count)

    def _is_own(self, node: Node) -> bool:
        return not self._own.isdisjoint(ancestors([node], self._known))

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
        looped = own.intersection(ancestors(x.following for x in self._carried))
        by_rows = [node for node in looped if node.type.static_shape is None]
        # A lookup reads only a few rows of its table.
        read = (x for node in by_rows if node.primitive != "take" for x in node.operands)
        return Memory(
            fixed,
            per_batch_row=max(sizes[True]) / TRIAL_ROWS[0],
            per_piled_row=piled / self._rows,
            per_row_and_op=sum(map(size, by_rows)) / TRIAL_ROWS[0] / max(1, len(looped)),
            shared=max((size(x) for x in read if x not in own), default=0),
        )


def placeholder_of(type_: Type) -> Node:
    if not isinstance(type_, TensorType) or type_.dtype == dtypes.STRING or type_.shape is None:
        raise UnsuitableError(f"the stage handles {type_}")
    return placeholder(type_)


def _is_trained(first: Node, type_: TensorType) -> bool:
    """Whether a loop's state is a weight, as opposed to a total or an optimizer's slot."""
    is_given = any(node.primitive == INPUT for node in ancestors([first]))
    return is_given and dtypes.is_floating(type_.dtype)
