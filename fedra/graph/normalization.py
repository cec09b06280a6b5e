"""Removes from a traced graph all that differs between two traces of the same code."""

import functools
from collections.abc import Callable, Iterable

from tensorflow.core.framework.function_pb2 import FunctionDef

from fedra.data.digests import digest_of
from fedra.graph.graph_defs import FUNCTION, GraphDef, NodeDef, function_references

# These hold counters of the tracing process, or facts about its machine.
_DROPPED_ATTRIBUTES = (
    "_class",
    "_construction_context",
    "_original_func_name",
    "_user_specified_name",
    "backward_function_name",
    "forward_function_name",
)
_EMPTIED_ATTRIBUTES = ("config_proto", "metadata")


def normalize(graph: GraphDef, roots: Iterable[str]) -> GraphDef:
    """Keeps what the `roots` need, and names each function after its content."""
    originals = {function.signature.name: function for function in graph.library.function}
    functions: dict[str, FunctionDef] = {}

    @functools.cache
    def rename(name: str) -> str:
        if name not in originals:
            return name
        function = originals[name]
        _normalize_function(function, rename)
        digest = digest_of(function.SerializeToString(deterministic=True))
        function.signature.name = FUNCTION.format(digest[:24])
        functions[function.signature.name] = function
        return str(function.signature.name)

    nodes = _needed(graph, roots)
    for node in nodes:
        _normalize_node(node, rename)
    normal = GraphDef(node=nodes, versions=graph.versions)
    normal.library.function.extend(functions.values())
    return normal


def source_of(edge: str) -> str:
    """The node that an input, such as `^a` or `a:1`, comes from."""
    return edge.removeprefix("^").partition(":")[0]


def _needed(graph: GraphDef, roots: Iterable[str]) -> list[NodeDef]:
    nodes = {node.name: node for node in graph.node}
    needed, pending = set(), list(roots)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending.extend(map(source_of, nodes[name].input))
    return [node for node in graph.node if node.name in needed]


def _normalize_node(node: NodeDef, rename: Callable[[str], str]) -> None:
    node.op, node.device = rename(node.op), ""
    node.ClearField("experimental_debug_info")
    node.input[:] = sorted(node.input, key=lambda edge: edge if edge.startswith("^") else "")
    for reference in function_references(node):
        reference.name = rename(reference.name)
    for name in _DROPPED_ATTRIBUTES:
        node.attr.pop(name, None)
    for name in _EMPTIED_ATTRIBUTES:
        if name in node.attr:
            node.attr[name].s = b""
    # A custom gradient is Python code, and is left behind. Under this name, asking for it fails,
    # where otherwise it would silently be replaced.
    if "_gradient_op_type" in node.attr:
        if node.attr["_gradient_op_type"].s.startswith(b"CustomGradient"):
            node.attr["_gradient_op_type"].s = b"CustomGradientInsideAnotherLeaf"
        else:
            del node.attr["_gradient_op_type"]


def _normalize_function(function: FunctionDef, rename: Callable[[str], str]) -> None:
    signature = function.signature
    signature.name = ""
    names = {arg.name: f"fedra_arg_{index}" for index, arg in enumerate(signature.input_arg)}

    def renamed(edge: str) -> str:
        source = source_of(edge)
        return edge.replace(source, names[source], 1) if source in names else edge

    for arg in signature.input_arg:
        arg.name = names[arg.name]
    results = [renamed(function.ret[arg.name]) for arg in signature.output_arg]
    function.ret.clear()
    for index, (arg, result) in enumerate(zip(signature.output_arg, results, strict=True)):
        arg.name = f"fedra_result_{index}"
        function.ret[arg.name] = result
    signature.control_output.sort()
    for attributes in (function.attr, *(entry.attr for entry in function.arg_attr.values())):
        for name in _DROPPED_ATTRIBUTES:
            attributes.pop(name, None)
    for node in function.node_def:
        node.input[:] = map(renamed, node.input)
        _normalize_node(node, rename)
