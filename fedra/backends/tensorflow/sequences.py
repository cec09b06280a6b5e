"""Represents sequences and columns inside a TensorFlow graph, on a driver or a worker."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf

from fedra.formats.tensorflow.graph_defs import element_specs, spec_of
from fedra.types import SequenceType, TensorType, Type
from fedra.values import lengths, packing
from fedra.values.columns import (
    Column,
    Groups,
    Nested,
    Records,
    Reshaped,
    Sliced,
    Stacked,
    fields_of,
)

Tensors = list[tf.Tensor]

_ENDLESS = "A leaf returns an endless dataset. Limit it with take()."
_TOO_LONG = (
    f"A leaf returns a dataset that does not tell its length, and goes on past {lengths.LIMITS}, "
    "so it may be endless. Limit it with take(), or state its length with "
    "tf.data.experimental.assert_cardinality."
)


@attrs.frozen
class GraphSequence:
    """A sequence inside a graph.

    Attributes:
        read: Takes an int64 index, adds the ops that read that element, and returns its atoms. For
            a group of clients, it takes a vector of indices.
    """

    length: tf.Tensor
    read: Callable[[tf.Tensor], list["tf.Tensor | GraphSequence"]]


def arrays_in(records: Records | Groups) -> Iterator[np.ndarray]:
    """The arrays that hold some records, in the order in which `mirror` asks for them."""
    if isinstance(records, Groups):
        yield from arrays_in(records.clients)
        records = Records(records.count, [records.members])
    yield np.array(records.count, np.int64)
    for column in records.columns:
        yield from _column_arrays(column)


def _column_arrays(column: Column) -> Iterator[np.ndarray]:
    for part in fields_of(column):
        if isinstance(part, np.ndarray):
            yield part
        elif part is not None:
            yield from arrays_in(part) if isinstance(part, Records) else _column_arrays(part)


def mirror(
    example: Records | Groups, types: Sequence[Type], tensor_for: Callable[[np.ndarray], tf.Tensor]
) -> GraphSequence:
    """A sequence that reads records laid out like `example`.

    `tensor_for` gets each array of the example, and returns a placeholder or a constant for it.
    """
    if isinstance(example, Groups):
        clients = mirror(example.clients, example.types, tensor_for)
        groups = mirror(Records(example.count, [example.members]), types[-1:], tensor_for)

        def read_group(index: tf.Tensor) -> list[tf.Tensor | GraphSequence]:
            (members,) = groups.read(index)
            atoms = (_unrolled(atom, example.unrolled) for atom in clients.read(members))
            return [*itertools.chain(*atoms), members]

        return GraphSequence(groups.length, read_group)
    length = tensor_for(np.array(example.count, np.int64))
    readers = [
        _reader(c, type_, tensor_for) for c, type_ in zip(example.columns, types, strict=True)
    ]

    def read(index: tf.Tensor) -> list[tf.Tensor | GraphSequence]:
        atoms = [reader(index) for reader in readers]
        for atom, type_ in zip(atoms, types, strict=True):
            if isinstance(type_, TensorType):
                atom.set_shape(index.shape.concatenate(type_.shape))
        return atoms

    return GraphSequence(length, read)


def _unrolled(atom: Any, length: int | None) -> list[Any]:
    if length is None or not isinstance(atom, GraphSequence):
        return [atom]
    return [x for at in range(length) for x in atom.read(tf.constant(at, tf.int64))]


def _reader(
    column: Column, type_: Type, tensor_for: Callable[[np.ndarray], tf.Tensor]
) -> Callable[[tf.Tensor], tf.Tensor]:
    match column:
        case Stacked():
            data, index = tensor_for(column.data), tensor_for(column.index)
            return lambda i: tf.gather(data, tf.gather(index, i))
        case Sliced():
            data, starts, stops = map(tensor_for, (column.data, column.starts, column.stops))
            order = None if column.order is None else tensor_for(column.order)

            def read_rows(index: tf.Tensor) -> tf.Tensor:
                if index.shape.rank:
                    start, length = _span(starts, stops, index)
                    rows = tf.expand_dims(start, 1) + tf.range(length)
                    return tf.gather(data, rows if order is None else tf.gather(order, rows))
                # Bounds that are vectors from the start take fewer ops than a Python slice does.
                at = tf.expand_dims(index, 0)
                own = tf.gather(starts, at), tf.gather(stops, at), np.ones(1, np.int64)
                if order is None:
                    return tf.strided_slice(data, *own)
                return tf.gather(data, tf.strided_slice(order, *own))

            return read_rows
        case Reshaped():
            flat, dims = (_reader(part, type_, tensor_for) for part in (column.flat, column.dims))
            return lambda i: tf.reshape(flat(i), dims(i))
        case Nested():
            elements = mirror(column.elements, type_.children[0].atoms, tensor_for)
            starts, stops = tensor_for(column.starts), tensor_for(column.stops)

            def read(index: tf.Tensor) -> GraphSequence:
                start, length = _span(starts, stops, index)
                return GraphSequence(length, lambda i: elements.read(start + i))

            return read


def _span(starts: tf.Tensor, stops: tf.Tensor, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The start and the length of a value, or the starts of a group's values and their length."""
    start = tf.gather(starts, index)
    lengths = tf.gather(stops, index) - start
    return start, tf.gather(lengths, 0) if index.shape.rank else lengths


