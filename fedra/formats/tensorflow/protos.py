"""Small helpers for TensorFlow's graph messages. They run on the driver and on workers."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf

GraphDef: TypeAlias = tf.compat.v1.GraphDef
NodeDef: TypeAlias = tf.compat.v1.NodeDef


def nodes_in(graph: GraphDef) -> Iterator[NodeDef]:
    """All nodes, including those of loop bodies, dataset functions and other functions."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def functions_in(graph: GraphDef) -> dict[str, Any]:
    """The functions in a graph's library, by name."""
    return {function.signature.name: function for function in graph.library.function}


def function_references(node: NodeDef) -> Iterator[tf.compat.v1.NameAttrList]:
    """The attributes of a node that refer to functions, such as the body of a loop."""
    pending = [value for _, value in sorted(node.attr.items())]
    for value in pending:
        for reference in [value.func] if value.HasField("func") else value.list.func:
            yield reference
            pending.extend(reference.attr.values())


def copy_of(node: NodeDef, name: str) -> NodeDef:
    copy = NodeDef()
    copy.CopyFrom(node)
    copy.name = name
    return copy


def identity(name: str, edges: Iterable[str], dtype: int) -> NodeDef:
    """A new `Identity` node. The dtype is a number of TensorFlow's `DataType` enumeration."""
    node = NodeDef(name=name, op="Identity", input=edges)
    node.attr["T"].type = dtype
    return node
