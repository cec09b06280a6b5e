"""Edits the nodes of a graph, or of one of its functions, in place, on a driver or worker.

New nodes are written as ordinary TensorFlow code, which is traced once and then copied in.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from fedra import ordering
from fedra.formats.tensorflow import op_definitions
from fedra.formats.tensorflow.nodes import node_of, tensor_named, unused_name
from fedra.formats.tensorflow.normalization import normalize
from fedra.formats.tensorflow.protos import GraphDef, NodeDef, functions_in

# A tensor's name within its scope, and TensorFlow's number for its dtype.
Tensor = tuple[str, int]


class Scope:
    """An editable set of nodes: those of `function` if it is given, or else the main graph's.

    The two name their tensors differently: `add:0` in a graph is `add:z:0` in a function. In both
    cases, the functions that nodes call are in the library of `graph`.
    """

    def __init__(self, graph: GraphDef, function: Any = None) -> None:
        self.function = function
        self._graph = graph
        self._definitions = graph.node if function is None else function.node_def
        self.nodes: dict[str, NodeDef] = {node.name: node for node in self._definitions}

    def needed_by(self, edges: Iterable[str]) -> list[NodeDef]:
        """The nodes that must run for these edges, in the order in which they are listed."""

        def sources(name: str) -> Iterable[str]:
            return map(node_of, self.nodes[name].input) if name in self.nodes else ()

        needed = set(ordering.breadth_first(map(node_of, edges), sources))
        return [node for name, node in self.nodes.items() if name in needed]

    def source_of(self, edge: str) -> NodeDef | None:
        """The node that an edge comes from, or None for an argument of the function."""
        return self.nodes.get(node_of(edge))

    def inputs_of(self, node: NodeDef) -> list[Tensor]:
        return list(zip(node.input, op_definitions.input_dtypes(node), strict=False))

    def outputs_of(self, node: NodeDef) -> list[Tensor]:
        is_op = op_def_registry.get(node.op) is not None
        functions = {} if is_op else functions_in(self._graph)
        places = [
            (f"{argument}:{index}", dtype)
            for argument, dtypes in op_definitions.outputs_of(node, functions)
            for index, dtype in enumerate(dtypes)
        ]
        return [
            (f"{node.name}:{position if self.function is None else place}", dtype)
            for position, (place, dtype) in enumerate(places)
        ]

    def add(self, node: NodeDef) -> NodeDef:
        """Adds a copy of a node under an unused name, and returns the copy."""
        added = self._definitions.add()
        added.CopyFrom(node)
        added.name = unused_name(node.name, self.nodes)
        self.nodes[added.name] = added
        return added

    def apply(
        self, code: Callable[..., Any], inputs: Sequence[Tensor], name: str, /, **settings: Hashable
    ) -> list[Tensor]:
        """Adds the ops of `code(*inputs, **settings)`, and returns its results.

        The code sees tensors of unknown shape. The names of the new nodes start with `name`.
        """
        dtypes = tuple(dtype for _, dtype in inputs)
        template, parameters, results = _traced(code, dtypes, tuple(settings.items()))
        known = functions_in(self._graph)
        self._graph.library.function.extend(
            function
            for function in template.library.function
            if function.signature.name not in known
        )
        tensors = dict(zip(parameters, inputs, strict=True))
        originals = {node.name: node for node in template.node if node.op != "Placeholder"}
        copies = {
            key: self.add(NodeDef(name=f"{name}/{key}", op=original.op, attr=original.attr))
            for key, original in originals.items()
        }
        for key, copy in copies.items():
            tensors.update((f"{key}:{n}", each) for n, each in enumerate(self.outputs_of(copy)))
        for key, copy in copies.items():
            copy.input.extend(
                f"^{copies[edge[1:]].name}" if edge[0] == "^" else tensors[tensor_named(edge)][0]
                for edge in originals[key].input
            )
        return [tensors[result] for result in results]

    def redirect(self, changes: dict[str, str], readers: Iterable[NodeDef]) -> None:
        """Replaces old tensors by new ones in the `readers` and in the function's results."""
        for node in readers:
            node.input[:] = [changes.get(tensor_named(edge), edge) for edge in node.input]
        if self.function is not None:
            for result, edge in list(self.function.ret.items()):
                self.function.ret[result] = changes.get(edge, edge)


@functools.lru_cache(maxsize=512)
def _traced(
    code: Callable[..., Any], dtypes: tuple[int, ...], settings: tuple[tuple[str, Hashable], ...]
) -> tuple[GraphDef, list[str], list[str]]:
    """The graph of some code, and the tensors of its parameters and of its results."""
    specs = [tf.TensorSpec(None, tf.as_dtype(dtype)) for dtype in dtypes]
    function = tf.function(lambda *tensors: code(*tensors, **dict(settings)), autograph=False)
    with tf.Graph().as_default():  # Keeps out the device and the scopes of the caller.
        traced = function.get_concrete_function(*specs)
    parameters = [tensor.name for tensor in traced.inputs]
    results = [tensor.name for tensor in traced.outputs]
    graph = normalize(traced.graph.as_graph_def(), map(node_of, [*parameters, *results]))
    return graph, parameters, results
