"""Turns a graph for one client into one for a group, for the planner on a driver or a worker.

It adds rules for the nodes of opened leaves to those of `arrays.batching`.
"""

from collections.abc import Callable, Sequence

from fedra.arrays import batching
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.batching import Operand
from fedra.arrays.extensions import positions
from fedra.arrays.graph import Graph, Node, copy, placeholder
from fedra.planner.lockstep.opened import (
    ADD_ROWS,
    NATIVE,
    OPAQUE,
    OUTPUT,
    UnsuitableError,
    add_rows,
    as_declared,
    name_of,
)
from fedra.types import TensorType

# The type of a vector with an entry for each client of a group.
MEMBERS = TensorType("int64", [None])


def batched(graph: Graph, are_batched: Sequence[bool]) -> Graph:
    """A graph that takes a group's members and then the inputs. All its results are batched."""
    pairs = zip(graph.inputs, are_batched, strict=True)
    given = [(Array(placeholder(_type_of(x, is_batched))), is_batched) for x, is_batched in pairs]
    members = placeholder(MEMBERS)
    _, *results = batching.all_batched([(Array(members), True), *graph.evaluate(_apply, given)])
    return Graph([members, *(x.node for x, _ in given)], [x.node for x in results])


def _apply(node: Node, operands: list[Operand]) -> Operand:
    if not any(is_batched for _, is_batched in operands):
        return Array(copy(node, [x.node for x, _ in operands])), False
    if node.primitive in _RULES:
        return _RULES[node.primitive](node, *operands)
    if not batching.can_batch(node):
        raise _refusal(node)
    result, is_batched = batching.apply_rule(node, operands)
    return Array(as_declared(result.node, _type_of(node, is_batched))), is_batched


def _type_of(node: Node, is_batched: bool) -> TensorType:
    return batching.batched_type(node.type) if is_batched and node.type != OPAQUE else node.type


def _refusal(node: Node) -> UnsuitableError:
    return UnsuitableError(f"{name_of(node)} runs for one client at a time")


def _native(node: Node, *operands: Operand) -> Operand:
    op = node.options["op"]
    are_batched = [is_batched for _, is_batched in operands[: len(operands) - op.waits]]
    if any(are_batched) and not op.is_batchable:
        raise _refusal(node)
    is_batched = any(are_batched) and not op.is_collective
    given, options = tuple(x.node for x, _ in operands), {"op": op, "are_batched": are_batched}
    return Array(Node(NATIVE, given, options, _type_of(node, is_batched))), is_batched


def _output(node: Node, results: Operand) -> Operand:
    return Array(Node(OUTPUT, (results[0].node,), node.options, _type_of(node, True))), True


def _add_rows(node: Node, *operands: Operand) -> Operand:
    """The clients' tables are laid end to end."""
    tables, rows, ids = batching.all_batched(operands)
    _, length, width = tables.shape
    ids = xp.reshape(ids + length * positions(ids)[:, None], (-1,))
    added = add_rows(xp.reshape(tables, (-1, width)), xp.reshape(rows, (-1, width)), ids)
    return xp.reshape(added, (-1, length, width)), True


_RULES: dict[str, Callable[..., Operand]] = {NATIVE: _native, OUTPUT: _output, ADD_ROWS: _add_rows}
