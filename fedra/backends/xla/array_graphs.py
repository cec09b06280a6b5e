"""Which array graphs XLA takes, and how their checks are reported, on a driver or a worker.

XLA has no assertions. So an array leaf that runs alone returns one more result, a *status*. That is
0 if all is well, and otherwise the number of the first check that failed, counting from 1.
"""

from collections.abc import Sequence
from typing import Any

from fedra.arrays import primitives
from fedra.arrays.graph import Graph, Node

_OF_VARYING_SHAPE = ("append", "compress")


def why_not(graph: Graph) -> str | None:
    for primitive in _OF_VARYING_SHAPE:
        if primitive in graph.primitives:
            return f"the shape that {primitive} gives depends on values"
    return None


def checks_of(graph: Graph) -> list[Node]:
    """The graph's checks, in the order in which they run."""
    return [node for node in graph.nodes if node.primitive == "checked"]


def without_status(graph: Graph, results: Sequence[Any]) -> Sequence[Any]:
    """Drops the status from a graph's results. If it is not 0, raises the error of that check."""
    *own, status = results
    if status:
        options = checks_of(graph)[int(status) - 1].options
        raise primitives.ERRORS[options["error"]](options["message"])
    return own
