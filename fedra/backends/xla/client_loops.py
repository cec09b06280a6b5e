"""The ways to build the loop over a shard. Each gives the state, and then the output columns."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import tensorflow as tf

from fedra.backends.tensorflow import client_loops
from fedra.backends.tensorflow.client_loops import Built
from fedra.backends.xla.machine import Span, StaticMachine, Tensors, with_row
from fedra.planner.stages import ClientStage
from fedra.planner.steps import types_of
from fedra.types import TensorType
from fedra.types.relations import tensors_of


def one_by_one(stage: ClientStage, machine: StaticMachine, atoms: list[Any], room: int) -> Tensors:
    *shared, clients = atoms
    values, cut = dict(zip(stage.shared, shared, strict=True)), len(stage.state)

    def visit(index: tf.Tensor, carried: Tensors, client: list[Any]) -> Tensors:
        values.update(zip(stage.inputs, client, strict=True))
        results = stage.step.evaluate(machine, values, carried[:cut])
        pairs = zip(carried[cut:], results[cut:], strict=True)
        return [*results[:cut], *(with_row(column, index, row) for column, row in pairs)]

    outputs = [tensor for slot in stage.outputs for tensor in tensors_of(slot.type)]
    columns = [TensorType(tensor.dtype, (room, *(tensor.shape or ()))) for tensor in outputs]
    start = stage.start.evaluate(machine, values, ())
    start += [machine.full(column.shape, 0, column.dtype) for column in columns]
    return machine.loop(clients, visit, start, [*types_of(stage.state), *columns])


def summing_quickly(
    stage: ClientStage, machine: StaticMachine, atoms: list[Any], room: int
) -> Tensors:
    """As on TensorFlow, for a stage whose clients have no outputs."""
    *shared, clients = atoms
    values = dict(zip(stage.shared, shared, strict=True))
    shard = _Shard(machine=machine, stage=stage, values=values, clients=clients)
    return client_loops.summing_quickly(shard)[0]


@attrs.frozen(kw_only=True)
class _Shard(client_loops.Shard):
    """Loops over spans, where that of TensorFlow has its own sequences."""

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
        return self.machine.loop(items, lambda _, *both: body(*both)[0], initial, types), []

    def runs(self, length: int) -> Any:
        whole = self.clients

        def read(index: tf.Tensor) -> list[Span]:
            start = index * length
            return [attrs.evolve(whole, start=start, stop=tf.minimum(start + length, whole.stop))]

        return Span(whole.start, (whole.stop + length - 1) // length, None, [read])
