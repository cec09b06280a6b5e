"""Shows how a runtime would divide one leaf among its backends. It runs on the driver."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from fedra.backends import registry, splitting
from fedra.backends.offloading import SubgraphReport, why_not_split
from fedra.backends.registry import BackendSpec
from fedra.compiler.models import to_computation
from fedra.errors import BackendError
from fedra.graph.view import Graph, tensorflow_leaf

if TYPE_CHECKING:
    from fedra.graph.structure import OpGraph


@attrs.frozen(repr=False)
class Partitioning:
    """A record of which backend runs each op of a leaf. It prints as a report on each subgraph.

    Attributes:
        parts: The name of the backend and the names of the ops of each part, in execution order.
        subgraphs: Reports on how much the most preferred backend takes. Each has a `name`, counts
            of `offloaded` and `total` ops and of `partitions`, and `reasons`, which maps each
            reason why ops were not offloaded to how many it applies to.
    """

    _graph: Graph
    parts: tuple[tuple[str, tuple[str, ...]], ...]
    subgraphs: tuple[SubgraphReport, ...]

    @property
    def backends(self) -> Mapping[str, str]:
        """The backend of each op. Constants and identities go wherever they are needed."""
        return {name: backend for backend, names in self.parts for name in names}

    def to_dot(self) -> str:
        """A drawing for Graphviz, coloured by backend."""
        return self._graph.to_dot(self.backends)

    def __repr__(self) -> str:
        return "\n".join(map(str, self.subgraphs))


def partition(model: Any, backends: BackendSpec) -> Partitioning:
    """Works out how a runtime with these `backends` will split a leaf. It compiles nothing.

    Args:
        model: A `tf_computation`, or a Keras model or SavedModel as `from_model` takes it.
        backends: A preference list, as for `fd.local`.
    """
    from fedra.backends import placing
    from fedra.graph.structure import OpGraph

    computation = to_computation(model)
    leaf, listed = tensorflow_leaf(computation), registry.to_backends(backends)
    graph = OpGraph(leaf)
    ops = _computing_ops(graph.nodes, graph)
    preferred = registry.available(listed)[:1]
    refusals = []
    for index, backend in enumerate(listed):
        refusal = backend.why_not(leaf)
        split = splitting.split_of(leaf, listed[index:]) if refusal else None
        if refusal and split is None:
            refusals.append(f"{backend.name}: {refusal}")
            continue
        parts = [(backend.name, ops)]
        if split is not None:
            parts = [
                (split.backends[p.label].name, _computing_ops(p.nodes, graph)) for p in split.parts
            ]
        if backend not in preferred:
            subgraphs = placing.reports_on(
                graph, _why_nothing_is_offloaded(graph, preferred[0]), partitions=0
            )
        else:
            subgraphs = split.subgraphs if split else placing.reports_on(graph, {}, partitions=1)
        return Partitioning(Graph(computation), tuple(parts), subgraphs)
    raise BackendError("\n  ".join([f"No backend can run {leaf.name}.", *refusals]))


def _computing_ops(names: Iterable[str], graph: OpGraph) -> tuple[str, ...]:
    """The named nodes, without constants, identities and others that compute nothing."""
    from fedra.backends import placing

    return tuple(name for name in names if graph.nodes[name].op not in placing.PLUMBING)


def _why_nothing_is_offloaded(graph: OpGraph, backend: Any) -> dict[str, str]:
    """The reason for each op why a backend does not run it, when that backend runs none."""
    from fedra.backends import placing

    whole = why_not_split(graph.leaf, backend)
    reasons = {} if whole else placing.Placing(graph, [backend]).reasons
    rest = f"{backend.why_not(graph.leaf)}, and {whole or 'no split would work'}"
    return {name: reasons.get(name, rest) for name in graph.nodes}
