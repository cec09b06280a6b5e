"""Makes a changed copy of a graph. What is not replaced keeps its name."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedra import ordering
from fedra.formats.tensorflow import op_definitions
from fedra.formats.tensorflow.graph_defs import EFFECTS, NodeDef
from fedra.formats.tensorflow.inlining import unused_name
from fedra.formats.tensorflow.nodes import Node, node_of, renamed
from fedra.graph import pruning
from fedra.graph.structure import OpGraph
from fedra.ir.leaf import Leaf


class Draft:
    """Collects changes to a graph. Nodes and tensors go by their names in that graph."""

    def __init__(self, graph: OpGraph) -> None:
        self._graph = graph
        self._nodes: dict[str, NodeDef] = {}
        self._functions: list[Any] = []
        for name in graph.nodes:
            self._add(name, graph.definitions[name])

    def constant(self, name: str, value: np.ndarray) -> str:
        """Adds a constant, and gives its tensor."""
        name = unused_name(name, self._nodes)
        self._nodes[name] = constant_node(name, value)
        return f"{name}:0"

    def call(
        self, leaf: Leaf, inputs: Sequence[str], scope: str, waits: Iterable[str] = ()
    ) -> list[str]:
        """Adds the nodes of a leaf, and gives the tensors of its results."""
        callee = OpGraph(leaf)
        names = {}
        for name in callee.nodes:
            names[name] = unused_name(f"{scope}/{name.removeprefix('fedra_')}", self._nodes)
            self._add(names[name], callee.definitions[name])
        for name, new in names.items():
            edges = callee.definitions[name].input
            self._nodes[new].input[:] = [renamed(edge, names) for edge in edges]
        waited = [f"^{name}" for name in waits]
        for port, tensor in zip(callee.inputs, inputs, strict=True):
            name = names[node_of(port)]
            self._nodes[name] = pruning.identity(name, [tensor, *waited], callee.dtype_of(port))
        self._functions += callee.functions.values()
        return [f"{names[node_of(port)]}:0" for port in callee.outputs]

    def set_input(self, node: Node, index: int, tensor: str) -> None:
        self._nodes[node.name].input[index] = tensor

    def redirect(self, old: str, new: str, readers: Iterable[Node]) -> None:
        """Has some of the nodes that read one tensor read another."""
        for reader in readers:
            for index, tensor in enumerate(reader.inputs):
                if tensor == old:
                    self.set_input(reader, index, new)

    def set_waits(self, node: Node, names: Iterable[str]) -> None:
        self._nodes[node.name].input[len(node.inputs) :] = [f"^{name}" for name in names]

    def replace(self, node: Node, op: str, inputs: Sequence[str]) -> None:
        """Makes a node another op, whose only required attribute is the type of its outputs."""
        waits = (f"^{name}" for name in node.control_inputs)
        new = self._nodes[node.name] = pruning.identity(
            node.name, [*inputs, *waits], node.dtypes[0]
        )
        new.op = op
        if op == "IdentityN":
            new.attr["T"].list.type[:] = map(op_definitions.dtype_number, node.dtypes)

    def finish(self) -> OpGraph:
        """The new graph, without the nodes that nothing needs any more."""
        graph = self._graph
        roots = [EFFECTS, *map(node_of, (*graph.inputs, *graph.outputs))]
        needed = set(ordering.breadth_first(roots, lambda n: map(node_of, self._nodes[n].input)))
        nodes = [node for name, node in self._nodes.items() if name in needed]
        return OpGraph(graph.leaf_of(nodes, graph.leaf.type_signature, self._functions))

    def _add(self, name: str, definition: NodeDef) -> None:
        self._nodes[name] = node = NodeDef()
        node.CopyFrom(definition)
        node.name = name


def constant_node(name: str, value: np.ndarray) -> NodeDef:
    node = NodeDef(name=name, op="Const")
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype
    return node
