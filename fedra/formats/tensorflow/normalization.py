"""Removes from a traced graph all that differs between two traces of the same code."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Mapping

from tensorflow.core.framework.function_pb2 import FunctionDef

from fedra.formats.tensorflow.graph_defs import FUNCTION, GraphDef, NodeDef, function_references
from fedra.formats.tensorflow.nodes import node_of, renamed
from fedra.ordering import breadth_first
from fedra.values.digests import digest_of

# These hold counters of the tracing process, or facts about its machine.
_DROPPED_ATTRIBUTES = (
    "_class",
    "_construction_context",
    "_original_func_name",
    "_user_specified_name",
    "backward_function_name",
    "debug_name",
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
    _rename_nodes(nodes, _renumbered_scopes(nodes))
    for node in nodes:
        _normalize_node(node, rename)
    normal = GraphDef(node=nodes, versions=graph.versions)
    normal.library.function.extend(functions.values())
    return normal


def _needed(graph: GraphDef, roots: Iterable[str]) -> list[NodeDef]:
    nodes = {node.name: node for node in graph.node}
    needed = set(breadth_first(roots, lambda name: map(node_of, nodes[name].input)))
    return [node for node in graph.node if node.name in needed]


def _renumbered_scopes(nodes: Iterable[NodeDef]) -> dict[str, str]:
    """New names for nodes. Keras numbers layers across the process, and this within the graph.

    A scope that is alone of its kind gets no number, and others are counted from 1.
    """
    kinds: dict[tuple[str, ...], dict[str, int]] = collections.defaultdict(dict)
    paths = {}
    for node in nodes:
        *scopes, last = node.name.split("/")
        keys = [
            (*scopes[:depth], re.sub(r"(?<=.)(_\d+)+$", "", scope))
            for depth, scope in enumerate(scopes)
        ]
        paths[node.name] = (
            [
                (key, kinds[key].setdefault(scope, len(kinds[key]) + 1))
                for key, scope in zip(keys, scopes, strict=True)
            ],
            last,
        )
    return {
        name: "/".join(
            [*(f"{key[-1]}_{n}" if len(kinds[key]) > 1 else key[-1] for key, n in path), last]
        )
        for name, (path, last) in paths.items()
    }


def _rename_nodes(nodes: Iterable[NodeDef], names: Mapping[str, str]) -> None:
    for node in nodes:
        node.name = names[node.name]
        node.input[:] = [renamed(edge, names) for edge in node.input]


def _normalize_node(node: NodeDef, rename: Callable[[str], str]) -> None:
    node.op, node.device = rename(node.op), ""
    node.ClearField("experimental_debug_info")
    if node.op == "RewriteDataset":
        _drop_rewrite(node)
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


def _drop_rewrite(node: NodeDef) -> None:
    """`Dataset.enumerate` and others add a hint for the tf.data service, which workers refuse.

    Empty options change nothing, and unlike an identity, they give their output the same name.
    """
    node.op, node.attr["serialized_options"].s = "OptionsDataset", b""
    del node.input[1]


def _normalize_function(function: FunctionDef, rename: Callable[[str], str]) -> None:
    signature = function.signature
    signature.name = ""
    names = {arg.name: f"fedra_arg_{index}" for index, arg in enumerate(signature.input_arg)}
    names |= _renumbered_scopes(function.node_def)
    for arg in signature.input_arg:
        arg.name = names[arg.name]
    results = [renamed(function.ret[arg.name], names) for arg in signature.output_arg]
    function.ret.clear()
    for index, (arg, result) in enumerate(zip(signature.output_arg, results, strict=True)):
        arg.name = f"fedra_result_{index}"
        function.ret[arg.name] = result
    signature.control_output[:] = sorted(names[name] for name in function.control_ret.values())
    function.control_ret.clear()
    function.control_ret.update({name: name for name in signature.control_output})
    for attributes in (function.attr, *(entry.attr for entry in function.arg_attr.values())):
        for name in _DROPPED_ATTRIBUTES:
            attributes.pop(name, None)
    _rename_nodes(function.node_def, names)
    for node in function.node_def:
        _normalize_node(node, rename)
