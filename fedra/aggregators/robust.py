"""The median, the trimmed mean and Krum, which a minority of outlying clients cannot move far.

They cannot be computed from partial sums, so every client's value travels to the driver, which
holds them all at once. A site must allow that with `--release custom`.
"""

import abc
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedra import ranges
from fedra.aggregators import tensors
from fedra.aggregators.protocol import Aggregate, Aggregator, Inputs
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import (
    append,
    checked,
    count,
    positions,
)
from fedra.errors import TypeCheckError
from fedra.language.decorators import array_computation
from fedra.language.operators import federated_aggregate
from fedra.types import containers
from fedra.types.relations import tensors_of


def median() -> Aggregator:
    """The median of each entry, over the clients whose weight is not 0 and whose value is finite.

    It needs every client's value in one place.
    """
    return TrimmedMean(0.5)


def trimmed_mean(fraction: float = 0.1) -> Aggregator:
    """Like `median`, but the mean of each entry without the `fraction` of clients at each end."""
    return TrimmedMean(ranges.Range(0, 0.5).check("fraction", fraction))


def krum(byzantine: int, *, keep: int = 1) -> Aggregator:
    """Krum (Blanchard et al., 2017): the value that is nearest to most of the others.

    A value's score is the sum of its squared distances to the `n - byzantine - 2` nearest of the
    `n` that `median` would use. The result is the mean of the `keep` values with the lowest scores.
    A call with some clients, but no more than `2 * byzantine + 2`, fails.
    """
    return Krum(byzantine, keep)


class _OfAllValues(Aggregator):
    """The base class of aggregators that gather the clients' values at the server."""

    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        types = tensors_of(inputs.member)
        if any(type_.static_shape is None for type_ in types):
            raise TypeCheckError(f"An order statistic needs fixed shapes, but got {inputs.member}.")

        @array_computation
        def report(gathered: Any) -> Any:
            return containers.nest(inputs.member, self._combine(_stacked(*gathered)))

        empty = tuple(np.zeros((0, *(type_.static_shape or ())), type_.dtype) for type_ in types)
        result = federated_aggregate(
            (inputs.value, inputs.weight), (empty, empty), _append, _join, report
        )
        return Aggregate(state, result, {})

    @abc.abstractmethod
    def _combine(self, stacks: Sequence[Array]) -> Iterator[Array]:
        """The result's tensors, from a stack for each that has a row for each client."""


@attrs.frozen
class Krum(_OfAllValues):
    byzantine: int = attrs.field(validator=ranges.INDEX)
    keep: int = attrs.field(validator=ranges.COUNT)

    def _combine(self, stacks: Sequence[Array]) -> Iterator[Array]:
        clients, numbers = count(stacks[0], 0), positions(stacks[0])
        least = max(2 * self.byzantine + 3, self.byzantine + self.keep)
        message = f"krum() needs {least} or more clients whose values are finite. Sample more."
        clients = checked(clients, (clients == 0) | (clients >= least), message)
        rows = (xp.reshape(tensors.as_float64(x), (None, math.prod(x.shape[1:]))) for x in stacks)
        products = functools.reduce(xp.add, (x @ x.T for x in rows))
        squares = products[numbers, numbers]
        distances = xp.maximum(squares[:, None] + squares[None, :] - 2 * products, 0)
        # A distance that overflows is as far as can be. The nearest value to each is itself.
        distances = xp.sort(xp.where(xp.isnan(distances), math.inf, distances), axis=1)
        scores = xp.sum(xp.where(numbers < clients - self.byzantine - 1, distances, 0), axis=1)
        best = xp.argsort(scores)[: self.keep]
        for stack in stacks:
            yield xp.sum(tensors.widened(stack[best]) / self.keep, axis=0).astype(stack.dtype)


@attrs.frozen
class TrimmedMean(_OfAllValues):
    fraction: float

    def _combine(self, stacks: Sequence[Array]) -> Iterator[Array]:
        return map(self._middle, stacks)

    def _middle(self, stack: Array) -> Array:
        """The mean of the sorted rows without those at each end. At least one row is kept."""
        rows = count(stack, 0)
        cut = xp.astype(self.fraction * tensors.as_float64(rows), xp.int64)
        cut = xp.maximum(0, xp.minimum(cut, (rows - 1) // 2))
        ranks = positions(stack)
        kept = xp.sort(tensors.widened(stack), axis=0)[(ranks >= cut) & (ranks < rows - cut)]
        return xp.sum(kept / xp.astype(rows - 2 * cut, kept.dtype), axis=0).astype(stack.dtype)


@array_computation
def _append(gathered: Any, client: Any) -> Any:
    """Adds a client's value, if it counts, to the rows that have been gathered.

    The rows are kept in a long stack and a short one, which is moved to the long one now and then.
    Adding each row to the long stack would make the copying quadratic.
    """
    (long, short), (value, weight) = gathered, client
    counts = tensors.is_finite(value) & (weight > 0)
    short = _stacked(short, [x[counts] for x in tensors.floats_in(value, "An order statistic")])
    is_due = count(short[0], 0) ** 2 > 2 * count(long[0], 0)
    moves = xp.full_like(positions(short[0]), is_due, dtype=xp.bool)
    return tuple(map(append, long, (x[moves] for x in short))), tuple(x[~moves] for x in short)


@array_computation
def _join(left: Any, right: Any) -> Any:
    long, short = left
    return _stacked(long, *right), short


def _stacked(*groups: Any) -> tuple[Array, ...]:
    return tuple(xp.concat(stacks, axis=0) for stacks in zip(*groups, strict=True))
