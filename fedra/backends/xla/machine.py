"""Evaluates steps by adding ops to a function with static shapes, on a driver or a worker."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from fedra.arrays.graph import Graph
from fedra.backends import stablehlo
from fedra.backends.tensorflow import array_ops
from fedra.backends.tensorflow.sequences import Tensors
from fedra.backends.xla import padding
from fedra.backends.xla.padding import Layout, Padder
from fedra.formats.tensorflow.graph_defs import spec_of
from fedra.ir.leaf import Leaf
from fedra.planner.steps import Body
from fedra.types import Type
from fedra.values.columns import Atom, Records

Reader = Callable[[tf.Tensor], list[Any]]


@attrs.frozen
class Span:
    """The records from `start` to `stop`, inside the function that is being built.

    Record `i` is read by `readers[kind_of[i]]`. If `kind_of` is None, there is only one reader.
    """

    start: tf.Tensor
    stop: tf.Tensor
    kind_of: tf.Tensor | None
    readers: Sequence[Reader]


def span_of(layout: Layout, tensors: Iterator[tf.Tensor]) -> Span:
    """The span of some padded records. It takes the tensors for their arrays from `tensors`."""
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
    """A machine that evaluates steps by adding ops to a function that XLA will compile.

    XLA has no assertions, so each check is combined into the tensor `checks_passed`. The caller
    must return that tensor, and look at its value.
    """

    def __init__(self, checked_form: Callable[[Leaf], Leaf | None]) -> None:
        self.checks_passed = tf.constant(True)
        self._checked_form = checked_form

    def compute(self, graph: Graph, arguments: Sequence[Any]) -> Tensors:
        return graph.run({**array_ops.OPS, "checked": self._checked}, arguments)

    def _checked(self, x: tf.Tensor, condition: tf.Tensor, error: str, message: str) -> tf.Tensor:
        self.checks_passed &= tf.reduce_all(condition)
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
        self.checks_passed &= tf.equal(status, 0)
        return results

    def map(self, body: Body, sequence: Span, types: Sequence[Type]) -> Span:
        """A span whose elements are computed as they are read.

        The body is traced now, while the slots that it reads still have their values.
        """

        def traced(read: Reader) -> Reader:
            def compute(index: tf.Tensor) -> Tensors:
                outer, self.checks_passed = self.checks_passed, tf.constant(True)
                element = body(read(index))
                checks_passed, self.checks_passed = self.checks_passed, outer
                return [checks_passed, *element]

            function = tf.function(compute, autograph=False)
            concrete = function.get_concrete_function(tf.TensorSpec((), tf.int64))

            def read_mapped(index: tf.Tensor) -> Tensors:
                checks_passed, *element = concrete(index)
                self.checks_passed &= checks_passed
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
        """Adds a loop over a span. `body(index, state, element)` returns the next state."""
        shapes = [tf.TensorShape(()), tf.TensorShape(()), *(spec_of(t).shape for t in types)]

        def repeat(
            should_continue: Callable[[tf.Tensor], Any], step: Any, carried: Tensors
        ) -> Tensors:
            return tf.while_loop(
                lambda index, *_: should_continue(index),
                lambda *current: list(map(tf.ensure_shape, step(*current), shapes)),
                list(map(tf.ensure_shape, carried, shapes)),
                shapes,
            )

        def step(read: Reader, index: tf.Tensor, checks_passed: tf.Tensor, *state: Any) -> Tensors:
            self.checks_passed = checks_passed
            following = body(index, list(state), read(index))
            return [index + 1, self.checks_passed, *following]

        def has_more(index: tf.Tensor) -> tf.Tensor:
            return index < sequence.stop

        def has_kind(kind: int, index: tf.Tensor) -> tf.Tensor:
            return has_more(index) & (_row(sequence.kind_of, index) == kind)

        # Each run of records of one kind gets an inner loop, which updates the state in place.
        # A branch on the kind would copy the state.
        def runs(*carried: tf.Tensor) -> Sequence[tf.Tensor]:
            for kind, read in reversed(list(enumerate(sequence.readers))):
                should_continue = functools.partial(has_kind, kind)
                carried = tuple(
                    repeat(should_continue, functools.partial(step, read), list(carried))
                )
            return carried

        each = functools.partial(step, sequence.readers[0]) if sequence.kind_of is None else runs
        _, self.checks_passed, *final = repeat(
            has_more, each, [sequence.start, self.checks_passed, *initial]
        )
        return final
