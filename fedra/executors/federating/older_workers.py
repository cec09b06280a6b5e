"""Adapts a program, at the driver, for workers of Fedra's first release.

Those read neither array leaves nor PyTorch's. They all have TensorFlow, so an array leaf is sent to
them as a TensorFlow graph.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import attrs
import cachetools

from fedra.errors import RefusedError
from fedra.executors.federating.worker_proxy import WorkerProxy, require_revision
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT, ATEN_FORMAT, TENSORFLOW_FORMAT
from fedra.ir.leaf import Leaf
from fedra.ir.operators import CYCLE
from fedra.ir.program import Function, Program, functions_in
from fedra.language import front_ends
from fedra.types import StructType


def are_among(workers: Sequence[WorkerProxy]) -> bool:
    return not all(worker.revision for worker in workers)


def adapted(function: Function, workers: Sequence[WorkerProxy]) -> Function:
    """A function with the same results that the workers can read, or else an error."""
    formats = {inner.format for inner in functions_in(function) if isinstance(inner, Leaf)}
    programs = (inner for inner in functions_in(function) if isinstance(inner, Program))
    if any(each.operator == CYCLE for program in programs for each in program.equations):
        require_revision(workers, 1, "To train for a number of steps")
    if ATEN_FORMAT in formats:
        require_revision(workers, 1, "To run PyTorch code")
    if ARRAY_FORMAT not in formats:
        return function
    if not front_ends.is_installed(front_ends.TENSORFLOW):
        require_revision(workers, 1, "To serve a driver that has no TensorFlow")
    return _without_array_leaves(function)


@contextlib.contextmanager
def explaining_refusals(workers: Sequence[WorkerProxy]) -> Iterator[None]:
    """An adapted program does not have the digest of the file that a site may have approved."""
    try:
        yield
    except RefusedError as refusal:
        if "--approve" in refusal.message:
            require_revision(workers, 1, "To approve a program that has array code")
        raise


@cachetools.cached(cachetools.LRUCache(256), lambda function: function.digest, threading.Lock())
def _without_array_leaves(function: Function) -> Function:
    if isinstance(function, Leaf):
        return _as_tensorflow(function) if function.format == ARRAY_FORMAT else function
    equations = [
        attrs.evolve(each, attribute=_without_array_leaves(each.attribute))
        if each.operator == "function"
        else each
        for each in function.equations
    ]
    return attrs.evolve(function, equations=equations)


def _as_tensorflow(leaf: Leaf) -> Leaf:
    graph, front_end = array_graphs.runnable(leaf), front_ends.front_end(front_ends.TENSORFLOW)
    inputs = StructType(node.type for node in graph.inputs)
    traced = front_end.straight_line_computation(lambda own: tuple(front_end.run_graph(graph, own)))
    payload = traced.specialize(inputs).definition.payload
    return attrs.evolve(leaf, format=TENSORFLOW_FORMAT, payload=payload)
