"""Follows which tensors share memory, so that the driver can record in-place ops as pure ones.

Writing to a view gives a new value for the tensor that it is a view of. Any other view of that
tensor is then made again from the new value, when it is next read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from fedra.errors import TypeCheckError
from fedra.formats.aten.graphs import Reference
from fedra.language.torch_capture.builder import GraphBuilder

# A tensor that is the same as another, as after `detach`, is a view by this op.
SAME = "same"

_RESHAPES = ("reshape.default", "squeeze.dim", "squeeze.dims", "unsqueeze.default")
_SCATTERS = {
    "diagonal.default": "diagonal_scatter.default",
    "select.int": "select_scatter.default",
    "slice.Tensor": "slice_scatter.default",
}


@attrs.define(eq=False)
class Alias:
    """What the graph knows of one tensor.

    Attributes:
        shape: Gives the tensor's shape as an argument of a node.
        base: If it is a view, the tensor of which it is one, by `op` with `arguments`.
        base_value: The value that the base had when this one was worked out.
    """

    value: Reference
    shape: Callable[[], tuple[Any, ...]]
    base: Alias | None = None
    op: str = SAME
    arguments: tuple[Any, ...] = ()
    base_value: Reference | None = None

    def view(self, shape: Callable[[], tuple[Any, ...]], op: str, *arguments: Any) -> Alias:
        """A view of this tensor. Its node is added when it is first read."""
        return Alias(self.value, shape, self, op, arguments)

    def read(self, graph: GraphBuilder) -> Reference:
        if self.base is not None and (current := self.base.read(graph)) != self.base_value:
            self.base_value = current
            self.value = (
                current if self.op == SAME else graph.add(self.op, current, *self.arguments)
            )
        return self.value

    def write(self, graph: GraphBuilder, value: Reference) -> None:
        if self.base is not None:
            self.base.write(graph, self._within_base(graph, self.base, value))
            self.base_value = self.base.read(graph)
        self.value = value

    def _within_base(self, graph: GraphBuilder, base: Alias, value: Reference) -> Reference:
        """The value of the base, once this view of it has a new one."""
        if self.op == SAME:
            return value
        if self.op in _RESHAPES:
            return graph.add("reshape.default", value, base.shape())
        if self.op in ("t.default", "transpose.int"):
            return graph.add(self.op, value, *self.arguments)
        if self.op == "permute.default":
            axes = [axis % len(self.arguments[0]) for axis in self.arguments[0]]
            return graph.add(self.op, value, tuple(map(axes.index, range(len(axes)))))
        if self.op in _SCATTERS:
            return graph.add(_SCATTERS[self.op], base.read(graph), value, *self.arguments)
        raise TypeCheckError(
            f"The code writes to a tensor that came from {self.op.partition('.')[0]}, and so "
            "shares its memory. Clone it first."
        )