def loop(
    length: tf.Tensor,
    body: Callable[[tf.Tensor, Tensors], tuple[Tensors, Sequence[tf.Operation]]],
    initial: Tensors,
    shapes: Sequence[tf.TensorShape],
) -> tuple[Tensors, tf.Operation]:
    """Adds a loop that calls `body(index, state)` for each index below `length`.

    The body returns the next state and the ops that must run. This returns the final state, and an
    op that makes the whole loop run.
    """

    def iterate(index: tf.Tensor, *state: tf.Tensor) -> Tensors:
        following, effects = body(index, list(state))
        with tf.control_dependencies(effects):
            return [tf.identity(index) + 1, *following]

    count, *final = tf.while_loop(
        lambda index, *_: index < length,
        iterate,
        [tf.constant(0, tf.int64), *initial],
        shape_invariants=[tf.TensorShape([]), *shapes],
        parallel_iterations=1,
    )
    return final, tf.group(count)


def to_dataset(sequence: GraphSequence) -> tf.Tensor:
    options = tf.data.Options()
    # Otherwise each client's dataset would be optimized anew, at a millisecond or so each.
    options.experimental_optimization.apply_default_optimizations = False
    options.autotune.enabled = False
    dataset = tf.data.Dataset.range(sequence.length).map(
        tf.autograph.experimental.do_not_convert(lambda i: tuple(sequence.read(i)))
    )
    return tf.data.experimental.to_variant(dataset.with_options(options))


