"""The arithmetic of a formula, as plain data that becomes array code. No Python is evaluated."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.stats.programs.base import as_floats

FUNCTIONS = ("abs", "exp", "log", "log10", "log1p", "log2", "sqrt")
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "pow", "negative")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_OPERATIONS = ("column", "constant", *FUNCTIONS, *_ARITHMETIC, *_COMPARISONS)


@attrs.frozen
class Expression:
    """A number for each row.

    Attributes:
        value: The position of a `column`, or a `constant` itself.
    """

    operation: str = attrs.field(validator=attrs.validators.in_(_OPERATIONS))
    operands: tuple[Expression, ...] = ()
    value: float = attrs.field(default=0.0, converter=float)

    def of(self, rows: Array) -> Array:
        if self.operation == "column":
            return rows[:, int(self.value)]
        if self.operation == "constant":
            return xp.full_like(rows[:, 0], self.value)
        return as_floats(getattr(xp, self.operation)(*(each.of(rows) for each in self.operands)))

    def values_in(self, rows: np.ndarray) -> np.ndarray:
        """What `of` gives when its program runs on these rows."""
        if self.operation == "column":
            return rows[:, int(self.value)]
        if self.operation == "constant":
            return np.full(len(rows), self.value)
        function = np.power if self.operation == "pow" else getattr(np, self.operation)
        return function(*(each.values_in(rows) for each in self.operands)).astype(np.float64)


def constant(value: float) -> Expression:
    return Expression("constant", value=value)


def product(factors: Sequence[Expression]) -> Expression:
    if not factors:
        return constant(1)
    return functools.reduce(lambda *pair: Expression("multiply", pair), factors)


@attrs.frozen
class Design:
    """A matrix whose columns are expressions of rows that have `width` numbers."""

    width: int
    columns: tuple[Expression, ...]

    def __len__(self) -> int:
        return len(self.columns)

    def of(self, rows: Array) -> Array:
        return xp.stack([column.of(rows) for column in self.columns], axis=1)


attrs.resolve_types(Expression)
