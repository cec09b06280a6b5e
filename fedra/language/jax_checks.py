"""Settles the checks of an array graph while the driver traces it into a JAX leaf.

An exported JAX function cannot raise an error. So a check is honoured only if constants and shapes
show that it always holds, and any other is refused.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import export
from jax.errors import InconclusiveDimensionOperation

from fedra.arrays.graph import Node
from fedra.backends.numpy import ops
from fedra.errors import TypeCheckError

# JAX knows that a symbolic size is at least 1, and can work these out from that.
_ON_SYMBOLS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": lambda condition, x, y: x if condition else y,
}


class UnsuitableGraphError(TypeCheckError):
    """The error for an array graph that JAX code cannot compute faithfully."""


class Facts:
    """What is known of the nodes of one graph before it runs. Note each node in turn."""

    def __init__(self) -> None:
        self._operand_shapes: dict[Node, Sequence[Any]] = {}
        self._known: dict[Node, Any] = {}

    def note(self, node: Node, operands: Sequence[Any]) -> None:
        """Records the shapes of a node's operands, and raises if it is a check that may fail."""
        self._operand_shapes[node] = [x.shape for x in operands]
        if node.primitive != "checked":
            return
        condition, message = self._value_of(node.operands[1]), node.options["message"]
        if condition is None:
            raise UnsuitableGraphError(
                f"JAX code cannot raise an error, so it cannot make the check {message!r}"
            )
        if not np.all(condition):
            raise UnsuitableGraphError(f"the check {message!r} would always fail")

    def _value_of(self, node: Node) -> Any:
        """The value of a node, which may be a symbolic size, or None if it depends on an input."""
        if node not in self._known:
            self._known[node] = self._compute(node) if node in self._operand_shapes else None
        return self._known[node]

    def _compute(self, node: Node) -> Any:
        if node.primitive in ("size", "positions"):
            size = self._operand_shapes[node][0][node.options["axis"]]
            if node.primitive == "positions":
                return None if export.is_symbolic_dim(size) else np.arange(size, dtype=np.int64)
            return size if export.is_symbolic_dim(size) else np.int64(size)
        operands = []
        for operand in node.operands:
            if (value := self._value_of(operand)) is None:
                return None
            operands.append(value)
        if not any(map(export.is_symbolic_dim, operands)):
            with ops.running():
                return ops.OPS[node.primitive](*operands, **node.options)
        if node.primitive not in _ON_SYMBOLS or node.type.shape != ():
            return None
        try:
            sizes = [x if export.is_symbolic_dim(x) else int(x) for x in operands]
            result = _ON_SYMBOLS[node.primitive](*sizes)
        except InconclusiveDimensionOperation:
            return None
        return result if export.is_symbolic_dim(result) else np.asarray(result, node.type.dtype)
