"""Removes from a graph everything that differs between two traces of the same code.

The same code then always has the same digest. This runs on the driver and on workers.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Mapping

from tensorflow.core.framework.function_pb2 import FunctionDef

from fedra.formats.tensorflow.nodes import needed_names, renamed
from fedra.formats.tensorflow.protos import GraphDef, NodeDef, function_references, functions_in
from fedra.values.digests import digest_of

FUNCTION = "fedra_function_{}"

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
    originals = functions_in(graph)
    functions: dict[str, FunctionDef] = {}

    @functools.cache
    def rename(name: str) -> str:
        if name not in originals:
            return name
        function = originals[name]
        _normalize_function(function, rename)
        function.signature.name = name_from_content(function)
        functions[function.signature.name] = function
        return str(function.signature.name)

    needed = needed_names({node.name: node for node in graph.node}, roots)
    nodes = [node for node in graph.node if node.name in needed]
    _rename_nodes(nodes, _renumbered_scopes(nodes))
    for node in nodes:
        _normalize_node(node, rename)
    normal = GraphDef(node=nodes, versions=graph.versions)
    normal.library.function.extend(functions.values())
    return normal


def name_from_content(function: FunctionDef) -> str:
    return FUNCTION.format(digest_of(function.SerializeToString(deterministic=True))[:24])


def _renumbered_scopes(nodes: Iterable[NodeDef]) -> dict[str, str]:
    """New names for nodes, with name scopes numbered within this graph alone.

    Keras numbers layers across the whole process, as in `dense_7`. Here a scope that is the only
    one of its kind under its parent gets no number, and others are counted from 1.
    """
    # A kind is the path of the parent scope, followed by a scope's name without its number.
    numbers: dict[tuple[str, ...], dict[str, int]] = collections.defaultdict(dict)
    paths: dict[str, list[tuple[tuple[str, ...], int]]] = {}
    for node in nodes:
        scopes = node.name.split("/")[:-1]
        paths[node.name] = []
        for depth, scope in enumerate(scopes):
            kind = (*scopes[:depth], re.sub(r"(?<=.)(_\d+)+$", "", scope))
            number = numbers[kind].setdefault(scope, len(numbers[kind]) + 1)
            paths[node.name].append((kind, number))
    names = {}
    for name, path in paths.items():
        scopes = [f"{kind[-1]}_{n}" if len(numbers[kind]) > 1 else kind[-1] for kind, n in path]
        names[name] = "/".join([*scopes, name.rpartition("/")[2]])
    return names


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
    # A custom gradient is Python code, which a payload cannot hold. With this unregistered name,
    # asking for the gradient fails. Without it, the op's usual gradient would silently be used.
    if "_gradient_op_type" in node.attr:
        if node.attr["_gradient_op_type"].s.startswith(b"CustomGradient"):
            node.attr["_gradient_op_type"].s = b"CustomGradientInsideAnotherLeaf"
        else:
            del node.attr["_gradient_op_type"]


def _drop_rewrite(node: NodeDef) -> None:
    """Disables a hint for the tf.data service, which `Dataset.enumerate` and others add.

    Workers refuse the hint. It becomes an empty `OptionsDataset`, which changes nothing and, unlike
    an `Identity`, has an output of the same name.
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
