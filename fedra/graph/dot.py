"""Draws a graph's nodes in Graphviz's DOT language, on the driver."""

import itertools
from collections.abc import Mapping, Sequence

from fedra.formats.tensorflow.nodes import Node, node_of

# Paul Tol's pale scheme, which stays distinct with colour blindness.
_COLOURS = ("#bbccee", "#eeeebb", "#ccddaa", "#ffcccc", "#cceeff", "#dddddd")


def to_dot(title: str, nodes: Sequence[Node], backends: Mapping[str, str]) -> str:
    colours = dict(zip(dict.fromkeys(backends.values()), itertools.cycle(_COLOURS), strict=False))
    ids = {node.name: f"n{index}" for index, node in enumerate(nodes)}
    lines = [
        f"label={_quoted(title)}",
        "labelloc=t",
        'node [shape=box, style="rounded,filled", fillcolor=white, fontname=Helvetica]',
    ]
    for node in nodes:
        fill = f', fillcolor="{colours[backends[node.name]]}"' if node.name in backends else ""
        label = _quoted(" ".join([node.op, *node.dtypes]), node.name)
        lines.append(f"{ids[node.name]} [label={label}{fill}]")
        lines += [f"{ids[node_of(tensor)]} -> {ids[node.name]}" for tensor in node.inputs]
        lines += [f"{ids[name]} -> {ids[node.name]} [style=dashed]" for name in node.control_inputs]
    if colours:
        keys = (
            f'key{index} [label={_quoted(backend)}, fillcolor="{colour}"]'
            for index, (backend, colour) in enumerate(colours.items())
        )
        lines.append(f'subgraph cluster_key {{ label="backends"; {"; ".join(keys)} }}')
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _quoted(*lines: str) -> str:
    """A quoted label. Graphviz interprets entities and backslashes in one, so those are escaped."""
    printable = (line if line.isprintable() else repr(line) for line in lines)
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"{}"'.format("\\n".join(line.translate(escapes) for line in printable))
