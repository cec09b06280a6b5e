"""Lists the ops of a leaf with their dtypes, on the driver or on a worker.

A backend looks these up in its capability table to decide whether it can run the leaf.
"""

import threading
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
    """The distinct operations in order of first use, or none if no table covers the format."""
    if leaf.format == TENSORFLOW_FORMAT:
        from fedra.formats.tensorflow import graph_defs, protos

        nodes = protos.nodes_in(graph_defs.parse(leaf.payload))
        return tuple(dict.fromkeys(map(operation_of, nodes)))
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
    """The operation of a TensorFlow `NodeDef`."""
    import tensorflow as tf

    typed = ((name, value.type) for name, value in sorted(node.attr.items()) if value.type)
    return Operation(node.op, tuple((name, tf.as_dtype(type_).name) for name, type_ in typed))
