"""Splits a graph into few parts that run one after another, each with one label."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import attrs

from fedra import ordering
from fedra.formats.tensorflow.nodes import Node, node_of
from fedra.graph import pruning
from fedra.graph.structure import OpGraph, sources_of
from fedra.ir.leaf import Leaf
from fedra.types import dtypes


@attrs.frozen
class Part:
    """A leaf from some of the graph's tensors to others. `nodes` leaves out what is copied."""

    label: int
    nodes: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    leaf: Leaf


def is_copied(node: Node) -> bool:
    """Whether it computes nothing, so that each part that needs it gets its own."""
    is_number = node.op == "Identity" and node.dtypes[0] in set(dtypes.NAMES) - {"str"}
    return is_number or node.op in ("Const", "NoOp", "Placeholder")


def inseparable(graph: OpGraph) -> list[list[str]]:
    """The nodes that are not copied, in groups that must each stay in one part.

    A variable, table, list or dataset cannot pass between parts. So all that handle one are a
    group, with whatever lies on a path from one of them to another.
    """
    needs = {name: sources_of(node) for name, node in graph.nodes.items()}
    for node in graph.nodes.values():
        for tensor in node.inputs:
            if graph.dtype_of(tensor) not in dtypes.NAMES and tensor not in graph.inputs:
                needs[node_of(tensor)].append(node.name)
    groups: dict[str, list[str]] = {}
    leaders = ordering.cycles_merged(needs)
    for name in graph.nodes:
        groups.setdefault(leaders[name], []).append(name)
    return [group for group in groups.values() if group[1:] or not is_copied(graph.nodes[group[0]])]


def split(
    graph: OpGraph, groups: Sequence[Sequence[str]], labels: Sequence[int]
) -> tuple[list[Part], list[str]]:
    """The parts in the order that they run, and the tensors that are the graph's results.

    Each of the `inseparable` groups has a label. The lowest label gets as few parts as it can.
    """
    unit = {name: group[0] for group in groups for name in group}
    needs: dict[str, list[str]] = {unit.get(name, name): [] for name in graph.nodes}
    for name, node in graph.nodes.items():
        own = unit.get(name, name)
        needs[own] += [unit.get(s, s) for s in sources_of(node) if unit.get(s, s) != own]
    labelled = {group[0]: label for group, label in zip(groups, labels, strict=True)}
    phases = min(
        (ordering.in_phases(needs, labelled, first) for first in sorted(set(labels))),
        key=lambda phases: (sum(label == min(labels) for label, _ in phases), len(phases)),
    )
    phase_of = {leader: index for index, (_, own) in enumerate(phases) for leader in own}
    homes = {n: phase_of[unit[n]] for n in unit if not is_copied(graph.nodes[n])}
    return _parts(graph, [label for label, _ in phases], homes)


def _parts(
    graph: OpGraph, labels: Sequence[int], homes: Mapping[str, int]
) -> tuple[list[Part], list[str]]:
    results = [_origin(graph, tensor) for tensor in graph.outputs]
    members: list[list[str]] = [[] for _ in labels]
    for name in sorted(homes, key=graph.position.__getitem__):
        members[homes[name]].append(name)
    # The last part gives the results that are constants.
    constants = [t for t in results if t not in graph.inputs and node_of(t) not in homes]
    starts = [*members[:-1], [*members[-1], *map(node_of, constants)]]
    inputs = [_crossing(graph, own, homes) for own in starts]
    outputs: list[list[str]] = [[] for _ in labels]
    for tensor in dict.fromkeys(itertools.chain(*inputs, results)):
        if tensor not in graph.inputs:
            outputs[homes.get(node_of(tensor), -1)].append(tensor)
    parts = []
    for index, own in enumerate(members):

        def waits_for(name: str, index: int = index) -> bool:
            return homes.get(name, index) == index and graph.nodes[name].op != "Placeholder"

        read = {node_of(t) for name in own for t in graph.nodes[name].inputs}
        read.update(map(node_of, outputs[index]))
        ends = [name for name in own if name not in read]
        leaf = pruning.cut(graph, inputs[index], outputs[index], ends, waits_for=waits_for)
        parts.append(Part(labels[index], tuple(own), inputs[index], tuple(outputs[index]), leaf))
    return parts, results


def _crossing(graph: OpGraph, members: Sequence[str], homes: Mapping[str, int]) -> tuple[str, ...]:
    """The tensors that some nodes, and the copies that they need, read from outside their part."""
    home, found = homes[members[0]], dict[str, None]()

    def inner_sources(name: str) -> Iterator[str]:
        node = graph.nodes[name]
        for tensor in node.inputs:
            if tensor in graph.inputs or homes.get(node_of(tensor), home) != home:
                found[tensor] = None
            else:
                yield node_of(tensor)
        yield from (other for other in node.control_inputs if other not in homes)

    ordering.breadth_first(members, inner_sources)
    return tuple(found)


def _origin(graph: OpGraph, tensor: str) -> str:
    while is_copied(node := graph.nodes[node_of(tensor)]) and node.inputs:
        tensor = node.inputs[0]
    return tensor
