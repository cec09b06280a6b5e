"""Walks from a handle to all that it is built on."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Node = TypeVar("Node")


def lineage(node: Node, parents_of: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """A node and its ancestors, each after its own parents. A chain may be of any length."""
    ordered: dict[Node, None] = {}
    pending = [node]
    while pending:
        if unseen := [parent for parent in parents_of(pending[-1]) if parent not in ordered]:
            pending += reversed(unseen)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
