"""The ways to build XLA's loop over the clients of a shard, on a driver or a worker.

A *lane* is one tensor of the state, which is the shard's partial aggregates.
"""

from typing import Any

import attrs
import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from fedra.backends.quick_sums import quick_sums
from fedra.backends.xla.machine import Span, StaticMachine, Tensor, Tensors, with_row
from fedra.planner.accumulators import RUN_LENGTH
from fedra.planner.stages import ClientStage
from fedra.types.relations import tensors_of

_EXPONENT_BITS = 0x7FF << 52
_COMBINERS: dict[str, tuple[Any, Any]] = {
    "sum": (jnp.sum, jnp.add),
    "min": (jnp.min, jnp.minimum),
    "max": (jnp.max, jnp.maximum),
}


def one_by_one(stage: ClientStage, machine: StaticMachine, atoms: list[Any], room: int) -> Tensors:
    """The plain loop. It gives the state, and a column of `room` rows for each client output."""
    *shared, clients = atoms
    values = dict(zip(stage.shared, shared, strict=True))
    lanes = len(stage.state)

    def visit(index: Tensor, carried: Tensors, client: list[Any]) -> Tensors:
        values.update(zip(stage.inputs, client, strict=True))
        results = stage.step.evaluate(machine, values, carried[:lanes])
        pairs = zip(carried[lanes:], results[lanes:], strict=True)
        return [*results[:lanes], *(with_row(column, index, row) for column, row in pairs)]

    first = [*stage.start.evaluate(machine, values, ()), *_empty_columns(stage, room)]
    return machine.loop(clients, visit, first)


def in_groups(
    stage: ClientStage, machine: StaticMachine, atoms: list[Any], room: int, size: int
) -> Tensors:
    """Like `one_by_one`, but `size` clients take their steps together. They must be of one kind.

    Each client is added to an empty state of its own, and those are then reduced to one.
    """
    *shared, clients = atoms
    values = dict(zip(stage.shared, shared, strict=True))
    empty, lanes = stage.start.evaluate(machine, values, ()), len(stage.state)
    combiners = [_COMBINERS[str(name)] for name in stage.combiners]

    def alone(index: Tensor) -> Tensors:
        # The last group is filled up with copies of the last client, which add nothing.
        client = clients.readers[0](jnp.minimum(index, clients.stop - 1))
        values.update(zip(stage.inputs, client, strict=True))
        outer, machine.checks_passed = machine.checks_passed, np.True_
        results = stage.step.evaluate(machine, values, empty)
        checks_passed, machine.checks_passed = machine.checks_passed, outer
        state = map(jnp.where, [index < clients.stop] * lanes, results, empty)
        return [checks_passed, *state, *results[lanes:]]

    def add_group(index: Tensor, carried: Tensors, _: Any) -> Tensors:
        checks_passed, *results = jax.vmap(alone)(index * size + jnp.arange(size))
        machine.require(checks_passed.all())
        triples = zip(combiners, carried, results, strict=False)
        state = [add(x, reduce(each, 0).astype(x.dtype)) for (reduce, add), x, each in triples]
        pairs = zip(carried[lanes:], results[lanes:], strict=True)
        return [*state, *(lax.dynamic_update_slice_in_dim(*x, index * size, 0) for x in pairs)]

    groups = Span(clients.start, (clients.stop + size - 1) // size, None, [lambda _: []])
    return machine.loop(groups, add_group, [*empty, *_empty_columns(stage, room)])


def _empty_columns(stage: ClientStage, room: int) -> Tensors:
    outputs: list[Any] = [tensor for slot in stage.outputs for tensor in tensors_of(slot.type)]
    return [jnp.zeros((room, *tensor.shape), tensor.dtype) for tensor in outputs]


def summing_quickly(
    stage: ClientStage, machine: StaticMachine, atoms: list[Any], room: int
) -> Tensors:
    """The loop that `quick_sums` describes, for a stage whose clients have no outputs.

    It gives whether those sums are all finite, and then the state.
    """
    *shared, clients = atoms
    values = dict(zip(stage.shared, shared, strict=True))
    quick = quick_sums(stage)
    assert quick is not None

    def add_client(_: Tensor, state: Tensors, client: list[Any]) -> Tensors:
        values.update(zip(stage.inputs, client, strict=True))
        return quick.step.evaluate(machine, values, state)

    def add_run(_: Tensor, wide: Tensors, run: list[Span]) -> Tensors:
        narrow = machine.loop(run[0], add_client, quick.begin.evaluate(machine, {}, wide))
        return quick.end.evaluate(machine, {}, [*wide, *narrow])

    state = machine.loop(_runs_of(clients), add_run, stage.start.evaluate(machine, values, ()))
    return [jnp.stack([_is_finite(state[lane]) for lane in quick.lanes]).all(), *state]


def _runs_of(clients: Span) -> Span:
    """The clients, as a sequence of runs of at most `RUN_LENGTH` clients each."""

    def read(index: Tensor) -> list[Span]:
        start = index * RUN_LENGTH
        stop = jnp.minimum(start + RUN_LENGTH, clients.stop)
        return [attrs.evolve(clients, start=start, stop=stop)]

    return Span(clients.start, (clients.stop + RUN_LENGTH - 1) // RUN_LENGTH, None, [read])


def _is_finite(total: Tensor) -> Tensor:
    """Whether a float64 tensor is finite. With `fast_math`, `isfinite` would always say so."""
    return jnp.all(lax.bitcast_convert_type(total, np.int64) & _EXPONENT_BITS != _EXPONENT_BITS)
