"""Collects the nodes of a PyTorch graph while the driver records them."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedra.formats.aten.graphs import Graph, Node, Reference

_CHECKS = ("fedra.check", "fedra.require")


class GraphBuilder:
    """A graph to which inputs, constants and nodes can be added in any order."""

    def __init__(self) -> None:
        self._count = 0
        self._inputs: list[Reference] = []
        self._constants: dict[Reference, np.ndarray] = {}
        self._nodes: list[tuple[Node, list[Reference]]] = []

    def input(self) -> Reference:
        self._inputs.append(self._new_value())
        return self._inputs[-1]

    def constant(self, array: np.ndarray) -> Reference:
        value = self._new_value()
        self._constants[value] = array
        return value

    def add(self, op: str, *arguments: Any, **keywords: Any) -> Reference:
        """Adds a node with one output."""
        return self.add_node(Node(op, arguments, keywords, 1))[0]

    def add_node(self, node: Node) -> list[Reference]:
        self._nodes.append((node, [self._new_value() for _ in range(node.outputs)]))
        return self._nodes[-1][1]

    def finish(self, results: Sequence[Reference]) -> Graph:
        """The graph of the nodes that the results and the checks need, numbered in order."""
        needed, kept = set(results), []
        for node, outputs in reversed(self._nodes):
            if node.op in _CHECKS or not needed.isdisjoint(outputs):
                kept.append((node, outputs))
                needed.update(node.references)
        kept.reverse()
        constants = {value: array for value, array in self._constants.items() if value in needed}
        order = [*self._inputs, *constants, *(value for _, outputs in kept for value in outputs)]
        numbers = {value: Reference(number) for number, value in enumerate(order)}

        def renumbered(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return tuple(map(renumbered, argument))
            return numbers[argument] if isinstance(argument, Reference) else argument

        nodes = [
            attrs.evolve(
                node,
                arguments=renumbered(node.arguments),
                keywords={name: renumbered(value) for name, value in node.keywords.items()},
            )
            for node, _ in kept
        ]
        return Graph(len(self._inputs), list(constants.values()), nodes, renumbered(tuple(results)))

    def _new_value(self) -> Reference:
        self._count += 1
        return Reference(self._count)
