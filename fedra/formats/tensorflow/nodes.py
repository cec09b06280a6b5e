"""The nodes of an op graph and the names of its edges, for the driver and for workers.

A tensor is named by its node and its position among that node's outputs, as in `Relu:0`. An edge is
an entry in a node's inputs: either a tensor, or a control dependency such as `^Assert`.
"""

import itertools
from collections.abc import Container, Iterable, Mapping
from typing import Any

import attrs

from fedra import ordering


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
        """The names of its output tensors."""
        return tuple(f"{self.name}:{index}" for index in range(len(self.dtypes)))

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of its attributes, such as a convolution's `strides` or a constant's `value`."""
        from fedra.formats.tensorflow.op_definitions import attributes_of

        return attributes_of(self._definition)


def node_of(edge: str) -> str:
    """The name of the node that an edge, such as `^a` or `a:1`, comes from."""
    return edge.removeprefix("^").partition(":")[0]


def tensor_named(name: str) -> str:
    """The full name of a tensor. A node's name alone means its first output."""
    return name if ":" in name else f"{name}:0"


def renamed(edge: str, names: Mapping[str, str]) -> str:
    """The same edge after its source node has been renamed according to `names`."""
    source = node_of(edge)
    return edge.replace(source, names.get(source, source), 1)


def unused_name(wanted: str, taken: Container[str]) -> str:
    """The wanted name if it is free, and otherwise that name with a number added."""
    names = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(1)))
    return next(name for name in names if name not in taken)


def needed_names(definitions: Mapping[str, Any], roots: Iterable[str]) -> set[str]:
    """The names of the roots and of all nodes that they depend on, given `NodeDef`s by name."""
    return set(ordering.breadth_first(roots, lambda name: map(node_of, definitions[name].input)))
