"""Keeps arithmetic on times exact in a derived column, on the machine that has the table.

A computation gets a time as a float of days, in which an hour has no exact form. So two stays of
four hours would differ in their last digits, would not tie, and would not equal 4 / 24.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedra.data.tables.date_cells import MICROSECONDS_IN_DAY

_KEEPING_THE_UNIT = (np.add, np.subtract, np.remainder, np.maximum, np.minimum, np.abs, np.negative)
# Far from 1970 a float cannot tell microseconds apart, so a whole millisecond wins.
_GRIDS_IN_MICROSECONDS = (1, 1000)


class Moments(np.ndarray):
    """Floats that stand for whole microseconds. NumPy's arithmetic on them keeps to that grid.

    No result moves by more than its own rounding error, and none depends on another row.

    Attributes:
        unit: How many microseconds 1.0 stands for, or None in an array that NumPy has made itself.
    """

    unit: float | None = None

    @classmethod
    def of(cls, values: np.ndarray, unit: float | None = MICROSECONDS_IN_DAY) -> np.ndarray:
        if unit is None or values.dtype != np.float64:
            return values
        moments = values.view(cls)
        moments.unit = unit
        return moments

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        operands = list(map(np.asarray, inputs))
        result = getattr(ufunc, method)(*operands, **options)
        unit = _unit_after(ufunc, inputs) if method == "__call__" else None
        if unit is None or result.dtype != np.float64:
            return result
        # A difference has the rounding error of its operands, however small it is itself.
        sources = [result, *operands] if ufunc in (np.add, np.subtract, np.remainder) else [result]
        error = 2 * np.spacing(np.abs(np.broadcast_arrays(*sources)).max(axis=0))
        exact = result
        for grid in _GRIDS_IN_MICROSECONDS:
            nearest = np.rint(result * unit / grid) * grid / unit
            exact = np.where(np.abs(nearest - result) <= error, nearest, exact)
        return Moments.of(exact, unit)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any, options: Mapping[str, Any]
    ) -> Any:
        result = super().__array_function__(function, types, arguments, options)
        return Moments.of(result, _common_unit(arguments[1:])) if function is np.where else result


def _common_unit(operands: Sequence[Any]) -> float | None:
    units = {each.unit for each in operands if isinstance(each, Moments)} - {None}
    return units.pop() if len(units) == 1 else None


def _unit_after(ufunc: np.ufunc, operands: Sequence[Any]) -> float | None:
    """The unit of a result that is still a time, such as hours from days times 24."""
    unit = _common_unit(operands)
    if unit is None or ufunc in _KEEPING_THE_UNIT:
        return unit
    factors = [abs(float(each)) for each in operands if not np.ndim(each) and each]
    if factors and ufunc is np.multiply:
        return unit / factors[0]
    is_scaled_down = factors and ufunc is np.divide and not np.ndim(operands[1])
    return unit * factors[0] if is_scaled_down else None
