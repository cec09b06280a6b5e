"""Builds a leaf or a whole stage into one TensorFlow graph, on a driver or a worker."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import cachetools
import numpy as np
import tensorflow as tf

from fedra.backends.protocol import Cancellation, Executable
from fedra.backends.quick_sums import quick_sums
from fedra.backends.tensorflow import client_loops, sequences
from fedra.backends.tensorflow.machine import GraphMachine
from fedra.backends.tensorflow.session import GraphRunner, failure
from fedra.errors import ExecutionError
from fedra.formats.tensorflow.graph_defs import spec_of
from fedra.planner.stages import ClientStage
from fedra.planner.steps import Block, types_of
from fedra.types import SequenceType, Type
from fedra.values import packing
from fedra.values.columns import Atom, Groups, Records

# Takes the arrays to feed, and the number of records in the shard.
_Loop = Callable[[Sequence[np.ndarray], int, Cancellation], list[Atom]]


def compile_block(block: Block, device: str) -> Executable:
    parameters, results = types_of(block.parameters), types_of(block.results)
    with _building(device) as graph:
        atoms = block.evaluate(graph.machine, {}, [graph.input(type_) for type_ in parameters])
        runner = graph.finish(_outputs(atoms, results))

    def run(arguments: Sequence[Any], cancellation: Cancellation) -> list[Atom]:
        return _read(iter(runner.run(list(_feeds(arguments, parameters)), cancellation)), results)

    return run


def compile_client_stage(stage: ClientStage, example: Records | Groups, device: str) -> Executable:
    """An executable that runs a stage on a shard, with the quickest loop that suits the shard.

    Each kind of loop is built when it is first needed. Which one runs depends only on the shard.
    """

    @cachetools.cached(cachetools.LRUCache(8), condition=threading.Condition())
    def compiled(strategy: client_loops.Strategy, places: tuple[int, ...]) -> _Loop:
        try:
            return _compile_loop(stage, example, device, strategy, places)
        except ExecutionError as error:  # Trying again would take as long, and end the same way.
            return functools.partial(_fail, error.message, error.detail)

    quick = quick_sums(stage)

    def run(arguments: Sequence[Any], cancellation: Cancellation) -> Sequence[Atom]:
        *atoms, shard = arguments
        arrays, places = _distinct(list(sequences.arrays_in(shard)))
        given = [*_feeds(atoms, types_of(stage.shared)), *arrays], shard.count, cancellation
        if quick is not None:
            results = compiled(client_loops.summing_quickly, places)(*given)
            if quick.can_be_trusted(results):
                return results
        return compiled(client_loops.one_by_one, places)(*given)

    return run


def _distinct(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], tuple[int, ...]]:
    """Each array once, and the place among those of each given one.

    The columns of a table share the bounds of their batches. If those are fed only once, a step
    looks them up only once.
    """
    distinct = {id(array): array for array in arrays}
    places = {key: place for place, key in enumerate(distinct)}
    return list(distinct.values()), tuple(places[id(array)] for array in arrays)


def _fail(message: str, detail: str, *_: Any) -> NoReturn:
    raise ExecutionError(message, detail=detail)


def _compile_loop(
    stage: ClientStage,
    example: Records | Groups,
    device: str,
    strategy: client_loops.Strategy,
    places: Sequence[int],
) -> _Loop:
    """One kind of loop over the clients, for shards whose arrays have these `_distinct` places."""
    state, outputs = types_of(stage.state), types_of(stage.outputs)
    groups = example if isinstance(example, Groups) else None
    # Grappler takes long over unrolled steps, and on a CPU it makes them no quicker.
    is_optimized = not (groups and groups.unrolled and device.startswith("CPU"))
    with _building(device, groups is not None and groups.has_few_shapes) as graph:
        values = {slot: graph.input(slot.type) for slot in stage.shared}
        examples = dict(zip(places, sequences.arrays_in(example), strict=True))
        fed = list(map(graph.placeholder_like, examples.values()))
        tensors = (fed[place] for place in places)
        clients = sequences.mirror(example, types_of(stage.inputs), lambda _: next(tensors))
        lazy_lanes = client_loops.large_sums(stage)
        shard = client_loops.Shard(graph.machine, stage, values, clients, lazy_lanes)
        final_state, packed_outputs = strategy(shard)
        runner = graph.finish(shard.finish(final_state) + packed_outputs, is_optimized)

    def run(feeds: Sequence[np.ndarray], count: int, cancellation: Cancellation) -> list[Atom]:
        fetched = iter(runner.run(feeds, cancellation))
        return [*_read(fetched, state), packing.unpack(fetched, outputs, count)]

    return run


class _Graph:
    """A graph under construction, and its placeholders in the order in which they are fed."""

    def __init__(self, graph: tf.Graph, device: str, has_few_shapes: bool) -> None:
        self.machine = GraphMachine(device.startswith("CPU"), has_few_shapes)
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

    def finish(self, outputs: Sequence[tf.Tensor], is_optimized: bool = True) -> GraphRunner:
        # A tensor can be fetched only once, and not at all if it is fed.
        fetches = [tf.identity(tensor) for tensor in outputs]
        done = tf.group(*self.machine.effects)
        return GraphRunner(
            self._graph, self._placeholders, fetches, [done], self._device, is_optimized
        )

    def _placeholder(self, spec: tf.TensorSpec) -> tf.Tensor:
        self._placeholders.append(tf.compat.v1.placeholder(spec.dtype, spec.shape))
        return self._placeholders[-1]


@contextlib.contextmanager
def _building(device: str, has_few_shapes: bool = False) -> Iterator[_Graph]:
    try:
        with tf.Graph().as_default() as graph, graph.device(f"/device:{device}"):
            yield _Graph(graph, device, has_few_shapes)
    except (ValueError, tf.errors.OpError) as error:
        raise failure("TensorFlow cannot build the graph.", error) from error


def _feeds(atoms: Sequence[Atom], types: Sequence[Type]) -> Iterator[np.ndarray]:
    for atom, type_ in zip(atoms, types, strict=True):
        if isinstance(atom, Records):
            yield from sequences.arrays_in(packing.compact(atom, type_.children[0].atoms))
        else:
            yield atom


def _outputs(atoms: Sequence[Any], types: Sequence[Type]) -> list[tf.Tensor]:
    """The tensors to fetch for these atoms. A sequence is fetched in its packed form."""
    tensors = []
    for atom, type_ in zip(atoms, types, strict=True):
        if isinstance(type_, SequenceType):
            tensors += sequences.pack([atom], [type_])
        else:
            tensors.append(atom)
    return tensors


def _read(fetched: Iterator[np.ndarray], types: Sequence[Type]) -> list[Atom]:
    return [
        packing.unpack_atom(fetched, type_) if isinstance(type_, SequenceType) else next(fetched)
        for type_ in types
    ]
