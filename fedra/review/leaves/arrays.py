"""Follows values through an array graph."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fedra.arrays.graph import Graph, Node
from fedra.arrays.primitives import ELEMENTWISE, REDUCTIONS
from fedra.arrays.printing import formulas
from fedra.formats import array_graphs
from fedra.ir.leaf import Leaf
from fedra.review import rules
from fedra.review.flows import Flow, declared, mixed
from fedra.review.trail import Trail

_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "minimum": min,
    "maximum": max,
}

_RULES: dict[str, Callable[..., Flow]] = {
    **dict.fromkeys(ELEMENTWISE, lambda *operands, **_: rules.elementwise(*operands)),
    **{name: functools.partial(rules.arithmetic, op) for name, op in _ARITHMETIC.items()},
    **dict.fromkeys(REDUCTIONS, rules.reduced),
    **dict.fromkeys(["min", "max"], functools.partial(rules.reduced, is_extreme=True)),
    **dict.fromkeys(
        ["argmin", "argmax"], lambda x, axis: rules.reduced(x, [axis], is_extreme=True)
    ),
    **dict.fromkeys(["less", "less_equal"], rules.compared),
    **dict.fromkeys(["cumulative_sum", "cumulative_prod"], rules.running),
    "append": lambda *parts: rules.joined(parts, 0),
    "argsort": rules.ranked,
    "bincount": lambda x, length: rules.scattered(Flow(shape=(length,)), x, Flow(), length),
    "bitwise_xor": rules.hashed,
    "broadcast": lambda x, other: rules.elementwise(x, rules.like(other)),
    "checked": lambda x, _condition, **_: x,
    "compress": rules.filtered,
    "concat": lambda *parts, axis: rules.joined(parts, axis),
    "constant": rules.constant,
    "equal": functools.partial(rules.compared, is_equality=True),
    "expand_dims": rules.expanded,
    "full": mixed,
    "matmul": rules.product,
    "permute_dims": rules.permuted,
    "positions": lambda x, axis: rules.positions(rules.shape_of(x)[axis], rules.size_of(x, axis)),
    "reshape": lambda x, kept, shape: rules.reshaped(x, (*rules.shape_of(x)[:kept], *shape)),
    "searchsorted": lambda edges, x, side: rules.bucketed(edges, x),
    "size": rules.size_of,
    "slice": rules.sliced,
    "sort": lambda x, axis: rules.elementwise(x),
    "squeeze": lambda x, axis: rules.squeezed(x, [axis]),
    "take": lambda x, index, axis: rules.taken(x, index, axis, shared=axis),
    "where": rules.chosen,
}


def read(leaf: Leaf) -> Graph:
    array_graphs.runnable(leaf)  # It checks that the graph has the leaf's type.
    return array_graphs.read(leaf.payload)


def follow(graph: Graph, arguments: Sequence[Flow], trail: Trail) -> list[Flow]:
    def apply(node: Node, operands: list[Any]) -> Flow:
        if node.primitive == "checked":
            trail.check(operands[1])
        (result,) = trail.apply(
            node.primitive, operands, lambda: _RULES[node.primitive](*operands, **node.options)
        )
        return declared(result, node.type)

    return graph.evaluate(apply, arguments)


def contents(graph: Graph) -> Iterator[str]:
    return formulas(graph)
