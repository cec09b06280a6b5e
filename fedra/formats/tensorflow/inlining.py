"""Replaces each plain call of a function by the function's nodes, so that all can be reached."""

import itertools
from collections.abc import Container, Mapping
from typing import Any

from fedra.errors import FormatError
from fedra.formats.tensorflow.graph_defs import CALLS, GraphDef, NodeDef
from fedra.formats.tensorflow.op_definitions import outputs_of

_MAX_DEPTH = 1000


def open_calls(graph: GraphDef) -> list[NodeDef]:
    """The nodes of the graph. A function's nodes are in the scope of the call's name."""
    functions = {function.signature.name: function for function in graph.library.function}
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
    for node in nodes if results else ():
        node.input[:] = [results.get(edge, edge) for edge in node.input]
    return nodes


def unused_name(wanted: str, taken: Container[str]) -> str:
    names = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(1)))
    return next(name for name in names if name not in taken)


def _callee(node: NodeDef, functions: Mapping[str, Any]) -> Any:
    # What XLA must compile may have no other kernels.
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
    """Adds to `results` the tensors that take the place of the call's outputs after the first."""

    def reserved(name: str) -> str:
        taken.add(name := unused_name(f"{call.name}/{name}", taken))
        return name

    waits = [edge for edge in call.input if edge.startswith("^")]
    edges = dict(zip((arg.name for arg in function.signature.input_arg), call.input, strict=False))
    body = []
    for original in function.node_def:
        body.append(node := NodeDef())
        node.CopyFrom(original)
        node.name = reserved(original.name)
        edges[f"^{original.name}"] = f"^{node.name}"
        # Within a function, a tensor goes by its output argument and its place in that.
        places = [
            f"{original.name}:{argument}:{index}"
            for argument, types in outputs_of(original, functions)
            for index in range(len(types))
        ]
        edges |= {place: f"{node.name}:{index}" for index, place in enumerate(places)}
    for node in body:
        own = [edges.get(edge) or f"^{edges[edge[1:]].partition(':')[0]}" for edge in node.input]
        node.input[:] = own if node.op == "Const" else own + waits
    done = [edges[f"^{name}"] for name in sorted(function.control_ret.values())] + waits
    for index, argument in enumerate(function.signature.output_arg):
        name = reserved(f"result_{index}") if index else call.name
        body.append(NodeDef(name=name, op="Identity", input=[edges[function.ret[argument.name]]]))
        body[-1].input.extend(done)
        body[-1].attr["T"].type = argument.type
        if index:
            results[f"{call.name}:{index}"] = name
    if not function.signature.output_arg:
        body.append(NodeDef(name=call.name, op="NoOp", input=done))
    return body
