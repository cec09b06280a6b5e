"""Graphs of array primitives, and the one way to go through them, on a driver or a worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from fedra.arrays import primitives
from fedra.attributes import as_tuple, cached_property
from fedra.errors import TypeCheckError
from fedra.types import TensorType

INPUT = "input"

_serial_numbers = itertools.count()


@attrs.frozen(eq=False, repr=False)
class Node:
    """One array in a graph: an input, or the result of a primitive. Make one with `bind`.

    Attributes:
        options: The primitive's fixed arguments, such as an axis.
        serial: Is larger for a node that was made later, and so gives the order to run them in.
    """

    primitive: str
    operands: tuple[Node, ...]
    options: Mapping[str, Any]
    type: TensorType
    serial: int = attrs.field(factory=_serial_numbers.__next__, init=False)


def placeholder(type_: TensorType) -> Node:
    return Node(INPUT, (), {}, type_)


def bind(primitive: str, /, *operands: Node, **options: Any) -> Node:
    """The node for a primitive's result. It raises `TypeCheckError` if the operands do not suit."""
    type_ = primitives.result_type(primitive, [x.type for x in operands], **options)
    return Node(primitive, operands, options, type_)


# Gives the value of a node from the values of its operands.
Apply = Callable[[Node, list[Any]], Any]
# For each primitive, a function that takes its operands and then its options by name.
Table = Mapping[str, Callable[..., Any]]


@attrs.frozen(eq=False, slots=False, repr=False)
class Graph:
    """A function from some input nodes to some result nodes."""

    inputs: tuple[Node, ...] = attrs.field(converter=as_tuple)
    results: tuple[Node, ...] = attrs.field(converter=as_tuple)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes that the results depend on, apart from the inputs, each after its operands."""
        inputs, found, pending = set(self.inputs), set(), list(self.results)
        while pending:
            if (node := pending.pop()) not in found and node not in inputs:
                found.add(node)
                pending += node.operands
        if any(node.primitive == INPUT for node in found):
            raise TypeCheckError(
                "An array is used outside the function that it belongs to. "
                "Return it from that function, or pass it as an argument."
            )
        return tuple(sorted(found, key=lambda node: node.serial))

    @cached_property
    def primitives(self) -> frozenset[str]:
        return frozenset(node.primitive for node in self.nodes)

    def evaluate(self, apply: Apply, arguments: Iterable[Any]) -> list[Any]:
        """Gives the results. Each value is let go after its last use."""
        values = dict(zip(self.inputs, arguments, strict=True))
        for node, finished in zip(self.nodes, self._finished_after, strict=True):
            values[node] = apply(node, [values[operand] for operand in node.operands])
            for operand in finished:
                del values[operand]
        return [values[node] for node in self.results]

    def run(self, table: Table, arguments: Iterable[Any]) -> list[Any]:
        """Gives the results, as computed by a backend's own ops."""
        return self.evaluate(
            lambda node, operands: table[node.primitive](*operands, **node.options), arguments
        )

    def rewritten(self, apply: Apply) -> Graph:
        """A graph with the same inputs, in which each node is replaced by what `apply` gives."""
        return Graph(self.inputs, self.evaluate(apply, self.inputs))

    @cached_property
    def _finished_after(self) -> list[list[Node]]:
        needed, finished = set(self.results), []
        for node in reversed(self.nodes):
            finished.append([x for x in dict.fromkeys(node.operands) if x not in needed])
            needed.update(node.operands)
        return finished[::-1]


def copy(node: Node, operands: Sequence[Node]) -> Node:
    """Like `rebind`, but it keeps the node's type as it is."""
    return Node(node.primitive, tuple(operands), node.options, node.type)


def rebind(node: Node, operands: Sequence[Node]) -> Node:
    """The same primitive on other operands. As an `Apply`, it copies one graph into another."""
    return bind(node.primitive, *operands, **node.options)
