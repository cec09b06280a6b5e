"""Splits a leaf whose ops the preferred backend takes only in part, on a driver or a worker."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs
import cachetools

from fedra.backends.offloading import SubgraphReport, why_not_split
from fedra.backends.protocol import Backend, Cancellation, Executable
from fedra.ir.leaf import Leaf

if TYPE_CHECKING:
    from fedra.graph.partitioning import Part


@attrs.frozen
class Split:
    """A backend for one leaf only, which runs each part of that leaf on one of `backends`.

    Attributes:
        digest: The digest of the leaf.
        parts: The parts, in the order in which they run. A part's label is the position of its
            backend in `backends`.
        inputs: The names of the tensors that are the leaf's arguments.
        results: The names of the tensors that are its results.
    """

    backends: tuple[Backend, ...]
    digest: str
    parts: Sequence[Part] = attrs.field(eq=False)
    inputs: Sequence[str] = attrs.field(eq=False)
    results: Sequence[str] = attrs.field(eq=False)
    subgraphs: tuple[SubgraphReport, ...] = attrs.field(eq=False)

    @property
    def name(self) -> str:
        return " + ".join(backend.name for backend in engines_of(self))

    def why_not(self, leaf: Leaf) -> str | None:
        return None if leaf.digest == self.digest else "it was made for another leaf"

    def compile(self, leaf: Leaf) -> Executable:
        steps = [(part, self.backends[part.label].compile(part.leaf)) for part in self.parts]
        last_use = {t: index for index, part in enumerate(self.parts) for t in part.inputs}
        last_use |= dict.fromkeys(self.results, len(steps))

        def run(arguments: Sequence[Any], cancellation: Cancellation) -> list[Any]:
            values = dict(zip(self.inputs, arguments, strict=True))
            for index, (part, executable) in enumerate(steps):
                cancellation.check()
                given = [values.pop(t) if last_use[t] == index else values[t] for t in part.inputs]
                values.update(zip(part.outputs, executable(given, cancellation), strict=True))
            return [values[tensor] for tensor in self.results]

        return run


def engines_of(backend: Backend) -> list[Backend]:
    """The backends that a `Split` uses, in order of preference, or else the backend itself."""
    if not isinstance(backend, Split):
        return [backend]
    return [backend.backends[label] for label in sorted({part.label for part in backend.parts})]


def split_of(leaf: Leaf, backends: Sequence[Backend]) -> Split | None:
    """A split that runs some of a leaf on the first backend and the rest on others, if any does."""
    if len(backends) < 2 or why_not_split(leaf, backends[0]):
        return None
    return _split(leaf, tuple(backends))


@cachetools.cached(
    cachetools.LRUCache(64),
    key=lambda leaf, backends: (leaf.digest, backends),
    lock=threading.Lock(),
)
def _split(leaf: Leaf, backends: tuple[Backend, ...]) -> Split | None:
    from fedra.backends.placing import Placing
    from fedra.graph import partitioning
    from fedra.graph.structure import OpGraph

    graph = OpGraph(leaf)
    placing = Placing(graph, backends)
    labels = [label for label in placing.labels if label is not None]
    is_all_placed = len(labels) == len(placing.labels)
    uses_later_backend = any(label > 0 for label in labels)
    if not (is_all_placed and uses_later_backend and placing.offloads_work):
        return None
    parts, results = partitioning.split(graph, placing.groups, labels)
    if any(backends[part.label].why_not(part.leaf) for part in parts):
        return None
    subgraphs = placing.reports(partitions=sum(part.label == 0 for part in parts))
    return Split(backends, leaf.digest, parts, graph.inputs, results, subgraphs)
