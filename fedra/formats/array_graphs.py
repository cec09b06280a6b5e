"""Writes and reads the payload of an array leaf, on the driver or on a worker.

Its document has the types of the `inputs`, the `nodes` as `[primitive, operands, options]`, and the
`results`. Inputs and then nodes are numbered from 0. No type of a node is stored: reading works
each out again, and so checks the whole graph.
"""

import threading
from typing import Any

import cachetools

from fedra.arrays import checks, primitives
from fedra.arrays.graph import Graph, Node, bind, placeholder
from fedra.errors import FormatError
from fedra.formats import payloads
from fedra.ir.leaf import Effect, Leaf


def write(graph: Graph) -> bytes:
    numbers = {node: number for number, node in enumerate((*graph.inputs, *graph.nodes))}
    constants, nodes = [], []
    for node in graph.nodes:
        options = dict(node.options)
        if node.primitive == "constant":
            constants.append(options["value"])
            options["value"] = len(constants) - 1
        nodes.append([node.primitive, [numbers[x] for x in node.operands], options])
    inputs, results = [str(x.type) for x in graph.inputs], [numbers[x] for x in graph.results]
    return payloads.pack({"inputs": inputs, "nodes": nodes, "results": results}, constants)


def read(payload: bytes) -> Graph:
    with payloads.reading("an array graph"):
        document, constants = payloads.unpack(payload)
        nodes = [placeholder(payloads.tensor_type(text)) for text in document["inputs"]]
        inputs = list(nodes)
        for primitive, operands, options in document["nodes"]:
            if primitive == "constant":
                options["value"] = payloads.item(constants, options["value"])
            nodes.append(_node(primitive, [payloads.item(nodes, x) for x in operands], options))
        return Graph(inputs, [payloads.item(nodes, number) for number in document["results"]])


@cachetools.cached(cachetools.LRUCache(1024), key=lambda leaf: leaf.digest, lock=threading.Lock())
def runnable(leaf: Leaf) -> Graph:
    """The graph of a leaf as backends get it: known to have the leaf's type, and with checks."""
    graph, signature = read(leaf.payload), leaf.type_signature
    parameter = () if signature.parameter is None else signature.parameter.atoms
    found = [[node.type for node in nodes] for nodes in (graph.inputs, graph.results)]
    if found != [list(parameter), list(signature.result.atoms)]:
        raise FormatError("A leaf is damaged: its array graph does not have the leaf's type.")
    return checks.with_checks(graph)


def effectful_ops(payload: bytes) -> dict[str, Effect]:
    return {"checked": Effect.ASSERTION} if "checked" in read(payload).primitives else {}


def _node(primitive: str, operands: list[Node], options: dict[str, Any]) -> Node:
    if primitive not in primitives.RULES:
        raise FormatError(
            f"A leaf uses the array primitive {primitive!r:.40}, which this version of Fedra does "
            "not have. Upgrade Fedra."
        )
    return bind(primitive, *operands, **options)
