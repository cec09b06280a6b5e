"""The ways to build a graph's loop over the clients of a shard, on a driver or a worker.

They are `one_by_one` and `summing_quickly`. Each returns the final state, which is the partial
aggregates, and the clients' packed outputs. A *lane* is one tensor of that state.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedra.backends.quick_sums import LEAST_WEIGHT, quick_sums
from fedra.backends.tensorflow import sequences
from fedra.backends.tensorflow.machine import GraphMachine
from fedra.backends.tensorflow.sequences import GraphSequence, Tensors
from fedra.ir.operators import FLOAT32_SUM
from fedra.planner.accumulators import RUN_LENGTH
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Block, Environment, Slots, types_of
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

    def visit(
        self, state: Sequence[Any], client: Sequence[Any], extra_slots: Slots = ()
    ) -> tuple[Tensors, Tensors, Tensors]:
        """Adds one client's step. Returns the next state, packed outputs, and the extra slots."""
        step = self.stage.step
        lanes, own_results = len(self.stage.state), len(step.results)
        self.values.update(zip(self.stage.inputs, client, strict=True))
        block = Block(step.parameters, step.steps, step.results + extra_slots)
        results = block.evaluate(self.machine, self.values, state)
        outputs = sequences.pack(results[lanes:own_results], types_of(self.stage.outputs))
        return results[:lanes], outputs, results[own_results:]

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
    return shard.loop(
        shard.clients, lambda state, client: shard.visit(state, client)[:2], shard.start()
    )


def summing_quickly(shard: Shard) -> Built:
    """A loop that sums each run of clients in float32, and widens only that sum to float64.

    Widening each client's model would cost a third of a small round. A sum that comes out infinite
    or NaN may be wrong, so the caller must then use `one_by_one`.
    """
    addends = quick_sums(shard.stage)
    slots = tuple(dict.fromkeys(s for a in addends.values() for s in (a.value, a.weight) if s))
    types = [
        addends[lane].value.type if lane in addends else type_
        for lane, type_ in enumerate(shard.state_types)
    ]

    def add_run(wide: Tensors, run: list[GraphSequence]) -> tuple[Tensors, Tensors]:
        def add_client(state: Tensors, client: list[Any]) -> tuple[Tensors, Tensors]:
            # What the step itself adds to the float64 lanes is never read, so TensorFlow prunes it.
            stand_ins = [wide[lane] if lane in addends else x for lane, x in enumerate(state)]
            following, outputs, values = shard.visit(stand_ins, client, slots)
            known = dict(zip(slots, values, strict=True))
            weights = {a.weight: _narrowed(known[a.weight]) for a in addends.values() if a.weight}
            for lane, addend in addends.items():
                value = known[addend.value]
                if addend.weight:
                    value = value * weights[addend.weight]
                following[lane] = state[lane] + value
            return following, outputs

        zeros = [
            tf.zeros(x.shape, tf.float32) if lane in addends else x for lane, x in enumerate(wide)
        ]
        narrow, outputs = shard.loop(run[0], add_client, zeros, types)
        return [
            wide[lane] + tf.cast(x, tf.float64) if lane in addends else x
            for lane, x in enumerate(narrow)
        ], outputs

    return shard.loop(shard.runs(RUN_LENGTH), add_run, shard.start())


def are_finite(results: Sequence[Any], lanes: Iterable[int]) -> bool:
    """Whether these lanes are all finite, so that the sums of `summing_quickly` can be used."""
    return all(np.isfinite(results[lane]).all() for lane in lanes)


def _narrowed(weight: tf.Tensor) -> tf.Tensor:
    """A weight as float32, or NaN if products with it could underflow."""
    return tf.where(
        (weight > 0) & (weight < LEAST_WEIGHT), np.float32(np.nan), tf.cast(weight, tf.float32)
    )
