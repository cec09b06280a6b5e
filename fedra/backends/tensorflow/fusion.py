"""Builds leaves and whole stages into graphs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fedra.backends.protocol import Cancellation, Executable
from fedra.backends.tensorflow import sequences
from fedra.backends.tensorflow.machine import GraphMachine
from fedra.backends.tensorflow.session import GraphRunner, failure
from fedra.data import packing
from fedra.data.columns import Atom, Records
from fedra.graph.graph_defs import spec_of
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Block, types_of
from fedra.types import SequenceType, Type


def compile_block(block: Block, device: str) -> Executable:
    parameters, results = types_of(block.parameters), types_of(block.results)
    with _building(device) as graph:
        atoms = block.evaluate(graph.machine, {}, [graph.input(type_) for type_ in parameters])
        runner = graph.finish(_outputs(atoms, results))

    def run(arguments: Sequence[Any], cancellation: Cancellation) -> list[Atom]:
        return _read(iter(runner.run(list(_feeds(arguments, parameters)), cancellation)), results)

    return run


def compile_client_stage(stage: ClientStage, example: Records, device: str) -> Executable:
    shared, state = types_of(stage.shared), types_of(stage.state)
    outputs = types_of(stage.outputs)
    with _building(device) as graph:
        machine = graph.machine
        values = {slot: graph.input(slot.type) for slot in stage.shared}
        clients = sequences.mirror(example, types_of(stage.inputs), graph.placeholder_like)

        def visit(current: Sequence[Any], client: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            values.update(zip(stage.inputs, client, strict=True))
            results = stage.step.evaluate(machine, values, current)
            return results[: len(state)], sequences.pack(results[len(state) :], outputs)

        start = stage.start.evaluate(machine, values, ())
        final, lists = machine.loop(clients, visit, start, state, sequences.packed_specs(outputs))
        runner = graph.finish(final + [list_.concat() for list_ in lists])

    def run(arguments: Sequence[Any], cancellation: Cancellation) -> list[Atom]:
        *atoms, shard = arguments
        fetched = iter(
            runner.run([*_feeds(atoms, shared), *sequences.arrays_in(shard)], cancellation)
        )
        return [*_read(fetched, state), packing.unpack(fetched, outputs, shard.count)]

    return run


class _Graph:
    """A graph under construction, and its placeholders in the order in which they are fed."""

    def __init__(self, graph: tf.Graph, device: str) -> None:
        self.machine = GraphMachine()
        self._graph = graph
        self._device = device
        self._placeholders: list[tf.Tensor] = []

    def input(self, type_: Type) -> Any:
        if isinstance(type_, SequenceType):
            atoms = type_.element.atoms
            return sequences.mirror(packing.stack([], atoms), atoms, self.placeholder_like)
        return self._placeholder(spec_of(type_))

    def placeholder_like(self, array: np.ndarray) -> tf.Tensor:
        shape = (None, *array.shape[1:]) if array.ndim else ()
        return self._placeholder(tf.TensorSpec(shape, tf.as_dtype(array.dtype)))

    def finish(self, outputs: Sequence[tf.Tensor]) -> GraphRunner:
        # A tensor can be fetched only once, and not at all if it is fed.
        fetches = [tf.identity(tensor) for tensor in outputs]
        done = tf.group(*self.machine.effects)
        return GraphRunner(self._graph, self._placeholders, fetches, [done], self._device)

    def _placeholder(self, spec: tf.TensorSpec) -> tf.Tensor:
        self._placeholders.append(tf.compat.v1.placeholder(spec.dtype, spec.shape))
        return self._placeholders[-1]


@contextlib.contextmanager
def _building(device: str) -> Iterator[_Graph]:
    try:
        with tf.Graph().as_default() as graph, graph.device(f"/device:{device}"):
            yield _Graph(graph, device)
    except (ValueError, tf.errors.OpError) as error:
        raise failure("TensorFlow cannot build the graph.", error) from error


def _feeds(atoms: Sequence[Atom], types: Sequence[Type]) -> Iterator[np.ndarray]:
    for atom, type_ in zip(atoms, types, strict=True):
        if isinstance(atom, Records):
            yield from sequences.arrays_in(packing.compact(atom, type_.children[0].atoms))
        else:
            yield atom


def _outputs(atoms: Sequence[Any], types: Sequence[Type]) -> list[tf.Tensor]:
    return [
        tensor
        for atom, type_ in zip(atoms, types, strict=True)
        for tensor in (
            sequences.pack([atom], [type_]) if isinstance(type_, SequenceType) else [atom]
        )
    ]


def _read(fetched: Iterator[np.ndarray], types: Sequence[Type]) -> list[Atom]:
    return [
        packing.unpack_atom(fetched, type_) if isinstance(type_, SequenceType) else next(fetched)
        for type_ in types
    ]
