"""Indexes a TensorFlow leaf's nodes for searching, cutting and rewriting, on a driver or worker."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from fedra import ordering
from fedra.attributes import cached_property
from fedra.errors import FormatError, TypeCheckError
from fedra.formats.effects import TENSORFLOW_FORMAT
from fedra.formats.tensorflow import graph_defs, inlining, op_definitions, protos
from fedra.formats.tensorflow.graph_defs import INPUT, OUTPUT
from fedra.formats.tensorflow.nodes import Node, node_of, tensor_named
from fedra.formats.tensorflow.protos import GraphDef, NodeDef
from fedra.graph.spelling import UnknownNodeError
from fedra.ir.leaf import Leaf
from fedra.types import FunctionType, StructType, TensorType, Type, dtypes


class OpGraph:
    """An immutable index of the nodes of a TensorFlow leaf.

    Function calls are inlined, but a loop or a branch is one node.

    Attributes:
        nodes: The nodes by name, in execution order.
        inputs: The graph's tensor for each tensor or sequence in the leaf's parameter.
        outputs: The same for the leaf's result.
    """

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self._graph_def = graph_defs.parse(leaf.payload)
        self.functions = protos.functions_in(self._graph_def)
        try:
            self.definitions = {node.name: node for node in inlining.inlined_nodes(self._graph_def)}
            nodes = {name: self._node(node) for name, node in self.definitions.items()}
            # The back edge of a TensorFlow 1 loop is left out, since it would form a cycle.
            needs = {
                name: [s for s in sources_of(node) if nodes[s].op != "NextIteration"]
                for name, node in nodes.items()
            }
        except KeyError as missing:
            raise FormatError(f"The leaf {leaf.name} is damaged: it lacks {missing}.") from None
        self.nodes = {name: nodes[name] for name in ordering.topological_order(needs)}
        self.position = {name: index for index, name in enumerate(self.nodes)}
        if any(self.position[s] >= self.position[name] for name in needs for s in needs[name]):
            raise FormatError(f"The leaf {leaf.name} is damaged: its graph has a cycle.")
        signature = leaf.type_signature
        self._declared: dict[str, Type] = {}
        self.inputs = self._ports(INPUT, signature.parameter.atoms if signature.parameter else ())
        self.outputs = self._ports(OUTPUT, signature.result.atoms)

    @cached_property
    def consumers(self) -> dict[str, list[str]]:
        """For each node, those that read it or wait for it, in execution order."""
        return ordering.reversed_edges({n: sources_of(node) for n, node in self.nodes.items()})

    def node(self, name: str) -> Node:
        if name not in self.nodes:
            ends = [known for known in self.nodes if known.endswith(f"/{name}")]
            near = ends[:3] or difflib.get_close_matches(name, list(self.nodes)[:2000])
            hint = f"Did you mean {' or '.join(near)}?" if near else "Graph.nodes lists them."
            raise UnknownNodeError(f"{self.leaf.name} has no node {name!r}. {hint}")
        return self.nodes[name]

    def tensor(self, name: str) -> str:
        """The full name of a tensor. Raises an error if the graph has no such tensor."""
        node = self.node(node_of(name))
        if tensor_named(name) not in node.outputs:
            known = ", ".join(node.outputs) or "none"
            raise UnknownNodeError(f"There is no tensor {name!r}. The node's outputs are {known}.")
        return tensor_named(name)

    def readers(self, tensor: str) -> list[Node]:
        consumers = (self.nodes[name] for name in self.consumers[node_of(tensor)])
        return [node for node in consumers if tensor in node.inputs]

    def dtype_of(self, tensor: str) -> str:
        name, _, index = tensor.partition(":")
        return self.nodes[name].dtypes[int(index)]

    def type_of(self, tensor: str) -> Type:
        if tensor in self._declared:
            return self._declared[tensor]
        if (dtype := self.dtype_of(tensor)) not in dtypes.NAMES:
            raise TypeCheckError(
                f"{tensor} is a {dtype}, which cannot enter or leave a computation. "
                "Choose a tensor of numbers or strings."
            )
        return self._inferred(tensor)

    def inferred_result(self) -> Type:
        """The type of the result, with the shapes that follow from the graph alone."""
        remaining = iter(self.outputs)

        def inferred(type_: Type) -> Type:
            if isinstance(type_, StructType):
                return type_.with_children(list(map(inferred, type_.children)))
            tensor = next(remaining)
            return self._inferred(tensor) if isinstance(type_, TensorType) else type_

        return inferred(self.leaf.type_signature.result)

    def functions_of(self, nodes: Iterable[NodeDef]) -> list[Any]:
        """The functions that these nodes call, however indirectly."""
        if not self.functions:
            return []

        def called_by(callers: Iterable[NodeDef]) -> Iterator[str]:
            for node in callers:
                named = [node.op, *(f.name for f in protos.function_references(node))]
                yield from (name for name in named if name in self.functions)

        names = ordering.breadth_first(
            called_by(nodes), lambda name: called_by(self.functions[name].node_def)
        )
        return [self.functions[name] for name in names]

    def leaf_of(
        self, nodes: Iterable[NodeDef], signature: FunctionType, more_functions: Iterable[Any] = ()
    ) -> Leaf:
        """A leaf of these nodes, with the functions that they call."""
        graph = GraphDef(node=nodes, versions=self._graph_def.versions)
        functions = {f.signature.name: f for f in (*self.functions_of(graph.node), *more_functions)}
        graph.library.function.extend(functions.values())
        payload = graph.SerializeToString(deterministic=True)
        return Leaf(self.leaf.name, signature, TENSORFLOW_FORMAT, payload)

    @cached_property
    def _imported(self) -> tf.Graph:
        """The graph imported into TensorFlow, which infers the shapes of its tensors."""
        nodes = (self.definitions[name] for name in self.nodes)
        whole = GraphDef(
            node=nodes, versions=self._graph_def.versions, library=self._graph_def.library
        )
        try:
            with tf.Graph().as_default() as graph:
                tf.graph_util.import_graph_def(whole, name="")
        except (ValueError, tf.errors.OpError) as error:
            message = f"TensorFlow cannot build the graph of {self.leaf.name}."
            raise FormatError(message, detail=str(error)) from None
        return graph

    def _inferred(self, tensor: str) -> TensorType:
        shape = self._imported.get_tensor_by_name(tensor).shape
        return TensorType(self.dtype_of(tensor), None if shape.rank is None else shape.as_list())

    def _node(self, node: NodeDef) -> Node:
        edges = list(node.input)
        outputs = op_definitions.outputs_of(node, self.functions)
        return Node(
            node.name,
            node.op,
            tuple(tensor_named(edge) for edge in edges if not edge.startswith("^")),
            tuple(dict.fromkeys(edge[1:] for edge in edges if edge.startswith("^"))),
            tuple(op_definitions.dtype_name(type_) for _, types in outputs for type_ in types),
            node,
        )

    def _ports(self, pattern: str, atoms: Iterable[Type]) -> tuple[str, ...]:
        ports = {f"{pattern.format(index)}:0": atom for index, atom in enumerate(atoms)}
        self._declared |= ports
        return tuple(ports)


def sources_of(node: Node, control: bool = True) -> list[str]:
    """The names of the nodes that a node reads or, with `control`, waits for."""
    names = list(map(node_of, node.inputs))
    if control:
        names += node.control_inputs
    return list(dict.fromkeys(names))
