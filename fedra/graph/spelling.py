"""Finds misspelt names in a filter, which would silently match nothing. It runs on the driver."""

import difflib
import itertools
from collections.abc import Collection

import tensorflow as tf

from fedra.graph.filters import Filter, values_in
from fedra.graph.structure import OpGraph, UnknownNodeError


def check(filter_: Filter, original: OpGraph, changed: OpGraph) -> None:
    """Raises an error if a filter names a node or prefix that neither graph has, or an unknown op.

    A real op that the graphs lack is not an error, since one filter may serve several models.
    """
    nodes = {**original.nodes, **changed.nodes}
    for name in sorted(values_in(filter_, "name") - nodes.keys()):
        original.node(name)  # This raises the error, with a suggestion.
    for prefix in sorted(values_in(filter_, "prefix")):
        if not any(name.startswith(prefix) for name in nodes):
            scopes = {
                scope
                for name in nodes
                for scope in itertools.accumulate(name.split("/"), "{}/{}".format)
            }
            raise UnknownNodeError(
                f"{original.leaf.name} has no node whose name starts with {prefix!r}. "
                + _hint(prefix.rstrip("/"), scopes)
            )
    ops = {node.op for node in nodes.values()}
    for op in sorted(values_in(filter_, "op") - ops):
        if not hasattr(tf.raw_ops, op):
            raise UnknownNodeError(f"TensorFlow has no op {op!r}. {_hint(op, ops)}")


def _hint(word: str, known: Collection[str]) -> str:
    ends = sorted(each for each in known if f"/{each}".lower().endswith(f"/{word}".lower()))
    near = ends[:3] or difflib.get_close_matches(word, known)
    return f"Did you mean {' or '.join(near)}?" if near else "Graph.nodes lists the model's own."
