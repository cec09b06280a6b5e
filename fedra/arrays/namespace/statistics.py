"""The standard's functions that reduce, sort or search. The driver traces array code with them."""

from typing import Any

import numpy as np

from fedra.arrays import extensions, promotion
from fedra.arrays.array import Array, apply, axes_of, axis_of, promoted, to_array
from fedra.arrays.namespace import elementwise
from fedra.arrays.namespace.indexing import take
from fedra.arrays.namespace.manipulation import concat, expand_dims, flip, reshape, sliced
from fedra.arrays.primitives import BOOL, INDEX
from fedra.types import dtypes

__all__ = [
    "all", "any", "argmax", "argmin", "argsort", "count_nonzero", "cumulative_prod",
    "cumulative_sum", "diff", "max", "mean", "min", "prod", "searchsorted", "sort", "std", "sum",
    "var",
]  # fmt: skip


def sum(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Array:  # noqa: A001
    x = _to_accumulate(x, dtype)
    return to_array(_reduced("sum", _widened(x), axis, keepdims), x.dtype)


def prod(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Array:
    x = _to_accumulate(x, dtype)
    return to_array(_reduced("prod", _widened(x), axis, keepdims), x.dtype)


def min(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Array:  # noqa: A001
    return _reduced("min", to_array(x), axis, keepdims)


def max(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Array:  # noqa: A001
    return _reduced("max", to_array(x), axis, keepdims)


def all(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Array:  # noqa: A001
    return _reduced("all", _is_nonzero(x), axis, keepdims)


def any(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Array:  # noqa: A001
    return _reduced("any", _is_nonzero(x), axis, keepdims)


def count_nonzero(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Array:
    return sum(_is_nonzero(x), axis=axis, dtype=INDEX, keepdims=keepdims)


def mean(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Array:
    (x,) = promoted(x, widen=promotion.floating)
    total = sum(_widened(x), axis=axis, keepdims=keepdims)
    return to_array(total / to_array(extensions.count(x, axis), total.dtype), x.dtype)


def var(x: Any, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    (x,) = promoted(x, widen=promotion.floating)
    gaps = _widened(x) - mean(_widened(x), axis=axis, keepdims=True)
    squares = sum(gaps * gaps, axis=axis, keepdims=keepdims)
    freedom = to_array(extensions.count(x, axis), squares.dtype) - correction
    return to_array(elementwise.where(freedom > 0, squares / freedom, np.nan), x.dtype)


def std(x: Any, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False) -> Array:
    return elementwise.sqrt(var(x, axis=axis, correction=correction, keepdims=keepdims))


def argmin(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    return _position_of("argmin", to_array(x), axis, keepdims)


def argmax(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    return _position_of("argmax", to_array(x), axis, keepdims)


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _cumulative("sum", _to_accumulate(x, dtype), axis, include_initial)


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _cumulative("prod", _to_accumulate(x, dtype), axis, include_initial)


def diff(
    x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None
) -> Array:
    x = concat([part for part in (prepend, x, append) if part is not None], axis=axis)
    axis = axis_of(axis, x.ndim)
    for _ in range(n):
        x = sliced(x, axis, slice(1, None)) - sliced(x, axis, slice(-1))
    return x


def sort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    x = to_array(x)
    rising = apply("sort", x, axis=axis_of(axis, x.ndim))
    return flip(rising, axis=axis) if descending else rising


def argsort(x: Any, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    x = to_array(x)
    if not descending:
        return apply("argsort", x, axis=axis_of(axis, x.ndim))
    # Sorting the reversed array keeps equal entries in their order.
    return extensions.count(x, axis) - 1 - flip(argsort(flip(x, axis=axis), axis=axis), axis=axis)


def searchsorted(x1: Any, x2: Any, /, *, side: str = "left", sorter: Any = None) -> Array:
    edges = x1 if sorter is None else take(x1, sorter)
    return apply("searchsorted", *promoted(edges, x2), side=side)


def _reduced(primitive: str, x: Array, axis: Any, keepdims: bool) -> Array:
    if x.type_signature.shape is None and axis is None and not keepdims:
        x = reshape(x, (-1,))
    axes = tuple(sorted(axes_of(axis, x.ndim)))
    return _with_axes(apply(primitive, x, axes=axes), axes if keepdims else ()) if axes else x


def _with_axes(x: Array, axes: tuple[int, ...]) -> Array:
    for axis in axes:
        x = expand_dims(x, axis)
    return x


def _position_of(primitive: str, x: Array, axis: int | None, keepdims: bool) -> Array:
    searched, along = (reshape(x, (-1,)), 0) if axis is None else (x, axis_of(axis, x.ndim))
    found = apply(primitive, searched, axis=along)
    return _with_axes(found, axes_of(axis, x.ndim) if keepdims else ())


def _cumulative(how: str, x: Array, axis: int | None, include_initial: bool) -> Array:
    if axis is None:
        x, axis = reshape(x, (-1,)), 0
    axis = axis_of(axis, x.ndim)
    running = to_array(apply(f"cumulative_{how}", _widened(x), axis=axis), x.dtype)
    if not include_initial:
        return running
    return concat([_reduced(how, sliced(x, axis, slice(0)), axis, True), running], axis=axis)


def _to_accumulate(x: Any, dtype: Any) -> Array:
    """The array in the dtype of its sum. Integers get 64 bits."""
    x = to_array(x)
    if dtype is None:
        dtype = {"b": INDEX, "i": INDEX, "u": "uint64"}.get(x.dtype.kind, x.dtype)
    return to_array(x, dtypes.to_dtype(dtype))


def _widened(x: Array) -> Array:
    """16-bit floats are added up as float32, since their own sums would soon stall."""
    is_half = dtypes.is_floating(x.dtype) and x.dtype.itemsize == 2
    return to_array(x, promotion.FLOAT) if is_half else x


def _is_nonzero(x: Any) -> Array:
    x = to_array(x)
    return x if x.dtype == BOOL else x != 0
