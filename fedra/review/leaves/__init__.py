"""Looks into a leaf of any format, with one module for each format whose graph can be followed."""

import importlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, cast

from fedra.formats.effects import ARRAY_FORMAT, ATEN_FORMAT, TENSORFLOW_FORMAT
from fedra.ir.leaf import Leaf
from fedra.review.flows import Flow, declared
from fedra.review.leaves import opaque
from fedra.review.trail import Trail

# A module is imported on first use, since it may import a framework.
_READERS = {ARRAY_FORMAT: "arrays", ATEN_FORMAT: "aten", TENSORFLOW_FORMAT: "tensorflow"}


class _Reader(Protocol):
    def read(self, leaf: Leaf) -> Any:
        """The leaf's graph."""

    def follow(self, graph: Any, arguments: Sequence[Flow], trail: Trail) -> list[Flow]:
        """The flows of the graph's results."""

    def contents(self, graph: Any) -> Iterator[str]:
        """A line for each constant and op, with none of the driver's names."""


def can_follow(leaf: Leaf) -> bool:
    return leaf.format in _READERS


def follow(leaf: Leaf, arguments: Sequence[Flow], trail: Trail) -> list[Flow]:
    """The flow of each atom of a leaf's result."""
    types = leaf.type_signature.result.atoms
    trail.spend(1 + len(arguments) + len(types))
    if not can_follow(leaf):
        result = trail.give_up(opaque.kind_of(leaf), arguments)
        return [declared(result, type_) for type_ in types]
    reader = _reader_of(leaf)
    if leaf.digest not in trail.graphs:
        trail.graphs[leaf.digest] = reader.read(leaf)
    results = reader.follow(trail.graphs[leaf.digest], arguments, trail)
    return [declared(flow, type_) for flow, type_ in zip(results, types, strict=True)]


def contents(leaf: Leaf) -> Iterator[str]:
    """Lines that say what a leaf is made of, for comparing it with another."""
    if not can_follow(leaf):
        return opaque.contents(leaf)
    reader = _reader_of(leaf)
    return reader.contents(reader.read(leaf))


def nameless_payload(leaf: Leaf) -> bytes:
    """A leaf's payload without the names in it. Of the graphs, only TensorFlow's have any."""
    if leaf.format != TENSORFLOW_FORMAT:
        return leaf.payload
    from fedra.review.leaves import tensorflow

    return tensorflow.nameless(leaf.payload)


def _reader_of(leaf: Leaf) -> _Reader:
    return cast(_Reader, importlib.import_module(f"{__name__}.{_READERS[leaf.format]}"))
