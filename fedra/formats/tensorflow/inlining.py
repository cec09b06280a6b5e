"""Inlines a graph's function calls, so that their nodes can be searched and edited.

Loops and branches are left as they are. This runs on the driver and on workers.
"""

from collections.abc import Mapping
from typing import Any

from fedra.errors import FormatError
from fedra.formats.tensorflow import protos
from fedra.formats.tensorflow.graph_defs import CALLS
from fedra.formats.tensorflow.nodes import node_of, unused_name
from fedra.formats.tensorflow.op_definitions import outputs_of
from fedra.formats.tensorflow.protos import GraphDef, NodeDef

_MAX_DEPTH = 1000


def inlined_nodes(graph: GraphDef) -> list[NodeDef]:
    """The graph's nodes with all calls inlined. An inlined node's name starts with its call's."""
    functions = protos.functions_in(graph)
    taken = {node.name for node in graph.node}
    results: dict[str, str] = {}
    nodes = []
    pending = [(node, 0) for node in reversed(graph.node)]
    while pending:
        node, depth = pending.pop()
        if (function := _callee(node, functions)) is None:
            nodes.append(node)
        elif depth > _MAX_DEPTH:
            raise FormatError("A leaf is damaged: one of its functions calls itself.")
        else:
            body = _body(node, function, functions, taken, results)
            pending += [(inner, depth + 1) for inner in reversed(body)]
    if results:
        for node in nodes:
            node.input[:] = [results.get(edge, edge) for edge in node.input]
    return nodes


def _callee(node: NodeDef, functions: Mapping[str, Any]) -> Any:
    # A function that XLA must compile stays a call, because its ops may have no other kernels.
    if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
        return None
    return functions.get(node.attr["f"].func.name if node.op in CALLS else node.op)


def _body(
    call: NodeDef,
    function: Any,
    functions: Mapping[str, Any],
    taken: set[str],
    results: dict[str, str],
) -> list[NodeDef]:
    """The nodes that replace one call.

    The node for the first result takes the call's name. For each further result, this records in
    `results` the tensor that replaces the call's output.
    """

    def reserved(name: str) -> str:
        name = unused_name(f"{call.name}/{name}", taken)
        taken.add(name)
        return name

    control_inputs = [edge for edge in call.input if edge.startswith("^")]
    edges = dict(zip((arg.name for arg in function.signature.input_arg), call.input, strict=False))
    body = []
    for original in function.node_def:
        node = protos.copy_of(original, reserved(original.name))
        body.append(node)
        edges[f"^{original.name}"] = f"^{node.name}"
        # Within a function, a tensor is named by its node, an output argument and an index in that.
        places = [
            f"{original.name}:{argument}:{index}"
            for argument, types in outputs_of(original, functions)
            for index in range(len(types))
        ]
        edges |= {place: f"{node.name}:{index}" for index, place in enumerate(places)}
    for node in body:
        own = [edges.get(edge) or f"^{node_of(edges[edge[1:]])}" for edge in node.input]
        node.input[:] = own if node.op == "Const" else own + control_inputs
    done = [edges[f"^{name}"] for name in sorted(function.control_ret.values())] + control_inputs
    for index, argument in enumerate(function.signature.output_arg):
        name = reserved(f"result_{index}") if index else call.name
        result = edges[function.ret[argument.name]]
        body.append(protos.identity(name, [result, *done], argument.type))
        if index:
            results[f"{call.name}:{index}"] = name
    if not function.signature.output_arg:
        body.append(NodeDef(name=call.name, op="NoOp", input=done))
    return body
