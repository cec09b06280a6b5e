"""Evaluates a stage on the general path, on a driver or a worker.

NumPy does the planner's own arithmetic, loops run in Python, and each leaf is a call to a backend.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedra.arrays.graph import Graph
from fedra.backends.numpy import ops
from fedra.backends.protocol import Cancellation, Executable
from fedra.errors import ExecutionError
from fedra.ir.leaf import Leaf
from fedra.planner.steps import Block, Body, Environment
from fedra.types import Type
from fedra.values import packing
from fedra.values.columns import Atom, Records


class NumPyMachine:
    """A machine that evaluates the steps of a block at once, on NumPy arrays.

    Args:
        executables: The executable of each leaf, by the leaf's digest.
    """

    def __init__(self, executables: Mapping[str, Executable], cancellation: Cancellation) -> None:
        self.graph_calls = 0
        self._executables = executables
        self._cancellation = cancellation

    def run(self, block: Block, values: Environment, arguments: Sequence[Atom]) -> list[Atom]:
        self._cancellation.check()
        with ops.running():
            return _atoms(block.evaluate(self, values, arguments))

    def compute(self, graph: Graph, arguments: Sequence[Any]) -> Sequence[Any]:
        return graph.run(ops.OPS, arguments)

    def constant(self, atom: Atom, type_: Type) -> Atom:
        return atom

    def apply(self, leaf: Leaf, arguments: Sequence[Any]) -> Sequence[Atom]:
        self.graph_calls += 1
        try:
            return self._executables[leaf.digest](_atoms(arguments), self._cancellation)
        except ExecutionError as error:
            raise type(error)(f"{leaf.name}: {error.message}", detail=error.detail) from None

    def map(self, body: Body, sequence: Records, types: Sequence[Type]) -> Records:
        results = []
        for element in sequence:
            self._cancellation.check()
            results.append(_atoms(body(element)))
        return packing.stack(results, types)

    def cycle(self, sequence: Records, count: Any) -> Records:
        return sequence.take(np.arange(count if sequence.count else 0) % max(sequence.count, 1))

    def reduce(
        self, body: Body, sequence: Records, initial: Sequence[Any], types: Sequence[Type]
    ) -> Sequence[Atom]:
        state = initial
        for element in sequence:
            self._cancellation.check()
            state = body([*state, *element])
        return state


def _atoms(results: Sequence[Any]) -> list[Atom]:
    """Turns scalars back into arrays. NumPy's operations return a scalar for a result of rank 0."""
    return [np.asarray(result) if isinstance(result, np.generic) else result for result in results]
