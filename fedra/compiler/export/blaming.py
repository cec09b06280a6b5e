"""Finds the node of a TensorFlow model at which a converter has failed. It runs on the driver."""

import bisect
import contextlib
import re
from collections.abc import Callable, Iterator, Mapping

import attrs

from fedra.backends.protocol import summary_of
from fedra.compiler.failures import OTHER_OPS, ToolError, log_of, place_of
from fedra.compiler.graphs import ModelGraph
from fedra.errors import FedraError
from fedra.formats.tensorflow.nodes import Node, node_of
from fedra.graph.view import tensorflow_leaf
from fedra.ir.leaf import Leaf
from fedra.types import FunctionType, dtypes

# The fix for a failure whose text has one of these.
_FIXES = {
    "element_shape to be static": (
        "The converter needs the shapes in its loop. Give an input_type with every size fixed."
    ),
    "compile-time constant|depends on the values": (
        "The shape of its result depends on the data. Keep shapes fixed, and mask with where."
    ),
}


@contextlib.contextmanager
def converting(
    tool: str, graph: ModelGraph | None, leaf: Leaf, convert: Callable[[Leaf], object]
) -> Iterator[None]:
    """Turns a converter's failure on a leaf into an error that names the node and the fix.

    If the converter's text names no node of the graph, `convert` is tried on parts of the graph.
    """
    try:
        yield
    except Exception as error:  # Each library raises its own kinds of error.
        # Fedra's own errors have their fix already, except those about the shapes of a graph.
        is_told = isinstance(error, FedraError) and _fix_for(str(error)) is None
        if is_told or graph is None:
            raise
        line, node = _first_mention(str(error), graph.nodes)
        node = node or _first_to_fail(graph, leaf, convert)
        said = re.sub(r"loc\(.*?\): |^.*?error: ", "", line or summary_of(error)).strip()
        if node is None:
            raise ToolError(f"{tool} failed.", log_of(error), said) from None
        message = f"{tool} cannot convert {place_of(node)}. {_fix_for(said) or OTHER_OPS}"
        raise ToolError(message, log_of(error), said) from None


def _fix_for(text: str) -> str | None:
    return next((fix for sign, fix in _FIXES.items() if re.search(sign, text)), None)


def _first_mention(text: str, nodes: Mapping[str, Node]) -> tuple[str, Node | None]:
    """The first line that names a node, and that node. Converters put scopes before its name."""
    for line in text.splitlines():
        for quoted in re.findall(r'(?:"|\{\{node )([\w./-]+)(?:["@]|\}\})', line):
            parts = quoted.split("/")
            endings = ("/".join(parts[start:]) for start in range(len(parts)))
            if name := next(filter(nodes.__contains__, endings), None):
                return line, nodes[name]
    return "", None


def _first_to_fail(graph: ModelGraph, leaf: Leaf, convert: Callable[[Leaf], object]) -> Node | None:
    """The node that the graph stops converting at, by bisection. None if no node is the cause."""
    left_out = {*graph.constant_tensors(), *graph.inputs, *graph.outputs}
    computed = [
        tensor
        for node in graph.nodes.values()
        for tensor in node.outputs
        if tensor not in left_out and graph.dtype_of(tensor) in dtypes.NAMES
    ]

    def fails(count: int) -> bool:
        try:
            part = tensorflow_leaf(graph.probe([*graph.inputs, *computed[:count]]))
            signature = FunctionType(leaf.type_signature.parameter, part.type_signature.result)
            convert(attrs.evolve(part, type_signature=signature))
        except Exception:  # Each library raises its own kinds of error.
            return True
        return False

    if fails(0):
        return None
    count = bisect.bisect_left(range(len(computed) + 1), True, lo=1, key=fails)
    return graph.nodes[node_of(computed[count - 1])] if count <= len(computed) else None
