"""Orders of any directed graph, given what each vertex needs. None of them recurses."""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

V = TypeVar("V", bound=Hashable)


def breadth_first(starts: Iterable[V], neighbours: Callable[[V], Iterable[V]]) -> list[V]:
    """Each vertex that can be reached, once, the nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for vertex in found:
        for neighbour in neighbours(vertex):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found


def needs_first(needs: Mapping[V, Sequence[V]]) -> list[V]:
    """Depth first. Without cycles, each vertex follows all it needs, and a good order is kept."""
    order: list[V] = []
    seen: set[V] = set()
    for root, own in needs.items():
        stack = [] if root in seen else [(root, iter(own))]
        seen.add(root)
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
    needed_by: dict[V, list[V]] = {vertex: [] for vertex in needs}
    for vertex, own in needs.items():
        for needed in own:
            needed_by[needed].append(vertex)
    return needed_by


def cycles_merged(needs: Mapping[V, Sequence[V]]) -> dict[V, V]:
    """For each vertex, the one that stands for its strongly connected component (Kosaraju)."""
    needed_by = reversed_edges(needs)
    leaders: dict[V, V] = {}
    for root in reversed(needs_first(needs)):
        if root not in leaders:
            component = breadth_first(
                [root], lambda v: (n for n in needed_by[v] if n not in leaders)
            )
            leaders.update(dict.fromkeys(component, root))
    return leaders


def in_phases(
    needs: Mapping[V, Sequence[V]], labels: Mapping[V, int], first: int
) -> list[tuple[int, list[V]]]:
    """Takes all that one label can reach, and then moves on to the highest label that is ready.

    A vertex with no label holds up those that need it, but is in no phase. There must be no cycle.
    """
    needed_by = reversed_edges(needs)
    waiting = {vertex: len(own) for vertex, own in needs.items()}
    ready: dict[int | None, list[V]] = collections.defaultdict(list)
    for vertex in (vertex for vertex, count in waiting.items() if not count):
        ready[labels.get(vertex)].append(vertex)
    phases: list[tuple[int, list[V]]] = []
    label: int | None = first
    while label is not None:
        members = []
        while queue := ready[None] or ready[label]:
            if (vertex := queue.pop()) in labels:
                members.append(vertex)
            for follower in needed_by[vertex]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    ready[labels.get(follower)].append(follower)
        phases += [(label, members)] if members else []
        label = max((key for key, own in ready.items() if own and key is not None), default=None)
    return phases
