"""Gives each op of a TensorFlow leaf to the first backend whose capability table has it."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fedra.backends import splitting
from fedra.backends.compiling import CompilingBackend
from fedra.backends.protocol import Backend
from fedra.backends.splitting import SubgraphReport
from fedra.formats.operations import operation_of
from fedra.formats.tensorflow import graph_defs
from fedra.formats.tensorflow.nodes import Node
from fedra.graph import partitioning
from fedra.graph.structure import OpGraph
from fedra.types import dtypes

# These compute nothing, and reports do not count them.
PLUMBING = frozenset({"Const", "Identity", "IdentityN", "NoOp", "Placeholder"})
# Tables do not list these, since what matters is the ops around them or within them.
_STRUCTURAL = PLUMBING | {
    *("If", "StatelessIf", "StatelessWhile", "While", "PartitionedCall", "StatefulPartitionedCall"),
    *("Rank", "Shape", "Size", "StopGradient"),
}
_NUMBERS = set(dtypes.NAMES) - {"str"}


class Placing:
    """Where the ops of a graph go.

    Attributes:
        groups: The nodes that must stay together.
        labels: For each group, the position of the first backend that takes it, if any does.
        reasons: For each node that the first backend does not get, why.
    """

    def __init__(self, graph: OpGraph, backends: Sequence[Backend]) -> None:
        self._graph = graph
        self._backends = backends
        self._why_not_whole = [backend.why_not(graph.leaf) for backend in backends]
        self._takes_ops = [not splitting.why_not_split(graph.leaf, each) for each in backends]
        self.groups = partitioning.inseparable(graph)
        self.reasons: dict[str, str] = {}
        self.labels = list(map(self._place, self.groups))

    @property
    def offloads_work(self) -> bool:
        nodes = self._graph.nodes.values()
        return any(node.op not in PLUMBING and node.name not in self.reasons for node in nodes)

    def reports(self, partitions: int) -> tuple[SubgraphReport, ...]:
        return reports_on(self._graph, self.reasons, partitions)

    def _place(self, group: Sequence[str]) -> int | None:
        nodes = [self._graph.nodes[name] for name in group]
        for label in range(len(self._backends)):
            refusals = [self._why_not(node, label) for node in nodes]
            if not any(refusals):
                return label
            shared = "it lies between ops that share a variable, a table, a list or a dataset"
            for name, refusal in zip(group, refusals, strict=True):
                self.reasons.setdefault(name, refusal or shared)
        return None

    def _why_not(self, node: Node, label: int) -> str | None:
        backend, graph = self._backends[label], self._graph
        # A later backend that takes all of the leaf takes any part of it.
        if not self._takes_ops[label] or (label and not self._why_not_whole[label]):
            return self._why_not_whole[label]
        assert isinstance(backend, CompilingBackend)
        definition = graph.definitions[node.name]
        inner = (n for function in graph.functions_of([definition]) for n in function.node_def)
        ops = [n for n in (definition, *inner) if n.op not in graph.functions]
        for each in ops:
            if reason := backend.why_not_op(operation_of(each), graph_defs.effect_of(each.op)):
                return reason
        for dtype in (*map(graph.dtype_of, node.inputs), *node.dtypes):
            if dtype not in _NUMBERS:
                return f"op {node.op} handles a {dtype}, and {backend.name} works on numbers"
        # A whole leaf may try its luck. One part that failed to compile would waste the others.
        listed = backend.table().ops
        unknown = next((n.op for n in ops if n.op not in listed and n.op not in _STRUCTURAL), None)
        return unknown and f"op {unknown} is not in the capability table of {backend.name}"


def reports_on(
    graph: OpGraph, reasons: Mapping[str, str], partitions: int
) -> tuple[SubgraphReport, ...]:
    """The main graph, and then each function. A function goes where the node that calls it does."""
    ops = [node.name for node in graph.nodes.values() if node.op not in PLUMBING]
    stayed = collections.Counter(reasons[name] for name in ops if name in reasons)
    reports = [
        SubgraphReport("main", len(ops) - stayed.total(), len(ops), partitions, dict(stayed))
    ]
    for name in ops:
        for role, total in _functions(graph, graph.definitions[name]):
            label = f"{role} of {name}"
            if name in reasons:
                reports.append(SubgraphReport(label, 0, total, 0, {reasons[name]: total}))
            else:
                reports.append(SubgraphReport(label, total, total, 1))
    return tuple(reports)


def _functions(graph: OpGraph, node: Any) -> Iterator[tuple[str, int]]:
    """The attributes by which a node calls functions, each with the ops that those hold."""
    for role, value in sorted(node.attr.items()) if graph.functions else ():
        caller = graph_defs.NodeDef(attr={role: value})
        if total := _count(f.node_def for f in graph.functions_of([caller])):
            yield role, total


def _count(bodies: Iterable[Iterable[Any]]) -> int:
    return sum(node.op not in PLUMBING for body in bodies for node in body)
