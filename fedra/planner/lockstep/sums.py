"""Adds clients to a shard's partial aggregates, for the planner on a driver or a worker.

Each client is added to an empty state of its own, and those of a group are then reduced to one. For
a matrix that is kept as factors, that is a single product of all the clients' rows. A *lane* is one
tensor of the state.
"""

from collections.abc import Callable, Iterator, Sequence

import attrs

from fedra.arrays import batching
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array, to_array
from fedra.arrays.extensions import scale
from fedra.arrays.graph import Node, placeholder
from fedra.planner.accumulators import FLOAT32
from fedra.planner.lockstep.factors import Combination, Factor, Outer
from fedra.planner.lockstep.opened import UnsuitableError, add_rows
from fedra.planner.lockstep.tracing import Tracer
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Block, Environment, Machine, Slot, holds_few_numbers

_COMBINERS = {"sum": (xp.sum, xp.add), "min": (xp.min, xp.minimum), "max": (xp.max, xp.maximum)}


@attrs.define
class Sums:
    """The end of a stage, for one client or for a group.

    Attributes:
        gathered: For each node whose values a group adds up, a placeholder for all those values.
        shared: The matrices in the sums that all clients share.
        results: The next value of each lane, and then the outputs.
        addends: For each large lane to which one float32 tensor is added, that tensor.
        doubts: Conditions that fail if a sum is infinite or NaN, where it is found in less
            precision or in another order than the stage says.
    """

    _is_for_groups: bool
    _is_own: Callable[[Node], bool]
    gathered: dict[Node, Node] = attrs.Factory(dict)
    shared: list[Node] = attrs.Factory(list)
    results: list[Node] = attrs.Factory(list)
    addends: dict[int, Node] = attrs.Factory(dict)
    doubts: list[Node] = attrs.Factory(list)

    def add(
        self,
        stage: ClientStage,
        machine: Machine,
        values: Environment,
        state: Sequence[Node],
        tracer: Tracer,
    ) -> None:
        """Evaluates a stage's step, and adds what it gives to a state."""
        step, narrow = stage.step, _narrow_addends(stage)
        block = Block(step.parameters, step.steps, (*step.results, *narrow.values()))
        results = block.evaluate(machine, values, stage.start.evaluate(machine, values, ()))
        if not all(isinstance(result, Node) for result in results):
            raise UnsuitableError("the stage gives a sequence")
        own = dict(enumerate(results)) | dict(
            zip(narrow, results[len(step.results) :], strict=True)
        )
        combiners = map(str, stage.combiners)
        for lane, (total, combiner) in enumerate(zip(map(Array, state), combiners, strict=True)):
            reduce, combine = _COMBINERS[combiner]
            if combiner == "sum" and own[lane] in tracer.unformed:
                terms = list(self._summed_terms(tracer.combination(own[lane])))
                following = self._with_terms(lane, total, terms)
            elif lane in narrow and self._is_for_groups:
                following = self._with_terms(lane, total, [self._reduced(Array(own[lane]))])
            elif lane in narrow:  # This is what the stage itself adds, so there is no doubt.
                self.addends[lane] = own[lane]
                following = total + xp.astype(Array(own[lane]), total.dtype)
            else:
                following = combine(total, self._reduced(Array(own[lane]), reduce))
            self.results.append(following.node)
        self.results += [self.of_group(x) for x in results[len(state) : len(step.results)]]

    def of_group(self, node: Node) -> Node:
        """The values that a group's clients have for a node, along a new first axis."""
        if not self._is_for_groups:
            return node
        return self.gathered.setdefault(node, placeholder(batching.batched_type(node.type)))

    def _reduced(self, x: Array, reduce: Callable[..., Array] = xp.sum) -> Array:
        return reduce(Array(self.of_group(x.node)), axis=0) if self._is_for_groups else x

    def _with_terms(self, lane: int, total: Array, terms: Sequence[Array | Outer]) -> Array:
        """A lane after some matrices, or the rows of embedding tables, have been added to it."""
        parts = [term for term in terms if isinstance(term, Array)]
        for ids, factor in (term for term in terms if isinstance(term, Outer)):
            rows = factor.matrix(total.dtype)
            total = add_rows(total, rows, Array(ids.node))
            self._doubt(rows)
        if not parts:
            return total
        summed = sum(parts[1:], parts[0])
        self._doubt(summed)
        if len(parts) == len(terms) and summed.dtype == FLOAT32:
            self.addends[lane] = summed.node
        return total + xp.astype(summed, total.dtype)

    def _summed_terms(self, combination: Combination) -> Iterator[Array | Outer]:
        shape, dtype = combination.shape, combination.type.dtype
        for term, coefficient in combination.coefficients().items():
            if isinstance(term, Outer):
                stacked = Outer(*map(self._stacked, term.scaled(coefficient, shape, dtype), shape))
                yield stacked if stacked.left.is_one_hot else stacked.matrix(dtype)
            elif self._is_own(term.node):
                yield self._reduced(scale(term.matrix(dtype), to_array(coefficient, dtype)))
            else:
                self.shared.append(term.node)
                yield scale(term.matrix(dtype), self._reduced(to_array(coefficient, dtype)))

    def _stacked(self, factor: Factor, width: int) -> Factor:
        """The rows of all the clients of a group."""
        if not self._is_for_groups:
            return factor
        shape = (-1,) if factor.is_one_hot else (-1, width)
        return factor._replace(node=xp.reshape(Array(self.of_group(factor.node)), shape).node)

    def _doubt(self, part: Array) -> None:
        self.doubts.append(xp.isfinite(xp.sum(part)).node)


def _narrow_addends(stage: ClientStage) -> dict[int, Slot]:
    """The lanes that are plain sums of large float32 tensors, with what each client adds.

    A group's values are summed in float32, and only that sum is widened.
    """
    found, first_lane = {}, 0
    for fold in stage.folds:
        for addend in fold.addends:
            is_float32 = getattr(addend.value.type, "dtype", None) == FLOAT32
            if is_float32 and addend.weight is None and not holds_few_numbers(addend.value):
                found[first_lane + addend.lane] = addend.value
        first_lane += len(fold.outputs)
    return found
