"""The standard's functions that make arrays, which the driver traces array code with."""

from typing import Any

import numpy as np

from fedra.arrays import promotion
from fedra.arrays.array import Array, apply, to_array
from fedra.arrays.namespace.elementwise import where
from fedra.arrays.namespace.manipulation import broadcast_arrays, reshape, stack, to_shape
from fedra.types import dtypes

__all__ = [
    "arange", "asarray", "empty", "empty_like", "eye", "full", "full_like", "linspace", "meshgrid",
    "ones", "ones_like", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip


def asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None) -> Array:
    dtype = None if dtype is None else dtypes.to_dtype(dtype)
    if isinstance(obj, list | tuple) and _has_arrays(obj):
        return stack([asarray(part, dtype=dtype) for part in obj])
    return to_array(obj, dtype)


def full(shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    value, sizes = asarray(fill_value, dtype=dtype), to_shape(shape)
    return apply("full", value, shape=sizes) if sizes else value


def zeros(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return full(shape, 0, dtype=promotion.FLOAT if dtype is None else dtype)


def ones(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return full(shape, 1, dtype=promotion.FLOAT if dtype is None else dtype)


def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    x = to_array(x)
    value = asarray(fill_value, dtype=x.dtype if dtype is None else dtype)
    shape = x.type_signature.static_shape
    return apply("broadcast", value, x) if shape is None else full(shape, value)


def zeros_like(x: Any, /, *, dtype: Any = None, device: Any = None) -> Array:
    return full_like(x, 0, dtype=dtype)


def ones_like(x: Any, /, *, dtype: Any = None, device: Any = None) -> Array:
    return full_like(x, 1, dtype=dtype)


empty, empty_like = zeros, zeros_like


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None
) -> Array:
    start, stop = (0, start) if stop is None else (start, stop)
    if dtype is None:
        is_whole = all(isinstance(x, int | np.integer) for x in (start, stop, step))
        dtype = promotion.INTEGER if is_whole else promotion.FLOAT
    return asarray(np.arange(start, stop, step), dtype=dtype)


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: Any = True,
) -> Array:
    dtype = promotion.common_dtype([promotion.FLOAT], [start, stop]) if dtype is None else dtype
    return asarray(np.linspace(start, stop, num, endpoint), dtype=dtype)


def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Array:
    matrix = zeros((n_rows, n_rows if n_cols is None else n_cols), dtype=dtype)
    return to_array(_diagonal_numbers(matrix) == k, matrix.dtype)


def tril(x: Any, /, *, k: int = 0) -> Array:
    return where(_diagonal_numbers(to_array(x)) <= k, x, to_array(0, x.dtype))


def triu(x: Any, /, *, k: int = 0) -> Array:
    return where(_diagonal_numbers(to_array(x)) >= k, x, to_array(0, x.dtype))


def meshgrid(*arrays: Any, indexing: str = "xy") -> list[Array]:
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shapes = ([-1 if other == axis else 1 for other in range(len(axes))] for axis in axes)
    return broadcast_arrays(*map(reshape, arrays, shapes))


def _diagonal_numbers(x: Array) -> Array:
    """For each entry of a matrix, how far it is above the main diagonal."""
    rows, columns = (apply("positions", x, axis=x.ndim - back) for back in (2, 1))
    return columns - rows[:, None]


def _has_arrays(obj: Any) -> bool:
    if isinstance(obj, list | tuple):
        return any(map(_has_arrays, obj))
    return hasattr(type(obj), "type_signature")
