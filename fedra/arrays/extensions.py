"""Array functions that Fedra's own code needs, and that the array API standard does not have."""

import functools
import math
import operator
from typing import Any

import numpy as np

from fedra.arrays.array import Array, apply, axes_of, promoted, to_array
from fedra.arrays.primitives import INDEX
from fedra.errors import ExecutionError
from fedra.types import dtypes

# The constants of the generator SplitMix64 (Steele, Lea and Flood, 2014), as signed integers.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def checked(
    x: Any, condition: Array, message: str, error: type[ExecutionError] = ExecutionError
) -> Array:
    """Gives `x`, but fails with `message` when it is computed, unless `condition` holds."""
    return apply("checked", to_array(x), condition, error=error.__name__, message=message)


def scale(x: Any, factor: Any) -> Array:
    """`x * factor`, but zero wherever the factor is zero, even if `x` is NaN."""
    return apply("scale", *promoted(x, factor))


def divide_or_zero(x: Any, divisor: Array) -> Array:
    """`x / divisor`, but zero wherever the divisor is zero."""
    return apply("where", divisor == 0, *promoted(0, x / divisor))


def count(x: Array, axes: Any = None) -> Array:
    """The number of entries along some axes, as an int64. It may differ from call to call."""
    chosen = axes_of(axes, x.ndim)
    known = math.prod(x.shape[axis] for axis in chosen if x.shape[axis] is not None)
    sizes = [apply("size", x, axis=axis) for axis in chosen if x.shape[axis] is None]
    if known != 1 or not sizes:
        sizes.append(to_array(known, INDEX))
    return functools.reduce(operator.mul, sizes)


def positions(x: Array) -> Array:
    """The number of each row, from 0."""
    return apply("positions", x, axis=0)


def bitcast(x: Array, dtype: Any) -> Array:
    """The same bits, read as another dtype of the same size."""
    return apply("bitcast", x, dtype=dtypes.name_of(np.dtype(dtype)))


def ndtri(x: Array) -> Array:
    """The inverse of the standard normal distribution function."""
    return apply("ndtri", x)


def bincount(x: Array, length: int) -> Array:
    """How often each number from 0 up to `length` is in a vector."""
    return apply("bincount", to_array(x, INDEX), length=length)


def append(x: Array, rows: Array) -> Array:
    """`x` followed by more rows. If there are none, `x` is not copied."""
    return apply("append", x, rows)


def mixed_bits(z: Any) -> Any:
    """SplitMix64's hash of each int64. It needs only operators, so it takes any kind of array."""
    z = (z ^ ((z >> 30) & (2**34 - 1))) * _MULTIPLIERS[0]
    z = (z ^ ((z >> 27) & (2**37 - 1))) * _MULTIPLIERS[1]
    return z ^ ((z >> 31) & (2**33 - 1))
