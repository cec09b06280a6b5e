"""Collects the nodes of a program while a driver or a worker lowers it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fedra.errors import TypeCheckError
from fedra.planner.exchanges import AtClients, Node
from fedra.planner.steps import Block, Compute, Slot, Slots, Step
from fedra.types import FederatedType, Type

# Inlining can make a small program exponentially large.
MAX_SIZE = 1_000_000
MAX_DEPTH = 64


class Emitter:
    """The growing list of a lowered program's nodes, with limits on its size and depth."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        # Where new steps go while `block` or `at` is collecting them.
        self._open_steps: list[Step] | None = None
        self._size = 0
        self._depth = 0

    def add(self, node: Node) -> Slots:
        """Appends a node, and gives its outputs."""
        self._grow(len(node.outputs))
        if self._open_steps is None:
            self.nodes.append(node)
        elif isinstance(node, Step):
            self._open_steps.append(node)
        else:
            raise TypeCheckError(
                "A function that runs at one participant cannot use federated operators."
            )
        return node.outputs

    def compute(
        self, kernel: Callable[..., Sequence[Any]], inputs: Sequence[Slot], types: Sequence[Type]
    ) -> Slots:
        return self.add(Compute(kernel, tuple(inputs), tuple(map(Slot, types))))

    def block(self, types: Sequence[Type], body: Callable[[Slots], Sequence[Slot]]) -> Block:
        """The steps that `body` adds, as a block with parameters of the given types."""
        parameters = tuple(map(Slot, types))
        with self._collect() as steps:
            results = body(parameters)
        return Block(parameters, steps, results)

    @contextlib.contextmanager
    def at(self, result: Type) -> Iterator[None]:
        """The steps added inside run at each client if `result` is `{T}@CLIENTS`, and else once."""
        with self._collect() as steps:
            yield
        is_per_client = isinstance(result, FederatedType) and result.is_per_client
        for step in steps:
            self.add(AtClients(step) if is_per_client else step)

    @contextlib.contextmanager
    def nested(self, equations: int) -> Iterator[None]:
        """Counts a function of so many equations against the limits, while it is being inlined."""
        self._grow(equations)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise TypeCheckError(f"Calls may be nested at most {MAX_DEPTH} deep.")
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def _collect(self) -> Iterator[list[Step]]:
        outer, self._open_steps = self._open_steps, []
        yield self._open_steps
        self._open_steps = outer

    def _grow(self, amount: int) -> None:
        self._size += amount
        if self._size > MAX_SIZE:
            raise TypeCheckError(
                f"With its functions inlined, the program has over {MAX_SIZE:,} steps. "
                "Move repeated work into a loop, such as sequence_reduce."
            )