def from_dataset(
    dataset: tf.Tensor, type_: SequenceType, argument_lengths: Tensors
) -> GraphSequence:
    """Reads a dataset to its end, so that a random one gives the same elements to every reader.

    An endless dataset is an error, and so is one of unknown length that goes past the limits in
    `lengths`. As many elements as the leaf's arguments have do not count towards those limits, so
    that a leaf which filters a long argument is not refused.
    """
    specs = element_specs(type_)
    signature = {
        "output_types": [s.dtype for s in specs],
        "output_shapes": [s.shape for s in specs],
    }
    declared = tf.raw_ops.DatasetCardinality(input_dataset=dataset)
    is_finite = tf.not_equal(declared, tf.data.INFINITE_CARDINALITY)
    with tf.control_dependencies([tf.raw_ops.Assert(condition=is_finite, data=[_ENDLESS])]):
        iterator = tf.raw_ops.AnonymousIteratorV3(**signature)
    with tf.control_dependencies([tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)]):
        first = tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **signature)
    zero = tf.constant(0, tf.int64)
    uncounted = tf.maximum(declared, sum(argument_lengths, zero))
    most = uncounted + lengths.MAX_UNKNOWN_LENGTH

    def should_continue(
        count: tf.Tensor, size: tf.Tensor, optional: tf.Tensor, *_: Any
    ) -> tf.Tensor:
        has_room = (count < most) & (size <= lengths.MAX_UNKNOWN_BYTES)
        return tf.raw_ops.OptionalHasValue(optional=optional) & has_room

    def append(count: tf.Tensor, size: tf.Tensor, optional: tf.Tensor, *lists: Any) -> Tensors:
        element = tf.raw_ops.OptionalGetValue(optional=optional, **signature)
        with tf.control_dependencies(element):
            following = tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **signature)
        size = tf.where(count < uncounted, zero, sum(map(_bytes_in, element), size))
        return [count + 1, size, following, *written(lists, count, element)]

    length, _, rest, *lists = tf.while_loop(
        should_continue, append, [zero, zero, first, *new_lists(specs)], parallel_iterations=1
    )
    has_ended = ~tf.raw_ops.OptionalHasValue(optional=rest)
    with tf.control_dependencies([tf.raw_ops.Assert(condition=has_ended, data=[_TOO_LONG])]):
        return from_lists(tf.identity(length), lists)


def _bytes_in(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype == tf.string:
        return tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))
    return tf.size(tensor, tf.int64) * tensor.dtype.size


def new_lists(
    specs: Sequence[tf.TensorSpec], length: tf.Tensor | None = None
) -> list[tf.TensorArray]:
    size = 0 if length is None else tf.cast(length, tf.int32)
    return [
        tf.TensorArray(
            spec.dtype,
            size,
            dynamic_size=length is None,
            clear_after_read=False,
            infer_shape=False,
            element_shape=spec.shape,
        )
        for spec in specs
    ]


def written(
    lists: Sequence[tf.TensorArray], index: tf.Tensor, tensors: Sequence[tf.Tensor]
) -> list[tf.TensorArray]:
    """The lists after each of `tensors` has been written to its own list, at `index`."""
    position = tf.cast(index, tf.int32)
    return [list_.write(position, tensor) for list_, tensor in zip(lists, tensors, strict=True)]


def from_lists(length: tf.Tensor, lists: Sequence[tf.TensorArray]) -> GraphSequence:
    return GraphSequence(length, lambda i: [list_.read(tf.cast(i, tf.int32)) for list_ in lists])


def packed_specs(types: Sequence[Type]) -> list[tf.TensorSpec]:
    return [spec_of(TensorType(dtype, [None])) for dtype in packing.packed_dtypes(types)]


def pack(atoms: Sequence[tf.Tensor | GraphSequence], types: Sequence[Type]) -> Tensors:
    """The packed form of atoms, as `fedra.values.packing` defines it."""
    packed = []
    for atom, type_ in zip(atoms, types, strict=True):
        if isinstance(atom, GraphSequence):
            packed += [atom.length[None], *_pack_elements(atom, type_.children[0].atoms)]
            continue
        packed.append(tf.reshape(atom, [-1]))
        if isinstance(type_, TensorType) and type_.static_shape is None:
            packed += [tf.shape(atom, tf.int64), tf.cast(tf.rank(atom), tf.int64)[None]]
    return packed


def _pack_elements(sequence: GraphSequence, types: Sequence[Type]) -> Tensors:
    lists = new_lists(packed_specs(types), sequence.length)
    lists, _ = loop(
        sequence.length,
        lambda index, lists: (written(lists, index, pack(sequence.read(index), types)), ()),
        lists,
        [tf.TensorShape(None)] * len(lists),
    )
    return [list_.concat() for list_ in lists]
