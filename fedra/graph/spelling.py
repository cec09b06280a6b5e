"""Finds misspelt names in a filter, which would silently match nothing. It runs on the driver."""

import difflib
import itertools
from collections.abc import Collection, Mapping

from fedra.formats.tensorflow.nodes import Node
from fedra.graph.filters import Filter, values_in


class UnknownNodeError(KeyError, ValueError):
    """The error for a name that is not in the graph. Unlike a `KeyError`, it prints unquoted."""

    def __str__(self) -> str:
        return str(self.args[0])


def check(
    filter_: Filter, model: str, nodes: Mapping[str, Node], framework: str, namespace: object
) -> None:
    """Raises an error if a filter names a node or prefix that a model lacks, or an unknown op.

    An op that is in the framework's `namespace` is not an error, even if the model lacks it, since
    one filter may serve several models.
    """
    for name in sorted(values_in(filter_, "name") - nodes.keys()):
        raise UnknownNodeError(f"{model} has no node {name!r}. {_hint(name, nodes)}")
    for prefix in sorted(values_in(filter_, "prefix")):
        if not any(name.startswith(prefix) for name in nodes):
            scopes = {
                scope
                for name in nodes
                for scope in itertools.accumulate(name.split("/"), "{}/{}".format)
            }
            raise UnknownNodeError(
                f"{model} has no node whose name starts with {prefix!r}. "
                + _hint(prefix.rstrip("/"), scopes)
            )
    ops = {node.op for node in nodes.values()}
    for op in sorted(values_in(filter_, "op") - ops):
        if not hasattr(namespace, op):
            raise UnknownNodeError(f"{framework} has no op {op!r}. {_hint(op, ops)}")


def _hint(word: str, known: Collection[str]) -> str:
    ends = sorted(each for each in known if f"/{each}".lower().endswith(f"/{word}".lower()))
    inside = [each for each in known if each.startswith(f"{word}/")]
    if near := ends[:3] or inside[:3] or difflib.get_close_matches(word, known):
        return f"Did you mean {' or '.join(near)}?"
    return f"Among the model's own are {', '.join(sorted(known)[-5:])}."
