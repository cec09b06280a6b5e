"""Makes an edited copy of a graph, on a driver or worker. Unchanged nodes keep their names."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedra.formats.tensorflow import op_definitions
from fedra.formats.tensorflow.graph_defs import EFFECTS
from fedra.formats.tensorflow.nodes import Node, needed_names, node_of, renamed, unused_name
from fedra.formats.tensorflow.protos import NodeDef, copy_of
from fedra.graph import pruning
from fedra.graph.structure import OpGraph
from fedra.ir.leaf import Leaf


class Draft:
    """An editable copy of a graph. Nodes and tensors are named as in the original."""

    def __init__(self, graph: OpGraph) -> None:
        self._graph = graph
        self._nodes = {name: copy_of(graph.definitions[name], name) for name in graph.nodes}
        self._functions: list[Any] = []

    def constant(self, name: str, value: np.ndarray) -> str:
        """Adds a constant, and returns its tensor."""
        name = unused_name(name, self._nodes)
        self._nodes[name] = constant_node(name, value)
        return f"{name}:0"

    def call(
        self, leaf: Leaf, inputs: Sequence[str], scope: str, control_inputs: Iterable[str] = ()
    ) -> list[str]:
        """Adds the nodes of a leaf under a name scope, and returns the tensors of its results."""
        callee = OpGraph(leaf)
        names = {}
        for name in callee.nodes:
            names[name] = unused_name(f"{scope}/{name.removeprefix('fedra_')}", self._nodes)
            self._nodes[names[name]] = copy_of(callee.definitions[name], names[name])
        for name, new in names.items():
            edges = callee.definitions[name].input
            self._nodes[new].input[:] = [renamed(edge, names) for edge in edges]
        control_edges = [f"^{name}" for name in control_inputs]
        for port, tensor in zip(callee.inputs, inputs, strict=True):
            name = names[node_of(port)]
            self._nodes[name] = pruning.identity(
                name, [tensor, *control_edges], callee.dtype_of(port)
            )
        self._functions += callee.functions.values()
        return [f"{names[node_of(port)]}:0" for port in callee.outputs]

    def set_input(self, node: Node, index: int, tensor: str) -> None:
        self._nodes[node.name].input[index] = tensor

    def redirect(self, old: str, new: str, readers: Iterable[Node]) -> None:
        """Makes the `readers` read the tensor `new` wherever they read `old`."""
        for reader in readers:
            for index, tensor in enumerate(reader.inputs):
                if tensor == old:
                    self.set_input(reader, index, new)

    def set_control_inputs(self, node: Node, names: Iterable[str]) -> None:
        self._nodes[node.name].input[len(node.inputs) :] = [f"^{name}" for name in names]

    def replace(self, node: Node, op: str, inputs: Sequence[str]) -> None:
        """Turns a node into another op, which must need no attribute but its outputs' dtypes."""
        control_edges = (f"^{name}" for name in node.control_inputs)
        new = pruning.identity(node.name, [*inputs, *control_edges], node.dtypes[0])
        self._nodes[node.name] = new
        new.op = op
        if op == "IdentityN":
            new.attr["T"].list.type[:] = map(op_definitions.dtype_number, node.dtypes)

    def finish(self) -> OpGraph:
        """The new graph, without the nodes that nothing needs any more."""
        graph = self._graph
        roots = [EFFECTS, *map(node_of, (*graph.inputs, *graph.outputs))]
        needed = needed_names(self._nodes, roots)
        nodes = [node for name, node in self._nodes.items() if name in needed]
        return OpGraph(graph.leaf_of(nodes, graph.leaf.type_signature, self._functions))


def constant_node(name: str, value: np.ndarray) -> NodeDef:
    node = NodeDef(name=name, op="Const")
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype
    return node
