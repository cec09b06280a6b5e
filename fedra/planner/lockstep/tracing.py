"""Copies the graphs of a stage's steps into one, for the planner on a driver or a worker.

Beside each matrix's ordinary node, it keeps what the matrix is as a `Combination`. Where a rule can
use that in place of the node, it does. Any other op reads the node, so the graph is right whatever
the ops are. A matrix whose node nothing reads is never formed.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

import attrs

from fedra import ordering
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array, to_array
from fedra.arrays.extensions import checked
from fedra.arrays.graph import Graph, Node, copy
from fedra.planner.lockstep.factors import (
    Combination,
    Factor,
    Outer,
    Whole,
    is_transpose,
    transposed,
)
from fedra.planner.lockstep.opened import (
    ADD_ROWS,
    NATIVE,
    TRIAL_ROWS,
    Opened,
    is_like_a_weight,
    is_matrix,
    trial_shape,
)


def ancestors(nodes: Iterable[Node], known: Collection[Node] = ()) -> list[Node]:
    """Some nodes and all that they are computed from, as far back as those that are known."""
    return list(ordering.breadth_first(nodes, lambda x: () if x in known else x.operands))


def graph_of(results: Sequence[Node], known: Collection[Node]) -> Graph:
    return Graph([node for node in ancestors(results, known) if node in known], results)


def all_hold(conditions: Iterable[Node]) -> Node:
    """A node that fails unless some conditions hold."""
    done = to_array(True)
    for condition in dict.fromkeys(conditions):
        done = checked(done, Array(condition), "A check failed.")
    return done.node


@attrs.define
class Tracer:
    """The graph of a stage, as far as it has been copied.

    Attributes:
        masks: Whether the factors of a client whose weight is 0 are set to zero.
        conditions: The nodes that must be true, since they were last taken away.
        is_in_loop: Whether a loop's body is being copied.
        unformed: The nodes that would form a factored weight, or something computed from one.
        takes_norms: Whether the norm of such a matrix has been found from its factors.
    """

    masks: bool
    conditions: list[Node] = attrs.Factory(list)
    is_in_loop: bool = False
    unformed: set[Node] = attrs.Factory(set)
    takes_norms: bool = False
    _combinations: dict[Node, Combination] = attrs.Factory(dict)
    _shapes: dict[Node, tuple[int, ...]] = attrs.Factory(dict)

    def inline(self, opened: Opened, arguments: Sequence[Node], count: int) -> list[Node]:
        """Copies a graph, and returns its first `count` results."""

        def add(node: Node, operands: list[Node]) -> Node:
            new = self._add(copy(node, operands))
            if node in opened.shapes:
                self._shapes.setdefault(new, opened.shapes[node])
            return new

        results = opened.graph.evaluate(add, arguments)
        self.conditions += results[count:]
        return results[:count]

    def factored(self, combination: Combination) -> Node:
        """The node of a matrix that should not be formed."""
        # This idle cast makes a node of its own, even if the matrix is one that exists.
        idle = {"dtype": combination.type.dtype.name}
        node = Node("astype", (combination.matrix().node,), idle, combination.type)
        self._combinations[node] = combination
        self.unformed.add(node)
        return node

    def combination(self, node: Node) -> Combination:
        if node in self._combinations:
            return self._combinations[node]
        is_zero = node.primitive == "full" and _is_constant_zero(node.operands[0])
        return Combination(node.type, () if is_zero else [(Whole(node), 1.0)])

    def shape_of(self, node: Node) -> tuple[int, ...]:
        """An estimate of a node's shape, for a batch of as many rows as the first trial had."""
        if node in self._shapes:
            return self._shapes[node]
        if node.primitive == "permute_dims":
            shape = self.shape_of(node.operands[0])
            return tuple(shape[axis] for axis in node.options["axes"])
        shape = trial_shape(node.type, TRIAL_ROWS[0])
        if node.primitive == "reshape" and shape and all(shape):
            return math.prod(self.shape_of(node.operands[0])) // math.prod(shape[1:]), *shape[1:]
        return shape

    def note_shape(self, node: Node, shape: tuple[int, ...]) -> None:
        self._shapes[node] = shape

    def _add(self, node: Node) -> Node:
        if node.primitive == "checked":
            self.conditions.append(node.operands[1])
            return node.operands[0]
        if is_transpose(node) and is_transpose(node.operands[0]):
            return node.operands[0].operands[0]
        if node.primitive in _READERS and (found := _READERS[node.primitive](self, node)):
            return found
        is_linear = is_like_a_weight(node.type) and node.primitive in _MAKERS
        if is_linear and (made := _MAKERS[node.primitive](self, node)):
            self._combinations[node] = made
            if not self.unformed.isdisjoint(node.operands):
                self.unformed.add(node)
        return node


def _is_constant_zero(node: Node) -> bool:
    return node.primitive == "constant" and not node.options["value"].any()


def _scalar_in(node: Node) -> Array | None:
    """The scalar that each entry of a node is, if that is known."""
    while node.type.shape != ():
        repeats = node.primitive == NATIVE and node.options["op"].repeats
        if not (repeats or node.primitive in ("full", "broadcast")):
            return None
        node = node.operands[0]
    return Array(node)


