"""A framework's leaf as an array graph, so that one analysis serves all formats.

A backend *opens* a leaf on the machine that is to run it. The few ops that the analysis understands
become array primitives. Each of the others becomes a *native* node, which only the backend can run.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array, apply, to_array
from fedra.arrays.extensions import checked
from fedra.arrays.graph import Graph, Node
from fedra.errors import TypeCheckError
from fedra.ir.leaf import Leaf
from fedra.types import TensorType

# These primitives are in no stored graph. `OUTPUT` picks one result of a native op with several.
NATIVE, OUTPUT, ADD_ROWS = "native", "output", "add_rows"
# The type of a native node's value if that is not one tensor of numbers.
OPAQUE = TensorType("bool", None)
# A leaf's shapes are found by giving each of its unknown sizes these values in turn.
TRIAL_ROWS = (2, 3)

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


class UnsuitableError(Exception):
    """The reason that the clients of a stage cannot go in lockstep."""


@attrs.frozen(eq=False)
class Op:
    """What a native node does. If it gives no value, its node is true once it has run.

    Attributes:
        definition: Whatever the backend needs in order to run it.
        is_batchable: Whether the backend runs it well for a group of clients at once.
        is_collective: Whether it then gives one result for them all, as a shape or a check does.
        repeats: Whether each entry of its result is an entry of its first operand.
        waits: How many of its last operands it does not read, but only runs after.
    """

    name: str
    definition: Any
    is_batchable: bool
    is_collective: bool
    repeats: bool
    waits: int = 0


@attrs.frozen(eq=False)
class Opened:
    """The ops of a leaf.

    Attributes:
        graph: Gives the leaf's results, and then conditions that must hold.
        shapes: The shapes that nodes have at the first of the `TRIAL_ROWS`.
        takes_one_row: Whether the graph is also right for a batch of one row.
    """

    graph: Graph
    shapes: Mapping[Node, tuple[int, ...]] = attrs.Factory(dict)
    takes_one_row: bool = True


Opener = Callable[[Leaf], Opened]


def native(op: Op, operands: Sequence[Node], types: Sequence[TensorType]) -> list[Node]:
    """A node for each result of a native op, or one that is true if it has no results."""
    if len(types) < 2:
        return [Node(NATIVE, tuple(operands), {"op": op}, *types or [TensorType("bool")])]
    results = Node(NATIVE, tuple(operands), {"op": op}, OPAQUE)
    return [Node(OUTPUT, (results,), {"index": at}, type_) for at, type_ in enumerate(types)]


def understood(
    meaning: Callable[..., Array | None], operands: Sequence[Any], type_: TensorType
) -> Node | None:
    """An op in array primitives, unless its meaning does not cover such operands."""
    try:
        found = meaning(*(Array(x) if isinstance(x, Node) else x for x in operands))
    except TypeCheckError:
        return None
    return found.node if found is not None and _may_agree(found.node.type, type_) else None


def entrywise(primitive: str) -> Callable[..., Array | None]:
    """The meaning of an arithmetic op, for operands that all libraries treat alike."""

    def meaning(x: Any, *others: Any) -> Array | None:
        if not isinstance(x, Array) or x.dtype not in _FLOATS:
            return None
        rest = [to_array(y, x.dtype) if type(y) in (int, float) else y for y in others]
        is_alike = all(isinstance(y, Array) and y.dtype == x.dtype for y in rest)
        return apply(primitive, x, *rest) if is_alike else None

    return meaning


def product(x: Array, y: Array) -> Array | None:
    are_matrices = is_matrix(x.node.type) and is_matrix(y.node.type)
    return apply("matmul", x, y) if are_matrices else None


def as_declared(result: Node, type_: TensorType) -> Node:
    """A result of a leaf, with the type that the leaf declares for it."""
    if not _may_agree(result.type, type_):
        raise UnsuitableError("a leaf's results do not have its type")
    idle = {"dtype": type_.dtype.name}
    return result if result.type == type_ else Node("astype", (result,), idle, type_)


def _may_agree(first: TensorType, second: TensorType) -> bool:
    if first.dtype != second.dtype or first.shape is None or second.shape is None:
        return first.dtype == second.dtype
    sizes = zip(first.shape, second.shape, strict=False)
    return len(first.shape) == len(second.shape) and all(a == b or None in (a, b) for a, b in sizes)


def common_type(first: TensorType, second: TensorType) -> TensorType:
    """What is the same about a tensor in two trials."""
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return TensorType(first.dtype, None)
    sizes = zip(first.shape, second.shape, strict=True)
    return TensorType(first.dtype, [a if a == b else None for a, b in sizes])


def trial_shape(type_: TensorType, rows: int) -> tuple[int, ...]:
    return tuple(rows if size is None else size for size in type_.shape or ())


def is_matrix(type_: TensorType) -> bool:
    return type_.dtype in _FLOATS and type_.shape is not None and len(type_.shape) == 2


def is_like_a_weight(type_: TensorType) -> bool:
    return is_matrix(type_) and type_.static_shape is not None


def name_of(node: Node) -> str:
    if node.primitive == OUTPUT:
        return name_of(node.operands[0])
    return node.options["op"].name if node.primitive == NATIVE else node.primitive


def add_rows(table: Array, rows: Array, ids: Array) -> Array:
    """A matrix with each of `rows` added to the row whose position is in `ids`."""
    operands = (table.node, rows.node, ids.node)
    return Array(Node(ADD_ROWS, operands, {"shape": table.shape}, table.node.type))


def lookup(table: Array, ids: Array) -> Array | None:
    """The rows of an embedding table."""
    if not is_like_a_weight(table.node.type):
        return None
    return apply("take", table, _within(ids, table.shape[0]), axis=0)


def lookup_gradient(gradient: Array, ids: Array, table: TensorType) -> Array | None:
    """The gradient of an embedding table, from that of the rows that were looked up."""
    if not is_like_a_weight(table) or gradient.ndim != ids.ndim + 1:
        return None
    length, width = trial_shape(table, 0)
    flat = xp.reshape(_within(ids, length), (-1,))
    zeros = xp.zeros((length, width), dtype=table.dtype)
    return add_rows(zeros, xp.reshape(gradient, (-1, width)), flat)


def _within(ids: Array, length: int) -> Array:
    ids = xp.astype(ids, xp.int64)
    safe = ids % length
    return checked(safe, safe == ids, "An index is out of range.")
