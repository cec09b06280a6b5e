"""Splits a graph into a few parts that run one after another, on the driver or on a worker.

The caller labels each group of nodes with a number, such as the position of the backend that should
run it. All the nodes of a part have the same label.
"""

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
    """A piece of a graph, as a leaf from some of the graph's tensors to others.

    `nodes` leaves out constants and other nodes that are copied into each part that needs them.
    """

    label: int
    nodes: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    leaf: Leaf


def _is_copied(node: Node) -> bool:
    """Whether a node computes nothing, so that each part that needs it gets its own copy."""
    is_number = node.op == "Identity" and node.dtypes[0] in set(dtypes.NAMES) - {"str"}
    return is_number or node.op in ("Const", "NoOp", "Placeholder")


def inseparable(graph: OpGraph) -> list[list[str]]:
    """The nodes that are not copied, in groups that must each stay in one part.

    A variable, table, list or dataset cannot pass between parts. So all the nodes that use one form
    a group, together with any node on a path from one of them to another.
    """
    needs = {name: sources_of(node) for name, node in graph.nodes.items()}
    for node in graph.nodes.values():
        for tensor in node.inputs:
            if graph.dtype_of(tensor) not in dtypes.NAMES and tensor not in graph.inputs:
                needs[node_of(tensor)].append(node.name)
    groups: dict[str, list[str]] = {}
    leaders = ordering.strongly_connected_components(needs)
    for name in graph.nodes:
        groups.setdefault(leaders[name], []).append(name)
    return [
        group
        for group in groups.values()
        if len(group) > 1 or not _is_copied(graph.nodes[group[0]])
    ]


def split(
    graph: OpGraph, groups: Sequence[Sequence[str]], labels: Sequence[int]
) -> tuple[list[Part], list[str]]:
    """The parts in the order that they run, and the tensors that are the graph's results.

    Each of the `inseparable` groups has a label. The lowest label gets as few parts as it can.
    """
    # Each group is scheduled as one vertex, which is named after its first node.
    leader_of = {name: group[0] for group in groups for name in group}
    needs: dict[str, list[str]] = {leader_of.get(name, name): [] for name in graph.nodes}
    for name, node in graph.nodes.items():
        own = leader_of.get(name, name)
        needs[own] += [leader_of.get(s, s) for s in sources_of(node) if leader_of.get(s, s) != own]
    labelled = {group[0]: label for group, label in zip(groups, labels, strict=True)}
    phases = min(
        (ordering.phases_by_label(needs, labelled, first) for first in sorted(set(labels))),
        key=lambda phases: (sum(label == min(labels) for label, _ in phases), len(phases)),
    )
    phase_of = {leader: index for index, (_, own) in enumerate(phases) for leader in own}
    part_of = {n: phase_of[leader_of[n]] for n in leader_of if not _is_copied(graph.nodes[n])}
    return _parts(graph, [label for label, _ in phases], part_of)


def _parts(
    graph: OpGraph, labels: Sequence[int], part_of: Mapping[str, int]
) -> tuple[list[Part], list[str]]:
    """Builds the parts, given the label of each and the index of the part that each node is in."""
    results = [_origin(graph, tensor) for tensor in graph.outputs]
    members: list[list[str]] = [[] for _ in labels]
    for name in sorted(part_of, key=graph.position.__getitem__):
        members[part_of[name]].append(name)
    # The last part gives the results that are constants.
    constants = [t for t in results if t not in graph.inputs and node_of(t) not in part_of]
    starts = [*members[:-1], [*members[-1], *map(node_of, constants)]]
    inputs = [_inputs_of_part(graph, own, part_of) for own in starts]
    outputs: list[list[str]] = [[] for _ in labels]
    for tensor in dict.fromkeys(itertools.chain(*inputs, results)):
        if tensor not in graph.inputs:
            outputs[part_of.get(node_of(tensor), -1)].append(tensor)
    parts = []
    for index, own in enumerate(members):

        def waits_for(name: str, index: int = index) -> bool:
            return part_of.get(name, index) == index and graph.nodes[name].op != "Placeholder"

        read = {node_of(t) for name in own for t in graph.nodes[name].inputs}
        read.update(map(node_of, outputs[index]))
        ends = [name for name in own if name not in read]
        leaf = pruning.cut(graph, inputs[index], outputs[index], ends, waits_for=waits_for)
        parts.append(Part(labels[index], tuple(own), inputs[index], tuple(outputs[index]), leaf))
    return parts, results


def _inputs_of_part(
    graph: OpGraph, members: Sequence[str], part_of: Mapping[str, int]
) -> tuple[str, ...]:
    """The tensors that some nodes, and the copies that they need, read from outside their part."""
    part = part_of[members[0]]
    found: dict[str, None] = {}

    def inner_sources(name: str) -> Iterator[str]:
        node = graph.nodes[name]
        for tensor in node.inputs:
            if tensor in graph.inputs or part_of.get(node_of(tensor), part) != part:
                found[tensor] = None
            else:
                yield node_of(tensor)
        yield from (other for other in node.control_inputs if other not in part_of)

    ordering.breadth_first(members, inner_sources)
    return tuple(found)


def _origin(graph: OpGraph, tensor: str) -> str:
    """The tensor that another is a copy of, found by following identities backwards."""
    while _is_copied(node := graph.nodes[node_of(tensor)]) and node.inputs:
        tensor = node.inputs[0]
    return tensor
