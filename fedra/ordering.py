"""Traversals of directed graphs, for the op graphs of leaves on a driver or a worker.

A graph is given as `needs`, which maps each vertex to those that it depends on. Nothing here
recurses, because an op graph can be far deeper than Python's recursion limit.
"""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

V = TypeVar("V", bound=Hashable)


def breadth_first(starts: Iterable[V], neighbours: Callable[[V], Iterable[V]]) -> list[V]:
    """Each vertex that can be reached from `starts`, once, with the nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for vertex in found:
        for neighbour in neighbours(vertex):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found


def topological_order(needs: Mapping[V, Sequence[V]]) -> list[V]:
    """The vertices in depth-first postorder, so that each comes after all that it needs.

    If `needs` is in such an order already, that order is kept. Unlike `graphlib`, this accepts
    cycles, though their vertices cannot all come after what they need.
    """
    order: list[V] = []
    seen: set[V] = set()
    for root in needs:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(needs[root]))]
        while stack:
            vertex, remaining = stack[-1]
            for needed in remaining:
                if needed not in seen:
                    seen.add(needed)
                    stack.append((needed, iter(needs[needed])))
                    break
            else:
                order.append(vertex)
                stack.pop()
    return order


def reversed_edges(needs: Mapping[V, Sequence[V]]) -> dict[V, list[V]]:
    """For each vertex, those that need it."""
    dependents: dict[V, list[V]] = {vertex: [] for vertex in needs}
    for vertex, dependencies in needs.items():
        for needed in dependencies:
            dependents[needed].append(vertex)
    return dependents


def strongly_connected_components(needs: Mapping[V, Sequence[V]]) -> dict[V, V]:
    """Maps each vertex to one representative of its component, by Kosaraju's algorithm."""
    dependents = reversed_edges(needs)
    representatives: dict[V, V] = {}
    for root in reversed(topological_order(needs)):
        if root not in representatives:
            component = breadth_first(
                [root], lambda v: (n for n in dependents[v] if n not in representatives)
            )
            representatives.update(dict.fromkeys(component, root))
    return representatives


def phases_by_label(
    needs: Mapping[V, Sequence[V]], labels: Mapping[V, int], first: int
) -> list[tuple[int, list[V]]]:
    """Orders a graph without cycles in phases, each a label and some vertices that have it.

    The first phase is for the label `first`. A phase goes on while any vertex with its label is
    ready, and the next is for the highest label that is ready then. A vertex without a label is in
    no phase, but those that need it still wait for all that it needs.
    """
    dependents = reversed_edges(needs)
    waiting = {vertex: len(dependencies) for vertex, dependencies in needs.items()}
    ready: dict[int | None, list[V]] = collections.defaultdict(list)
    for vertex in needs:
        if not waiting[vertex]:
            ready[labels.get(vertex)].append(vertex)
    phases: list[tuple[int, list[V]]] = []
    label: int | None = first
    while label is not None:
        members = []
        while queue := ready[None] or ready[label]:
            vertex = queue.pop()
            if vertex in labels:
                members.append(vertex)
            for dependent in dependents[vertex]:
                waiting[dependent] -= 1
                if not waiting[dependent]:
                    ready[labels.get(dependent)].append(dependent)
        if members:
            phases.append((label, members))
        label = max((key for key in ready if key is not None and ready[key]), default=None)
    return phases
