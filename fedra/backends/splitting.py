"""Runs a leaf on several backends, when the preferred one takes only some of its ops."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import cachetools

from fedra.backends import semantics
from fedra.backends.compiling import CompilingBackend
from fedra.backends.protocol import Backend, Cancellation, Executable
from fedra.formats.effects import TENSORFLOW_FORMAT, effects_of
from fedra.ir.leaf import Effect, Leaf

if TYPE_CHECKING:
    from fedra.graph.partitioning import Part


@attrs.frozen
class SubgraphReport:
    """How much of a model's main graph, or of the body of a loop or branch, is offloaded.

    Attributes:
        offloaded: How many of its `total` ops the preferred backend runs.
        partitions: In how many pieces it runs them.
        reasons: Why the other ops stayed, each with the number of ops that it holds for.
    """

    name: str
    offloaded: int
    total: int
    partitions: int
    reasons: Mapping[str, int] = attrs.field(factory=dict, hash=False)

    def __str__(self) -> str:
        pieces = f"{self.partitions} partition{'s' * (self.partitions != 1)}"
        lines = [f"{self.name}: {self.offloaded} of {self.total} ops offloaded, in {pieces}"]
        return "\n".join(lines + [f"  {n} stayed: {why}" for why, n in self.reasons.items()])


@attrs.frozen
class Split:
    """Stands in for a backend, for one leaf. The label of a part is a position in `backends`."""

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
    """The backends that do a backend's work, in order of preference."""
    if not isinstance(backend, Split):
        return [backend]
    return [backend.backends[label] for label in sorted({part.label for part in backend.parts})]


def split_of(leaf: Leaf, backends: Sequence[Backend]) -> Split | None:
    """A way for the first backend to run some of a leaf and the others the rest, if one exists."""
    if len(backends) < 2 or why_not_split(leaf, backends[0]):
        return None
    return _split(leaf, tuple(backends))


def why_not_split(leaf: Leaf, backend: Backend) -> str | None:
    if not (isinstance(backend, CompilingBackend) and backend.partition):
        return "it takes only whole leaves"
    if leaf.format != TENSORFLOW_FORMAT or leaf.format not in backend.formats:
        return "only a TensorFlow graph that it can read can be split"
    if Effect.EXTERNAL in effects_of(leaf):
        # That includes TensorFlow 1's variables and control flow, which no cut may cross.
        return "a leaf that may reach outside the computation stays whole"
    if semantics.draws_numbers(leaf):
        # Another engine may round the arithmetic that shapes a draw in its own way.
        return "a leaf that draws random numbers stays whole"
    return None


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
    if len(labels) < len(placing.labels) or not any(labels) or not placing.offloads_work:
        return None
    parts, results = partitioning.split(graph, placing.groups, labels)
    if any(backends[part.label].why_not(part.leaf) for part in parts):
        return None
    subgraphs = placing.reports(partitions=sum(not part.label for part in parts))
    return Split(backends, leaf.digest, parts, graph.inputs, results, subgraphs)
