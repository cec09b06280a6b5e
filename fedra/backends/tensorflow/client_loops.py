"""The ways to build a graph's loop over the clients of a shard, on a driver or a worker.

They are `one_by_one` and `summing_quickly`. Each returns the final state, which is the partial
aggregates, and the clients' packed outputs. A *lane* is one tensor of that state.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import tensorflow as tf

from fedra.backends.quick_sums import quick_sums
from fedra.backends.tensorflow import sequences
from fedra.backends.tensorflow.machine import GraphMachine
from fedra.backends.tensorflow.sequences import GraphSequence, Tensors
from fedra.ir.operators import FLOAT32_SUM
from fedra.planner.accumulators import RUN_LENGTH
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Block, Environment, types_of
from fedra.types import TensorType

Built = tuple[Tensors, Tensors]


@attrs.frozen
class Shard:
    """A stage and its inputs, in a graph that is being built.

    Attributes:
        lazy_lanes: The lanes that start as a scalar zero, and get their shape from the first
            client. A loop keeps its initial state in memory to the end, so this saves one copy of
            the model.
    """

    machine: GraphMachine
    stage: ClientStage
    values: Environment
    clients: GraphSequence
    lazy_lanes: Collection[int] = ()

    @property
    def state_types(self) -> list[Any]:
        types: list[Any] = types_of(self.stage.state)
        return [
            TensorType(type_.dtype, None) if lane in self.lazy_lanes else type_
            for lane, type_ in enumerate(types)
        ]

    def start(self) -> Tensors:
        state = self.stage.start.evaluate(self.machine, self.values, ())
        return [
            tf.zeros([], x.dtype) if lane in self.lazy_lanes else x for lane, x in enumerate(state)
        ]

    def finish(self, state: Tensors) -> Tensors:
        """Gives the lazy lanes their shapes, which they lack if there was no client."""
        types: list[Any] = types_of(self.stage.state)
        return [
            tf.broadcast_to(x, types[lane].shape) if lane in self.lazy_lanes else x
            for lane, x in enumerate(state)
        ]

    def visit(self, step: Block, state: Sequence[Any], client: Sequence[Any]) -> Built:
        """Adds one client's step. Returns the next state and the client's packed outputs."""
        self.values.update(zip(self.stage.inputs, client, strict=True))
        results, lanes = step.evaluate(self.machine, self.values, state), len(state)
        return results[:lanes], sequences.pack(results[lanes:], types_of(self.stage.outputs))

    def loop(
        self,
        items: GraphSequence,
        body: Callable[[Tensors, list[Any]], tuple[Tensors, Tensors]],
        initial: Tensors,
        types: Sequence[Any] | None = None,
    ) -> Built:
        specs = sequences.packed_specs(types_of(self.stage.outputs))
        final, lists = self.machine.loop(items, body, initial, types or self.state_types, specs)
        return final, [list_.concat() for list_ in lists]

    def runs(self, length: int) -> GraphSequence:
        """The clients, as a sequence of runs of at most `length` clients each."""

        def read(index: tf.Tensor) -> list[GraphSequence]:
            first = index * length
            count = tf.minimum(self.clients.length - first, length)
            return [GraphSequence(count, lambda i: self.clients.read(first + i))]

        return GraphSequence((self.clients.length + length - 1) // length, read)


Strategy = Callable[[Shard], Built]


def large_sums(stage: ClientStage) -> set[int]:
    """The lanes that hold the float32 sum of a large model."""
    operators = (fold.operator for fold in stage.folds for _ in fold.outputs)
    return {lane for lane, operator in enumerate(operators) if operator == FLOAT32_SUM}


def one_by_one(shard: Shard) -> Built:
    """The plain loop, which suits every stage: it adds each client to the state in turn."""
    visit = functools.partial(shard.visit, shard.stage.step)
    return shard.loop(shard.clients, visit, shard.start())


def summing_quickly(shard: Shard) -> Built:
    """The loop that `quick_sums` describes. If its sums are not finite, use `one_by_one`."""
    quick, machine = quick_sums(shard.stage), shard.machine
    assert quick is not None

    def add_run(wide: Tensors, run: list[GraphSequence]) -> tuple[Tensors, Tensors]:
        narrow, outputs = shard.loop(
            run[0],
            functools.partial(shard.visit, quick.step),
            quick.begin.evaluate(machine, {}, wide),
            types_of(quick.step.parameters),
        )
        return quick.end.evaluate(machine, {}, [*wide, *narrow]), outputs

    return shard.loop(shard.runs(RUN_LENGTH), add_run, shard.start())
