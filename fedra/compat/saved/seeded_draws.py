"""Makes the random ops that have a seed of their own start afresh in each call, as in TFF.

TFF opens a session for each call, and Fedra keeps one, in which such an op would draw on. Its first
draw is what the stateless op gives for the same key and counter, so that takes its place.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fedra.formats.tensorflow.graph_defs import (
    BRANCHES,
    CALLS,
    GraphDef,
    NodeDef,
    function_references,
    nodes_in,
)
from fedra.graph.rewriting import constant_node
from fedra.ordering import breadth_first

_STATELESS = {
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_PHILOX = 1


def restart(graph: GraphDef) -> None:
    """Leaves the ops in loops and datasets as they are, since they must draw on within a call."""
    bodies = {function.signature.name: function.node_def for function in graph.library.function}
    loops = (node for node in nodes_in(graph) if node.op not in (*CALLS, *BRANCHES, *bodies))
    repeated = set(breadth_first(_callees(loops), lambda name: _callees(bodies.get(name, ()))))
    _replace_draws(graph.node, "{}")
    for name in bodies.keys() - repeated:
        _replace_draws(bodies[name], "{}:output:0")


def _callees(nodes: Iterable[NodeDef]) -> list[str]:
    """An op may be the name of a function too."""
    return [
        name for node in nodes for name in (node.op, *(f.name for f in function_references(node)))
    ]


def _replace_draws(nodes: Any, edge: str) -> None:
    for node in [node for node in nodes if node.op in _STATELESS]:
        seeds = np.array([node.attr[name].i for name in ("seed", "seed2")]).astype(np.uint64)
        if not seeds.any():
            continue
        constants: dict[str, np.ndarray] = {
            f"{node.name}/key": seeds[:1],
            f"{node.name}/counter": np.array([0, seeds[1]], np.uint64),
            f"{node.name}/algorithm": np.array(_PHILOX, np.int32),
        }
        nodes.extend(constant_node(name, value) for name, value in constants.items())
        types = {name: value.type for name, value in node.attr.items()}
        node.op = _STATELESS[node.op]
        node.input[1:1] = list(map(edge.format, constants))
        node.attr.clear()
        node.attr["Tshape"].type = types["T"]
        node.attr["dtype"].type = types.get("Tout") or types["dtype"]
