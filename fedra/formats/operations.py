"""The ops of a leaf with their dtypes, which is what capability tables go by."""

import threading
from collections.abc import Iterator
from typing import Any

import attrs
import cachetools

from fedra.formats import executorch_programs, stablehlo_modules
from fedra.formats.effects import EXECUTORCH_FORMAT, STABLEHLO_FORMAT, TENSORFLOW_FORMAT
from fedra.ir.leaf import Leaf


@attrs.frozen(order=True)
class Operation:
    """An op, and a dtype for each of its type attributes, as in `(("T", "float32"),)`."""

    op: str
    dtypes: tuple[tuple[str, str], ...]


@cachetools.cached(cachetools.LRUCache(1024), key=lambda leaf: leaf.digest, lock=threading.Lock())
def operations_in(leaf: Leaf) -> tuple[Operation, ...]:
    """Each distinct operation, in the order of first use. Only formats with tables have any."""
    if leaf.format == TENSORFLOW_FORMAT:
        return tuple(dict.fromkeys(_of_graph(leaf.payload)))
    if leaf.format == EXECUTORCH_FORMAT:
        kernels = executorch_programs.read(leaf.payload).kernels
        return tuple(dict.fromkeys(Operation(op, (("T", dtype),)) for op, dtype in kernels))
    return ()


def has_loops(leaf: Leaf) -> bool:
    """Whether a TensorFlow or StableHLO leaf has a loop, and so may never end."""
    if leaf.format == STABLEHLO_FORMAT:
        return stablehlo_modules.has_loops(leaf.payload)
    from fedra.formats.tensorflow import graph_defs

    return any(found.op in graph_defs.LOOPS for found in operations_in(leaf))


def operation_of(node: Any) -> Operation:
    """That of a TensorFlow `NodeDef`."""
    import tensorflow as tf

    typed = ((name, value.type) for name, value in sorted(node.attr.items()) if value.type)
    return Operation(node.op, tuple((name, tf.as_dtype(type_).name) for name, type_ in typed))


def _of_graph(payload: bytes) -> Iterator[Operation]:
    from fedra.formats.tensorflow import graph_defs

    return map(operation_of, graph_defs.nodes_in(graph_defs.parse(payload)))
