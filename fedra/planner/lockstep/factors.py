"""The algebra of matrices that are never formed, for the planner on a driver or a worker.

The gradient of a dense layer's kernel is AᵀD, for the layer's inputs A and the gradients D of its
outputs. So after some steps of gradient descent, a client's kernel is W₀ + AᵀD, with the rows of
all its steps stacked in A and D. Its product with x is x·W₀ + (x·Aᵀ)·D, in which all the clients
share W₀. An embedding table is the same, with a single 1 in each row of A.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import attrs
import numpy as np

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array, apply, to_array
from fedra.arrays.extensions import checked, scale
from fedra.arrays.graph import Node
from fedra.attributes import as_tuple
from fedra.planner.lockstep.opened import add_rows
from fedra.types import TensorType

# A plain number lets terms cancel exactly, as W₀ does in a client's change.
Coefficient = float | Array


def is_transpose(node: Node) -> bool:
    return node.primitive == "permute_dims" and node.options["axes"] == (1, 0)


def transposed(matrix: Array) -> Array:
    return Array(matrix.node.operands[0]) if is_transpose(matrix.node) else matrix.T


def times(coefficient: Coefficient, x: Array) -> Array:
    if isinstance(coefficient, Array):
        return x * xp.astype(coefficient, x.dtype)
    return x if coefficient == 1 else x * coefficient


class Factor(NamedTuple):
    """A matrix with few rows.

    Attributes:
        node: The matrix. If it is one-hot, a vector with the position of the 1 in each row.
        one_hot_width: Its number of columns if it is one-hot, and otherwise None.
    """

    node: Node
    one_hot_width: int | None = None

    @property
    def is_one_hot(self) -> bool:
        return self.one_hot_width is not None

    def matrix(self, dtype: np.dtype) -> Array:
        if self.one_hot_width is None:
            return xp.astype(Array(self.node), dtype)
        return xp.astype(Array(self.node)[:, None] == xp.arange(self.one_hot_width), dtype)

    def times(self, matrix: Array) -> Array:
        if self.is_one_hot:
            return apply("take", matrix, Array(self.node), axis=0)
        return self.matrix(matrix.dtype) @ matrix

    def gram(self, other: Factor, dtype: np.dtype) -> Array:
        """The inner product of each of its rows with each row of another."""
        if self.is_one_hot and other.is_one_hot:
            return xp.astype(Array(self.node)[:, None] == Array(other.node), dtype)
        if other.is_one_hot:
            return transposed(other.gram(self, dtype))
        return self.times(transposed(other.matrix(dtype)))

    def changed(self, function: Callable[[Array], Array]) -> Factor:
        return self if self.is_one_hot else Factor(function(Array(self.node)).node)


class Outer(NamedTuple):
    """The matrix leftᵀ·right. At most one of the two is one-hot."""

    left: Factor
    right: Factor

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.left.node, self.right.node

    def transposed(self) -> Outer:
        return Outer(self.right, self.left)

    def scaled(self, coefficient: Coefficient, shape: tuple[int, ...], dtype: np.dtype) -> Outer:
        """The same term, with a coefficient multiplied into its narrower factor."""
        if self.right.is_one_hot or (shape[0] < shape[1] and not self.left.is_one_hot):
            return Outer(Factor(times(coefficient, self.left.matrix(dtype)).node), self.right)
        return Outer(self.left, Factor(times(coefficient, self.right.matrix(dtype)).node))

    def matrix(self, dtype: np.dtype) -> Array:
        left, right = self
        if right.is_one_hot:
            return transposed(self.transposed().matrix(dtype))
        if left.one_hot_width is not None:
            rows = right.matrix(dtype)
            zeros = xp.zeros((left.one_hot_width, rows.shape[1]), dtype=dtype)
            return add_rows(zeros, rows, Array(left.node))
        return transposed(left.matrix(dtype)) @ right.matrix(dtype)


class Whole(NamedTuple):
    """A matrix that is at hand, or its transpose."""

    node: Node
    is_transposed: bool = False

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (self.node,)

    def transposed(self) -> Whole:
        return Whole(self.node, not self.is_transposed)

    def matrix(self, dtype: np.dtype) -> Array:
        matrix = xp.astype(Array(self.node), dtype)
        return transposed(matrix) if self.is_transposed else matrix


Term = Outer | Whole


@attrs.frozen(eq=False)
class Combination:
    """A matrix as a linear combination of terms. A term may come more than once."""

    type: TensorType
    parts: tuple[tuple[Term, Coefficient], ...] = attrs.field(converter=as_tuple, default=())

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.type.static_shape is not None
        return self.type.static_shape

    @property
    def wholes(self) -> list[Node]:
        """The matrices at hand among its terms. They cancel in a difference only if finite."""
        return [term.node for term in self.coefficients() if isinstance(term, Whole)]

    def coefficients(self) -> dict[Term, Coefficient]:
        """Each term once, without those that cancel."""
        fixed: dict[Term, float] = dict.fromkeys((term for term, _ in self.parts), 0.0)
        varying: dict[Term, Array] = {}
        for term, coefficient in self.parts:
            if not isinstance(coefficient, Array):
                fixed[term] += coefficient
            else:
                varying[term] = varying[term] + coefficient if term in varying else coefficient
        return {
            term: number if term not in varying else _plus(varying[term], number)
            for term, number in fixed.items()
            if number or term in varying
        }

    def __add__(self, other: Combination) -> Combination:
        return Combination(self.type, self.parts + other.parts)

    def __neg__(self) -> Combination:
        return Combination(self.type, ((term, -coefficient) for term, coefficient in self.parts))

    def __sub__(self, other: Combination) -> Combination:
        return self + -other

    def __mul__(self, scalar: Array) -> Combination:
        pairs = self.coefficients().items()
        return Combination(self.type, ((term, times(c, scalar)) for term, c in pairs))

    def scaled(self, weight: Array, masks: bool) -> Combination:
        """The product with a scalar. With `masks`, a weight of 0 gives zeros even for NaN."""
        keep = xp.astype(weight != 0, weight.dtype)

        def kept(x: Array) -> Array:
            return scale(x, xp.astype(keep, x.dtype))

        parts = []
        for term, coefficient in self.coefficients().items():
            if masks and isinstance(term, Outer):
                term = Outer(term.left.changed(kept), term.right.changed(kept))  # noqa: PLW2901
            parts.append((term, scale(to_array(coefficient, weight.dtype), weight)))
        return Combination(self.type, parts)

    def widened(self, dtype: np.dtype) -> Combination:
        """The same matrix in a wider dtype. Its factors are cast when they are used."""
        pairs = self.coefficients().items()
        parts = ((term, to_array(c, dtype) if isinstance(c, Array) else c) for term, c in pairs)
        return Combination(TensorType(dtype, self.shape), parts)

    def transposed(self) -> Combination:
        type_ = TensorType(self.type.dtype, self.shape[::-1])
        return Combination(type_, ((term.transposed(), c) for term, c in self.parts))

    def matrix(self) -> Array:
        """Forms the matrix."""
        dtype = self.type.dtype
        matrices = (
            term.scaled(c, self.shape, dtype).matrix(dtype)
            if isinstance(term, Outer)
            else times(c, term.matrix(dtype))
            for term, c in self.coefficients().items()
        )
        return _sum(matrices, lambda: xp.zeros(self.shape, dtype=dtype))

    def after(self, x: Factor) -> Array:
        """The product x·self."""
        dtype = self.type.dtype
        products = (
            times(c, x.gram(term.left, dtype)) @ term.right.matrix(dtype)
            if isinstance(term, Outer)
            else times(c, x.times(term.matrix(dtype)))
            for term, c in self.coefficients().items()
        )
        return _sum(products, lambda: x.times(self.matrix()))

    def total(self) -> Array:
        """The sum of the entries."""
        dtype = self.type.dtype

        def total_of(term: Term) -> Array:
            if isinstance(term, Whole):
                return xp.sum(Array(term.node), dtype=dtype)
            dense = (xp.sum(x.matrix(dtype), axis=1) for x in term if not x.is_one_hot)
            return xp.sum(functools.reduce(operator.mul, dense))

        totals = (times(c, total_of(term)) for term, c in self.coefficients().items())
        return _sum(totals, lambda: xp.zeros((), dtype=dtype))

    def squared_norm(self) -> Array:
        """The sum of the squares of the entries.

        It fails where the terms cancel so far that rounding could hide a large norm from clipping.
        """
        dtype = self.type.dtype
        total = size = xp.zeros((), dtype=dtype)
        pairs = itertools.combinations_with_replacement(self.coefficients().items(), 2)
        for (first, a), (second, b) in pairs:
            addends = times(a, times(b, _inner_addends(first, second, dtype)))
            count = 1 if first == second else 2
            total, size = total + count * xp.sum(addends), size + count * xp.sum(xp.abs(addends))
        is_lost = total < size * float(np.sqrt(np.finfo(dtype).eps))
        return checked(total, ~is_lost, "A norm cannot be found from the factors.")


def _inner_addends(first: Term, second: Term, dtype: np.dtype) -> Array:
    """Numbers whose sum is the inner product of two terms."""
    if isinstance(first, Outer) and isinstance(second, Outer):
        return first.left.gram(second.left, dtype) * first.right.gram(second.right, dtype)
    if isinstance(second, Outer):
        first, second = second, first
    if isinstance(first, Whole):
        return xp.sum(first.matrix(dtype) * second.matrix(dtype))
    if first.right.is_one_hot:
        first, second = first.transposed(), second.transposed()
    return first.left.times(second.matrix(dtype)) * first.right.matrix(dtype)


def _plus(x: Array, number: float) -> Array:
    return x + number if number else x


def _sum(addends: Iterable[Array], if_none: Callable[[], Array]) -> Array:
    found = list(addends)
    return functools.reduce(operator.add, found) if found else if_none()
