"""Rewrites a TFF graph's seeded random ops, on the driver, so that they restart in each call.

TFF opens a new session for each call, so such an op draws the same numbers every time. Fedra keeps
one session, where the op would continue its stream. Its first draw equals what the stateless op
gives for the same key and counter, so the stateless op takes its place.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fedra.formats.tensorflow.graph_defs import BRANCHES, CALLS
from fedra.formats.tensorflow.protos import GraphDef, NodeDef, function_references, nodes_in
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
    """Rewrites the ops in place, except in loops and datasets, where each pass must draw anew."""
    bodies = {function.signature.name: function.node_def for function in graph.library.function}
    loops = (node for node in nodes_in(graph) if node.op not in (*CALLS, *BRANCHES, *bodies))
    repeated = set(breadth_first(_callees(loops), lambda name: _callees(bodies.get(name, ()))))
    _replace_draws(graph.node, "{}")
    for name in bodies.keys() - repeated:
        _replace_draws(bodies[name], "{}:output:0")


def _callees(nodes: Iterable[NodeDef]) -> list[str]:
    """The names of the functions that these nodes may call. An op's own name may be one."""
    return [
        name for node in nodes for name in (node.op, *(f.name for f in function_references(node)))
    ]


def _replace_draws(nodes: Any, edge: str) -> None:
    """`edge` is the format in which these nodes name a constant's output."""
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
