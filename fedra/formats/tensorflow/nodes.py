"""The nodes of an op graph. A tensor goes by its node's name and its position, as in `Relu:0`."""

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class Node:
    """One op of a `Graph`.

    Attributes:
        name: Unique in its graph, such as `"dense/MatMul"`.
        op: TensorFlow's name for what it does, such as `"MatMul"`.
        inputs: The tensors that it reads, in order.
        control_inputs: The names of other nodes that must run before it.
        dtypes: The dtype of each output, by name.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    control_inputs: tuple[str, ...]
    dtypes: tuple[str, ...]
    _definition: Any = attrs.field(eq=False, repr=False)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the tensors that it gives."""
        return tuple(f"{self.name}:{index}" for index in range(len(self.dtypes)))

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of its settings, such as a convolution's `strides` or a constant's `value`."""
        from fedra.formats.tensorflow.op_definitions import attributes_of

        return attributes_of(self._definition)


def node_of(edge: str) -> str:
    """The node that an input, such as `^a` or `a:1`, comes from."""
    return edge.removeprefix("^").partition(":")[0]


def tensor_named(name: str) -> str:
    """A node's name stands for its first output."""
    return name if ":" in name else f"{name}:0"


def renamed(edge: str, names: Mapping[str, str]) -> str:
    """The same input, from a node that may have a new name."""
    source = node_of(edge)
    return edge.replace(source, names.get(source, source), 1)