def _product(tracer: Tracer, node: Node) -> Node | None:
    x, y = node.operands
    if not (is_matrix(x.type) and is_matrix(y.type)):
        return None
    if y in tracer.unformed:
        return _unless_overflowed(tracer, tracer.combination(y).after(Factor(x)), y, x).node
    if x in tracer.unformed:
        flipped = tracer.combination(x).transposed().after(Factor(transposed(Array(y)).node))
        return transposed(_unless_overflowed(tracer, flipped, x, y)).node
    return None


def _lookup(tracer: Tracer, node: Node) -> Node | None:
    table, ids = map(Array, node.operands)
    if table.node not in tracer.unformed or node.options["axis"] or None in ids.shape[1:]:
        return None
    flat = Factor(xp.reshape(ids, (-1,)).node, table.shape[0])
    rows = tracer.combination(table.node).after(flat)
    shape = (-1, *ids.shape[1:], table.shape[1]) if ids.ndim else (table.shape[1],)
    return xp.reshape(rows, shape).node


def _sum(tracer: Tracer, node: Node) -> Node | None:
    # In a loop, going through all the factors at each step would cost more than the matrix does.
    if tracer.is_in_loop or node.type.shape != ():
        return None
    (x,) = node.operands
    if x in tracer.unformed:
        return _unless_overflowed(tracer, tracer.combination(x).total(), x).node
    is_square = x.primitive == "multiply" and x.operands[0] is x.operands[1]
    if is_square and x.operands[0] in tracer.unformed:
        tracer.takes_norms = True
        norm = tracer.combination(x.operands[0]).squared_norm()
        return _unless_overflowed(tracer, norm, x.operands[0]).node
    return None


def _unless_overflowed(tracer: Tracer, result: Array, unformed: Node, *others: Node) -> Array:
    """What was found from a matrix's factors, and a check that they did not overflow on the way.

    The product of two rows of 1e20 does, even if the formed matrix would give a finite result.
    """
    terms = [x for x in tracer.combination(unformed).coefficients() if isinstance(x, Outer)]
    if not terms:
        return result
    is_right = xp.isfinite(xp.sum(result))
    if tracer.masks:  # What comes of a number that is not finite would be so in any case.
        dense = (factor.node for term in terms for factor in term if not factor.is_one_hot)
        for operand in map(Array, (*dense, *others)):
            is_right |= ~xp.all(xp.isfinite(operand))
    return checked(result, is_right, "A product of factors overflows.")


def _outer(tracer: Tracer, node: Node) -> Combination | None:
    x, y = node.operands
    if not (is_matrix(x.type) and is_matrix(y.type)):
        return None
    term = Outer(Factor(transposed(Array(x)).node), Factor(y))
    return Combination(node.type, [(term, 1.0)])


def _with_rows(tracer: Tracer, node: Node) -> Combination:
    table, rows, ids = node.operands
    term = Outer(Factor(ids, node.options["shape"][0]), Factor(rows))
    return tracer.combination(table) + Combination(node.type, [(term, 1.0)])


def _scaled(tracer: Tracer, node: Node) -> Combination | None:
    return _with_scalar(lambda x, weight: x.scaled(weight, tracer.masks))(tracer, node)


def _of_matrices(function: Callable[..., Combination]) -> Callable[..., Combination | None]:
    def make(tracer: Tracer, node: Node) -> Combination | None:
        if any(x.type != node.type for x in node.operands):
            return None
        return function(*map(tracer.combination, node.operands))

    return make


def _with_scalar(
    function: Callable[[Combination, Array], Combination], is_symmetric: bool = False
) -> Callable[..., Combination | None]:
    def make(tracer: Tracer, node: Node) -> Combination | None:
        orders = [node.operands, node.operands[::-1]] if is_symmetric else [node.operands]
        for matrix, other in orders:
            if matrix.type == node.type and (scalar := _scalar_in(other)) is not None:
                return function(tracer.combination(matrix), scalar)
        return None

    return make


def _transposed(tracer: Tracer, node: Node) -> Combination:
    combination = tracer.combination(node.operands[0])
    return combination.transposed() if node.options["axes"] == (1, 0) else combination


def _cast(tracer: Tracer, node: Node) -> Combination | None:
    (x,), dtype = node.operands, node.type.dtype
    is_exact = is_like_a_weight(x.type) and x.type.dtype.itemsize <= dtype.itemsize
    return tracer.combination(x).widened(dtype) if is_exact else None


# These give a node that does not read the unformed matrices among the operands.
_READERS: dict[str, Callable[[Tracer, Node], Node | None]] = {
    "matmul": _product,
    "take": _lookup,
    "sum": _sum,
}
# These say what a matrix is as a combination.
_MAKERS: dict[str, Callable[[Tracer, Node], Combination | None]] = {
    "matmul": _outer,
    ADD_ROWS: _with_rows,
    "add": _of_matrices(Combination.__add__),
    "subtract": _of_matrices(Combination.__sub__),
    "negative": _of_matrices(Combination.__neg__),
    "multiply": _with_scalar(Combination.__mul__, is_symmetric=True),
    "divide": _with_scalar(lambda combination, divisor: combination * (1 / divisor)),
    "scale": _scaled,
    "permute_dims": _transposed,
    "astype": _cast,
}
