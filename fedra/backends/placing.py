"""Assigns the ops of a TensorFlow leaf to backends, on a driver or a worker.

Each op goes to the first backend whose capability table has it.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedra.backends.compiling import CompilingBackend
from fedra.backends.offloading import SubgraphReport, why_not_split
from fedra.backends.protocol import Backend
from fedra.formats.operations import operation_of
from fedra.formats.tensorflow import graph_defs, protos
from fedra.formats.tensorflow.nodes import Node
from fedra.graph import partitioning
from fedra.graph.structure import OpGraph
from fedra.types import dtypes

# These ops compute nothing, so reports do not count them.
PLUMBING = frozenset({"Const", "Identity", "IdentityN", "NoOp", "Placeholder"})
# Capability tables do not list these ops, since only the ops around or inside them matter.
_STRUCTURAL = PLUMBING | {
    *("If", "StatelessIf", "StatelessWhile", "While", "PartitionedCall", "StatefulPartitionedCall"),
    *("Rank", "Shape", "Size", "StopGradient"),
}
_NUMBERS = set(dtypes.NAMES) - {"str"}


class Placing:
    """An assignment of a graph's ops to a list of backends.

    Attributes:
        groups: The groups of nodes that must stay together.
        labels: For each group, the position of the first backend that takes it, or None.
        reasons: For each node that the first backend does not take, the reason.
    """

    def __init__(self, graph: OpGraph, backends: Sequence[Backend]) -> None:
        self._graph = graph
        self._backends = backends
        self._why_not_whole = [backend.why_not(graph.leaf) for backend in backends]
        self._takes_ops = [not why_not_split(graph.leaf, each) for each in backends]
        self.groups = partitioning.inseparable(graph)
        self.reasons: dict[str, str] = {}
        self.labels = list(map(self._place, self.groups))

    @property
    def offloads_work(self) -> bool:
        """Whether the first backend takes any op that computes something."""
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
        """The reason that the backend at position `label` does not take a node, or None."""
        backend, graph = self._backends[label], self._graph
        if not self._takes_ops[label]:
            return self._why_not_whole[label]
        if label > 0 and not self._why_not_whole[label]:
            return None  # A later backend that takes the whole leaf takes any part of it.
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
        # A whole leaf is tried even if the table lacks some of its ops. A part is not, because one
        # part that failed to compile would waste the work on the others.
        listed = backend.table().ops
        for each in ops:
            if each.op not in listed and each.op not in _STRUCTURAL:
                return f"op {each.op} is not in the capability table of {backend.name}"
        return None


def reports_on(
    graph: OpGraph, reasons: Mapping[str, str], partitions: int
) -> tuple[SubgraphReport, ...]:
    """A report on the main graph, and then one on each function that it calls.

    A function runs on the same backend as the node that calls it.
    """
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
    """Each attribute by which a node calls functions, and the number of ops in those functions."""
    if not graph.functions:
        return
    for role, value in sorted(node.attr.items()):
        functions = graph.functions_of([protos.NodeDef(attr={role: value})])
        total = sum(inner.op not in PLUMBING for each in functions for inner in each.node_def)
        if total:
            yield role, total
