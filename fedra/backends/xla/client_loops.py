"""The ways to build XLA's loop over the clients of a shard, on a driver or a worker.

Each returns the final state, and then a column with `room` rows for each of the clients' outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import tensorflow as tf

from fedra.backends.tensorflow import client_loops
from fedra.backends.tensorflow.client_loops import Built
from fedra.backends.tensorflow.sequences import Tensors
from fedra.backends.xla.machine import Span, StaticMachine, with_row
from fedra.planner.stages import ClientStage
from fedra.planner.steps import types_of
from fedra.types import TensorType
from fedra.types.relations import tensors_of


def one_by_one(stage: ClientStage, machine: StaticMachine, atoms: list[Any], room: int) -> Tensors:
    *shared, clients = atoms
    values = dict(zip(stage.shared, shared, strict=True))
    lanes = len(stage.state)

    def visit(index: tf.Tensor, carried: Tensors, client: list[Any]) -> Tensors:
        values.update(zip(stage.inputs, client, strict=True))
        results = stage.step.evaluate(machine, values, carried[:lanes])
        pairs = zip(carried[lanes:], results[lanes:], strict=True)
        return [*results[:lanes], *(with_row(column, index, row) for column, row in pairs)]

    outputs: list[Any] = [tensor for slot in stage.outputs for tensor in tensors_of(slot.type)]
    columns: list[Any] = [TensorType(tensor.dtype, (room, *tensor.shape)) for tensor in outputs]
    start = stage.start.evaluate(machine, values, ())
    start += [tf.zeros(column.shape, column.dtype) for column in columns]
    return machine.loop(clients, visit, start, [*types_of(stage.state), *columns])


def summing_quickly(
    stage: ClientStage, machine: StaticMachine, atoms: list[Any], room: int
) -> Tensors:
    """The TensorFlow backend's loop of the same name, for a stage whose clients have no outputs."""
    *shared, clients = atoms
    values = dict(zip(stage.shared, shared, strict=True))
    shard = _Shard(machine=machine, stage=stage, values=values, clients=clients)
    return client_loops.summing_quickly(shard)[0]


@attrs.frozen(kw_only=True)
class _Shard(client_loops.Shard):
    """A shard that loops over a `Span`, where the base class loops over a `GraphSequence`."""

    machine: Any  # A StaticMachine.
    clients: Any  # A Span.

    def loop(
        self,
        items: Any,
        body: Callable[[Tensors, list[Any]], Built],
        initial: Tensors,
        types: Sequence[Any] | None = None,
    ) -> Built:
        types = types or types_of(self.stage.state)

        def step(index: tf.Tensor, state: Tensors, item: list[Any]) -> Tensors:
            return body(state, item)[0]

        return self.machine.loop(items, step, initial, types), []

    def runs(self, length: int) -> Any:
        whole = self.clients

        def read(index: tf.Tensor) -> list[Span]:
            start = index * length
            return [attrs.evolve(whole, start=start, stop=tf.minimum(start + length, whole.stop))]

        return Span(whole.start, (whole.stop + length - 1) // length, None, [read])
