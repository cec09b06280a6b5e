"""The leaves of derived columns. The driver traces one, and whoever has the table runs it.

Such a leaf is array code in which each row's result follows from that row alone. So a derived
column is the same however the rows are divided among sites.
"""

import base64
import binascii
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedra.arrays.graph import Graph, Node
from fedra.arrays.primitives import ELEMENTWISE
from fedra.backends.numpy import ops
from fedra.data.tables.headings import fold
from fedra.data.views import Derivation
from fedra.errors import DataError, FormatError
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir.leaf import Leaf
from fedra.language.computation import Computation, PolymorphicComputation, TypedComputation
from fedra.language.decorators import array_computation
from fedra.types import FunctionType, StructType, TensorType, dtypes, to_type


def derivation_of(
    name: str, function: Any, columns: Sequence[str], declared: Mapping[str, np.dtype]
) -> Derivation:
    if not callable(function):
        raise DataError(f"derive() takes a function of some columns, not {function!r:.80}.")
    columns = tuple(columns or _parameter_names(function))
    if not isinstance(function, Computation):
        function = array_computation(function)
    if isinstance(function, PolymorphicComputation):
        own = (declared.get(fold(column), np.dtype(np.float64)) for column in columns)
        function = function.specialize(*(TensorType(dtype, [None]) for dtype in own))
    leaf = function.definition
    if not isinstance(leaf, Leaf) or leaf.format != ARRAY_FORMAT:
        raise DataError("derive() takes a plain function or an array_computation. Or use map().")
    payload = base64.b64encode(leaf.payload).decode()
    derivation = Derivation(name, columns, leaf.name, str(leaf.type_signature), payload)
    _graph_of(derivation)
    return derivation


def leaf_of(derivation: Derivation) -> Leaf:
    try:
        payload = base64.b64decode(derivation.payload, validate=True)
    except binascii.Error:
        payload = None
    signature = to_type(derivation.signature)
    if payload is None or not isinstance(signature, FunctionType):
        raise FormatError("The leaf of a derived column is damaged.")
    return Leaf(derivation.leaf_name, signature, ARRAY_FORMAT, payload)


def input_dtypes(derivation: Derivation) -> list[np.dtype]:
    return [node.type.dtype for node in _graph_of(derivation).inputs]


def computed(derivation: Derivation, columns: Sequence[np.ndarray]) -> np.ndarray:
    _graph_of(derivation)
    with ops.running():
        (result,) = array_graphs.runnable(leaf_of(derivation)).run(ops.OPS, columns)
    return result


def _parameter_names(function: Any) -> list[str]:
    if isinstance(function, TypedComputation):
        return list(filter(None, function.arguments.names))
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.default is each.empty]


def _graph_of(derivation: Derivation) -> Graph:
    """The leaf's graph, once it is known to make one number of each row, from that row alone."""
    leaf = leaf_of(derivation)
    graph = array_graphs.read(leaf.payload)
    types = [node.type for node in (*graph.inputs, *graph.results)]
    are_columns = all(type_.shape == (None,) and type_.dtype != dtypes.STRING for type_ in types)
    is_one_result = len(graph.results) == 1 and not isinstance(
        leaf.type_signature.result, StructType
    )
    if not (are_columns and is_one_result and 0 < len(graph.inputs) == len(derivation.columns)):
        raise DataError(
            f"The function for {derivation.name!r} should take a vector of numbers for each of "
            f"{list(derivation.columns)}, and give one, but is {leaf.type_signature}. To use a "
            "column of text, encode() it."
        )
    of_rows = set(graph.inputs)
    for node in graph.nodes:
        if of_rows.isdisjoint(node.operands):
            continue
        if not _keeps_rows_apart(node, of_rows):
            raise DataError(
                f"The function for {derivation.name!r} uses {node.primitive}, with which a row's "
                "value could depend on the other rows at its site. Use only what works entry by "
                "entry, and get a statistic such as a mean from fd.stats first."
            )
        of_rows.add(node)
    if graph.results[0] not in of_rows:
        raise DataError(f"The function for {derivation.name!r} does not use its columns.")
    return graph


def _keeps_rows_apart(node: Node, of_rows: set[Node]) -> bool:
    fixed = [operand for operand in node.operands if operand not in of_rows]
    if node.primitive in ("searchsorted", "take"):  # These may look each row up in a fixed table.
        return fixed == [node.operands[0]] and node.type.shape == (None,)
    return node.primitive in ELEMENTWISE and all(each.type.shape == () for each in fixed)
