"""The machine that evaluates steps by adding them to a function whose shapes are all static."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from fedra.backends import stablehlo
from fedra.backends.tensorflow.machine import GraphMachine
from fedra.backends.xla import padding
from fedra.backends.xla.padding import Layout, Padder
from fedra.errors import FedraError
from fedra.formats.tensorflow.graph_defs import spec_of
from fedra.ir.leaf import Leaf
from fedra.planner.steps import Body
from fedra.types import Type
from fedra.values.columns import Atom, Records

Tensors = list[tf.Tensor]
Reader = Callable[[tf.Tensor], list[Any]]


@attrs.frozen
class Span:
    """Records `start:stop`. Record `i` is read by `readers[kind_of[i]]`, or by the only one."""

    start: tf.Tensor
    stop: tf.Tensor
    kind_of: tf.Tensor | None
    readers: Sequence[Reader]


def span_of(layout: Layout, tensors: Iterator[tf.Tensor]) -> Span:
    """Takes the tensors that stand for the arrays of padded records."""
    count = next(tensors)
    kind_of = next(tensors) if len(layout.kinds) > 1 else None
    columns = [_column_reader(column, tensors) for column in layout.columns]

    def read(kind: padding.Kind, index: tf.Tensor) -> list[Any]:
        lengths = iter(kind)
        return [column(index, lengths) for column in columns]

    readers = [functools.partial(read, kind) for kind in layout.kinds]
    return Span(tf.zeros_like(count), count, kind_of, readers)


def _column_reader(
    column: Layout | str, tensors: Iterator[tf.Tensor]
) -> Callable[[tf.Tensor, Iterator[int]], Any]:
    if isinstance(column, Layout):
        starts, stops, elements = next(tensors), next(tensors), span_of(column, tensors)
        return lambda i, _: attrs.evolve(elements, start=_row(starts, i), stop=_row(stops, i))
    data, index = next(tensors), next(tensors)
    if column == padding.STACKED:
        return lambda i, _: _row(data, _row(index, i))
    if column == padding.SLICED:
        return lambda i, lengths: _rows(data, _row(index, i), next(lengths))
    order = next(tensors)
    return lambda i, lengths: tf.gather(data, _rows(order, _row(index, i), next(lengths)))


def _rows(tensor: tf.Tensor, start: tf.Tensor, count: int) -> tf.Tensor:
    sizes = [count, *tensor.shape[1:]]
    rows = xla.dynamic_slice(tensor, _corner(tensor, start), tf.constant(sizes, tf.int64))
    return tf.ensure_shape(rows, sizes)


def _row(tensor: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return tf.squeeze(_rows(tensor, index, 1), 0)


def with_row(tensor: tf.Tensor, index: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    return xla.dynamic_update_slice(tensor, row[None], _corner(tensor, index))


def _corner(tensor: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    return tf.stack([row, *[tf.zeros_like(row)] * (tensor.shape.rank - 1)])


class StaticMachine:
    """XLA has no assertions, so checks go into `is_sound`, which the caller must look at."""

    def __init__(self, checked_form: Callable[[Leaf], Leaf | None]) -> None:
        self.is_sound = tf.constant(True)
        self._checked_form = checked_form
        self._arrays = GraphMachine()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._arrays, name)

    def checked(
        self, x: tf.Tensor, condition: tf.Tensor, error: type[FedraError], message: str
    ) -> tf.Tensor:
        self.is_sound &= tf.reduce_all(condition)
        return x

    def constant(self, atom: Atom, type_: Type) -> tf.Tensor | Span:
        if not isinstance(atom, Records):
            return tf.constant(atom)
        arrays: list[np.ndarray] = []
        return span_of(Padder().pad(atom, arrays), map(tf.constant, arrays))

    def apply(self, leaf: Leaf, arguments: Sequence[Any]) -> Tensors:
        if (with_status := self._checked_form(leaf)) is None:
            return stablehlo.call(leaf, arguments)
        *results, status = stablehlo.call(with_status, arguments)
        self.is_sound &= tf.equal(status, 0)
        return results

    def map(self, body: Body, sequence: Span, types: Sequence[Type]) -> Span:
        """Elements are computed as they are read. The body is traced now, while its slots last."""

        def traced(read: Reader) -> Reader:
            def compute(index: tf.Tensor) -> Tensors:
                outer, self.is_sound = self.is_sound, tf.constant(True)
                element = body(read(index))
                is_sound, self.is_sound = self.is_sound, outer
                return [is_sound, *element]

            function = tf.function(compute, autograph=False)
            concrete = function.get_concrete_function(tf.TensorSpec((), tf.int64))

            def read_mapped(index: tf.Tensor) -> Tensors:
                is_sound, *element = concrete(index)
                self.is_sound &= is_sound
                return element

            return read_mapped

        return attrs.evolve(sequence, readers=list(map(traced, sequence.readers)))

    def reduce(
        self, body: Body, sequence: Span, initial: Sequence[Any], types: Sequence[Type]
    ) -> Tensors:
        return self.loop(sequence, lambda _, state, element: body(state + element), initial, types)

    def loop(
        self,
        sequence: Span,
        body: Callable[[tf.Tensor, Tensors, list[Any]], Sequence[Any]],
        initial: Sequence[Any],
        types: Sequence[Type],
    ) -> Tensors:
        """Calls `body(index, state, element)`, which gives the next state."""
        shapes = [tf.TensorShape(()), tf.TensorShape(()), *(spec_of(t).shape for t in types)]

        def repeat(goes_on: Callable[[tf.Tensor], Any], step: Any, carried: Tensors) -> Tensors:
            return tf.while_loop(
                lambda index, *_: goes_on(index),
                lambda *current: list(map(tf.ensure_shape, step(*current), shapes)),
                list(map(tf.ensure_shape, carried, shapes)),
                shapes,
            )

        def step(read: Reader, index: tf.Tensor, is_sound: tf.Tensor, *state: Any) -> Tensors:
            self.is_sound = is_sound
            following = body(index, list(state), read(index))
            return [index + 1, self.is_sound, *following]

        def has_more(index: tf.Tensor) -> tf.Tensor:
            return index < sequence.stop

        def has_kind(kind: int, index: tf.Tensor) -> tf.Tensor:
            return has_more(index) & (_row(sequence.kind_of, index) == kind)

        # A loop for each run of one kind updates the state in place, where a branch would copy it.
        def runs(*carried: tf.Tensor) -> Sequence[tf.Tensor]:
            for kind, read in reversed(list(enumerate(sequence.readers))):
                goes_on = functools.partial(has_kind, kind)
                carried = tuple(repeat(goes_on, functools.partial(step, read), list(carried)))
            return carried

        each = functools.partial(step, sequence.readers[0]) if sequence.kind_of is None else runs
        _, self.is_sound, *final = repeat(has_more, each, [sequence.start, self.is_sound, *initial])
        return final
