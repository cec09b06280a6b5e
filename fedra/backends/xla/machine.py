"""Evaluates steps in a JAX function with static shapes, which a driver or a worker traces."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.extend.core import jaxpr_as_fun

from fedra.arrays.graph import Graph
from fedra.arrays.primitives import INDEX
from fedra.backends.xla import array_ops, embedding, padding
from fedra.backends.xla.padding import Layout, Padder
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir.leaf import Leaf
from fedra.planner.steps import Body
from fedra.types import Type
from fedra.values.columns import Atom, Records

# A value that JAX traces, or a NumPy array for a constant.
Tensor = Any
Tensors = list[Tensor]
Reader = Callable[[Tensor], list[Any]]


@attrs.frozen
class Span:
    """The records from `start` to `stop`, inside the function that is being built.

    Record `i` is read by `readers[kind_of(i)]`. If `kind_of` is None, there is only one reader.
    """

    start: Tensor
    stop: Tensor
    kind_of: Callable[[Tensor], Tensor] | None
    readers: Sequence[Reader]


def span_of(layout: Layout, tensors: Iterator[Tensor]) -> Span:
    """The span of some padded records. It takes the tensors for their arrays from `tensors`."""
    count = next(tensors)
    kind_of = functools.partial(_row, next(tensors)) if len(layout.kinds) > 1 else None
    columns = [_column_reader(column, tensors) for column in layout.columns]

    def read(kind: padding.Kind, index: Tensor) -> list[Any]:
        lengths = iter(kind)
        return [column(index, lengths) for column in columns]

    readers = [functools.partial(read, kind) for kind in layout.kinds]
    return Span(jnp.zeros_like(count), count, kind_of, readers)


def _column_reader(
    column: Layout | str, tensors: Iterator[Tensor]
) -> Callable[[Tensor, Iterator[int]], Any]:
    if isinstance(column, Layout):
        starts, stops, elements = next(tensors), next(tensors), span_of(column, tensors)
        return lambda i, _: attrs.evolve(elements, start=_row(starts, i), stop=_row(stops, i))
    data, index = next(tensors), next(tensors)
    if column == padding.STACKED:
        return lambda i, _: _row(data, _row(index, i))
    if column == padding.SLICED:
        return lambda i, lengths: _rows(data, _row(index, i), next(lengths))
    order = next(tensors)
    return lambda i, lengths: jnp.take(
        data, _rows(order, _row(index, i), next(lengths)), axis=0, mode="clip"
    )


def _rows(tensor: Tensor, start: Tensor, count: int) -> Tensor:
    return lax.dynamic_slice_in_dim(tensor, start, count, allow_negative_indices=False)


def _row(tensor: Tensor, index: Tensor) -> Tensor:
    return lax.squeeze(_rows(tensor, index, 1), [0])


def with_row(tensor: Tensor, index: Tensor, row: Tensor) -> Tensor:
    return lax.dynamic_update_index_in_dim(tensor, row, index, 0, allow_negative_indices=False)


class StaticMachine:
    """A machine that evaluates steps by adding ops to a function that XLA will compile.

    XLA has no assertions, so each check is combined into the tensor `checks_passed`. The caller
    must return that tensor, and look at its value.
    """

    def __init__(self, checked_form: Callable[[Leaf], Leaf | None]) -> None:
        self.checks_passed: Tensor = np.True_
        self._checked_form = checked_form

    def compute(self, graph: Graph, arguments: Sequence[Any]) -> Tensors:
        return graph.run({**array_ops.OPS, "checked": self._checked}, arguments)

    def _checked(self, x: Tensor, condition: Tensor, error: str, message: str) -> Tensor:
        self.require(jnp.all(condition))
        return x

    def require(self, condition: Tensor) -> None:
        self.checks_passed = jnp.logical_and(self.checks_passed, condition)

    def constant(self, atom: Atom, type_: Type) -> Tensor | Span:
        if not isinstance(atom, Records):
            return atom
        arrays: list[np.ndarray] = []
        return span_of(Padder().pad(atom, arrays), iter(arrays))

    def apply(self, leaf: Leaf, arguments: Sequence[Any]) -> Tensors:
        if leaf.format == ARRAY_FORMAT:
            return self.compute(array_graphs.runnable(leaf), arguments)
        if (with_status := self._checked_form(leaf)) is None:
            return embedding.call(leaf, arguments)
        *results, status = embedding.call(with_status, arguments)
        self.require(status == 0)
        return results

    def map(self, body: Body, sequence: Span, types: Sequence[Type]) -> Span:
        """A span whose elements are computed as they are read.

        The body is traced now, while the slots that it reads still have their values.
        """

        def traced(read: Reader) -> Reader:
            def compute(index: Tensor) -> Tensors:
                outer, self.checks_passed = self.checks_passed, np.True_
                element = body(read(index))
                checks_passed, self.checks_passed = self.checks_passed, outer
                return [checks_passed, *element]

            function = jaxpr_as_fun(jax.make_jaxpr(compute)(jax.ShapeDtypeStruct((), INDEX)))

            def read_mapped(index: Tensor) -> Tensors:
                checks_passed, *element = function(index)
                self.require(checks_passed)
                return element

            return read_mapped

        return attrs.evolve(sequence, readers=list(map(traced, sequence.readers)))

    def cycle(self, sequence: Span, count: Tensor) -> Span:
        length = sequence.stop - sequence.start

        def wrapped(read: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
            return lambda index: read(sequence.start + index % jnp.maximum(length, 1))

        stop = jnp.where(length > 0, count, 0).astype(INDEX)
        kind_of = sequence.kind_of and wrapped(sequence.kind_of)
        return Span(jnp.zeros_like(stop), stop, kind_of, list(map(wrapped, sequence.readers)))

    def reduce(
        self, body: Body, sequence: Span, initial: Sequence[Any], types: Sequence[Type]
    ) -> Tensors:
        return self.loop(sequence, lambda _, state, element: body(state + element), initial)

    def loop(
        self,
        sequence: Span,
        body: Callable[[Tensor, Tensors, list[Any]], Sequence[Any]],
        initial: Sequence[Any],
    ) -> Tensors:
        """Adds a loop over a span. `body(index, state, element)` returns the next state."""

        def repeat(
            should_continue: Callable[[Tensor], Any], step: Any, carried: Tensors
        ) -> Tensors:
            return lax.while_loop(
                lambda current: should_continue(current[0]), lambda current: step(*current), carried
            )

        def step(read: Reader, index: Tensor, checks_passed: Tensor, *state: Any) -> Tensors:
            self.checks_passed = checks_passed
            following = body(index, list(state), read(index))
            return [index + 1, self.checks_passed, *following]

        def has_more(index: Tensor) -> Tensor:
            return index < sequence.stop

        def has_kind(kind: int, index: Tensor) -> Tensor:
            assert sequence.kind_of is not None
            return has_more(index) & (sequence.kind_of(index) == kind)

        # Each run of records of one kind gets an inner loop, which updates the state in place.
        # A branch on the kind would copy the state.
        def runs(*carried: Tensor) -> Tensors:
            current = list(carried)
            for kind, read in reversed(list(enumerate(sequence.readers))):
                should_continue = functools.partial(has_kind, kind)
                current = repeat(should_continue, functools.partial(step, read), current)
            return current

        each = functools.partial(step, sequence.readers[0]) if sequence.kind_of is None else runs
        _, self.checks_passed, *final = repeat(
            has_more, each, [sequence.start, self.checks_passed, *initial]
        )
        return final
