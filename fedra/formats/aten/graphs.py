"""Writes and reads the payload of a PyTorch leaf, on the driver or on a worker.

A graph has the number of its `inputs`, its `nodes` as `[op, arguments, keywords, outputs]`, and its
`results`. The inputs, the payload's constants, and then the outputs of each node are numbered from
0. An argument is JSON, in which `{"value": 3}` and `{"dtype": "int64"}` stand for what they say.
"""

import functools
import itertools
import threading
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any

import attrs
import cachetools
import numpy as np

from fedra.errors import FormatError
from fedra.formats import payloads
from fedra.ir.leaf import Effect, Leaf
from fedra.types import dtypes

_EFFECTS = {"fedra.fresh_key": Effect.RANDOM, "fedra.check": Effect.ASSERTION}
# These could choose another device, or make an op write to its operand.
_FORBIDDEN_KEYWORDS = frozenset(
    ["device", "generator", "layout", "memory_format", "out", "pin_memory"]
)
_MOST_OUTPUTS = 64
_LONGEST_TEXT = 1000


@attrs.frozen
class Reference:
    """An argument that is an input, a constant, or the output of an earlier node."""

    number: int


@attrs.frozen
class Node:
    """One call of an op. An argument is a reference, a plain value, a dtype, or a tuple."""

    op: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    outputs: int

    @property
    def references(self) -> Iterator[Reference]:
        return references_in((self.arguments, tuple(self.keywords.values())))

    def renumbered(self) -> "Node":
        """The same call, with its `references` numbered from 0."""
        numbers = itertools.count()

        def moved(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return tuple(map(moved, argument))
            return Reference(next(numbers)) if isinstance(argument, Reference) else argument

        arguments = moved(self.arguments)
        keywords = {name: moved(value) for name, value in self.keywords.items()}
        return Node(self.op, arguments, keywords, self.outputs)


@attrs.frozen
class Graph:
    inputs: int
    constants: Sequence[np.ndarray]
    nodes: Sequence[Node]
    results: Sequence[Reference]


@attrs.frozen
class Captured:
    """The content of a payload.

    Attributes:
        bytes_per_row: The driver's estimate of the memory that the graph needs for each row.
        for_one_row: A graph to use instead if the unknown size is 1, where the code differs.
    """

    graph: Graph
    bytes_per_row: int = 0
    for_one_row: Graph | None = None

    @property
    def ops(self) -> set[str]:
        graphs = filter(None, [self.graph, self.for_one_row])
        return {node.op for graph in graphs for node in graph.nodes}


def references_in(argument: Any) -> Iterator[Reference]:
    if isinstance(argument, Reference):
        yield argument
    elif isinstance(argument, tuple):
        for part in argument:
            yield from references_in(part)


@functools.cache
def allowed_ops() -> dict[str, str]:
    """Each op that a graph may use, with its group in `aten_ops.toml`."""
    table = tomllib.loads(resources.files(__package__).joinpath("aten_ops.toml").read_text())
    return {op: group for group, ops in table.items() for op in ops.split()}


def write(captured: Captured) -> bytes:
    graphs = list(filter(None, [captured.graph, captured.for_one_row]))
    documents = [
        {
            "inputs": graph.inputs,
            "constants": len(graph.constants),
            "nodes": [_encoded((x.op, x.arguments, x.keywords, x.outputs)) for x in graph.nodes],
            "results": [result.number for result in graph.results],
        }
        for graph in graphs
    ]
    document = {"graphs": documents, "bytes_per_row": captured.bytes_per_row}
    return payloads.pack(document, [each for graph in graphs for each in graph.constants])


def read(payload: bytes) -> Captured:
    with payloads.reading("a PyTorch graph"):
        document, constants = payloads.unpack(payload)
        remaining = iter(constants)
        graph, *others = (_read_graph(each, remaining) for each in document["graphs"])
        return Captured(graph, _count(document["bytes_per_row"], 2**62), *others)


@cachetools.cached(cachetools.LRUCache(256), key=lambda leaf: leaf.digest, lock=threading.Lock())
def runnable(leaf: Leaf) -> Captured:
    """The content of a leaf, once it is known to have as many inputs and results as the leaf."""
    captured, signature = read(leaf.payload), leaf.type_signature
    inputs = 0 if signature.parameter is None else len(signature.parameter.atoms)
    for graph in filter(None, [captured.graph, captured.for_one_row]):
        if (graph.inputs, len(graph.results)) != (inputs, len(signature.result.atoms)):
            raise FormatError("A leaf is damaged: its PyTorch graph does not have the leaf's type.")
    return captured


def effectful_ops(payload: bytes) -> dict[str, Effect]:
    ops = read(payload).ops
    require_allowed(ops)
    return {op: _EFFECTS[op] for op in ops & _EFFECTS.keys()}


def require_allowed(ops: set[str]) -> None:
    if refused := sorted(ops - allowed_ops().keys()):
        raise FormatError(
            f"A leaf uses the PyTorch op {refused[0]!r:.80}, which is not on this Fedra's "
            "allow-list. If a newer Fedra made the leaf, upgrade this one."
        )


def _encoded(argument: Any) -> Any:
    if isinstance(argument, Reference):
        return {"value": argument.number}
    if isinstance(argument, np.dtype):
        return {"dtype": argument.name}
    if isinstance(argument, Mapping):
        return {name: _encoded(value) for name, value in argument.items()}
    return list(map(_encoded, argument)) if isinstance(argument, tuple) else argument


def _read_graph(document: Mapping[str, Any], remaining: Iterator[np.ndarray]) -> Graph:
    inputs = _count(document["inputs"], 2**20)
    constants = [next(remaining, None) for _ in range(_count(document["constants"], 2**20))]
    if any(constant is None for constant in constants):
        raise ValueError("it lacks a constant")
    defined, nodes = inputs + len(constants), []
    for op, arguments, keywords, outputs in document["nodes"]:
        if (
            type(op) is not str
            or type(arguments) is not tuple
            or _FORBIDDEN_KEYWORDS & set(keywords)
        ):
            raise ValueError(f"a call of {op!r:.80} is malformed")
        named = {name: _decoded(value, defined) for name, value in keywords.items()}
        positional = tuple(_decoded(argument, defined) for argument in arguments)
        nodes.append(Node(op, positional, named, _count(outputs, _MOST_OUTPUTS)))
        defined += outputs
    results = [Reference(_count(number, defined - 1)) for number in document["results"]]
    return Graph(inputs, [x for x in constants if x is not None], nodes, results)


def _decoded(argument: Any, defined: int, is_in_list: bool = False) -> Any:
    match argument:
        case {"value": number}:
            return Reference(_count(number, defined - 1))
        case {"dtype": str(name)} if name != "str":
            return dtypes.to_dtype(name)
        case tuple() if not is_in_list:
            return tuple(_decoded(part, defined, is_in_list=True) for part in argument)
        case None | float():
            return argument
        case int() if -(2**63) <= argument < 2**63:
            return argument
        case str() if len(argument) <= _LONGEST_TEXT and argument.isprintable():
            return argument
    raise ValueError(f"{argument!r:.80} is not an argument")


def _count(number: Any, most: int) -> int:
    if type(number) is not int or not 0 <= number <= most:
        raise ValueError(f"{number!r:.20} is not a number from 0 to {most}")
    return number
