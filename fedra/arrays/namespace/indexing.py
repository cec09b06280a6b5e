"""An array's `[]`, and the standard's functions that pick entries. The driver traces them."""

from typing import Any

import numpy as np

from fedra.arrays.array import Array, apply, axis_of, to_array
from fedra.arrays.namespace.creation import asarray
from fedra.arrays.namespace.manipulation import (
    broadcast_arrays,
    expand_dims,
    moveaxis,
    reshape,
    sliced,
    squeeze,
)
from fedra.arrays.primitives import INDEX
from fedra.errors import TypeCheckError
from fedra.types import dtypes


def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Array:
    x, indices = to_array(x), _as_indices(indices)
    if axis is None:
        x, axis = reshape(x, (-1,)), 0
    axis, added = axis_of(axis, x.ndim), tuple(range(indices.ndim))
    taken = apply("take", moveaxis(x, axis, 0), indices, axis=0)
    return moveaxis(taken, added, tuple(axis + each for each in added))


def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Array:
    x, indices = moveaxis(x, axis, -1), moveaxis(_as_indices(indices), axis, -1)
    for other in range(x.ndim - 1):
        if x.shape[other] != indices.shape[other]:
            x, indices = _broadcast_along(x, indices, other), _broadcast_along(indices, x, other)
    return moveaxis(apply("take", x, indices, axis=x.ndim - 1), -1, axis)


def nonzero(x: Any, /) -> tuple[Array, ...]:
    mask = to_array(to_array(x), np.dtype(bool))
    positions = (_positions_along(mask, axis) for axis in range(mask.ndim))
    return tuple(apply("broadcast", each, mask)[mask] for each in positions)


def indexed(x: Array, key: Any) -> Array:
    """`x[key]`."""
    if isinstance(key, list):  # NumPy reads it as an array, and TensorFlow as a tuple.
        raise TypeCheckError("An index cannot be a list. Use a tuple, or xp.asarray of the list.")
    parts = [part if _is_basic(part) else asarray(part) for part in _as_tuple(key)]
    arrays = [part for part in parts if isinstance(part, Array) and not _is_one_index(part)]
    if not arrays:
        return _by_basic_parts(x, parts)
    if len(parts) == 1 and arrays[0].dtype == bool:
        return _by_mask(x, arrays[0])
    if all(isinstance(part, Array | int | np.integer) for part in parts):
        return _by_arrays(x, broadcast_arrays(*map(_as_indices, parts)))
    raise TypeCheckError(
        "An index cannot mix arrays with slices here. Use xp.take(x, indices, axis=...)."
    )


def _by_basic_parts(x: Array, parts: list[Any]) -> Array:
    used = sum(part is not None and part is not ... for part in parts)
    if used > x.ndim or sum(part is ... for part in parts) > 1:
        raise TypeCheckError(f"There are too many indices for {x!r}.")
    axis, skipped = 0, x.ndim - used
    for part in parts:
        if part is ...:
            axis += skipped
        elif part is None:
            x, axis = expand_dims(x, axis), axis + 1
        elif isinstance(part, slice):
            x, axis = sliced(x, axis, part), axis + 1
        elif isinstance(part, Array) or x.shape[axis] is None:
            x = take(x, part, axis=axis)
        elif -x.shape[axis] <= part < x.shape[axis]:
            start = int(part) % x.shape[axis]
            x = squeeze(sliced(x, axis, slice(start, start + 1)), axis)
        else:
            raise TypeCheckError(f"The index {part} is out of range for axis {axis} of {x!r}.")
    return x


def _by_mask(x: Array, mask: Array) -> Array:
    if not mask.ndim:
        return _by_mask(x[None], mask[None])
    if mask.ndim > 1:
        x, mask = reshape(x, (-1, *x.shape[mask.ndim :])), reshape(mask, (-1,))
    return apply("compress", x, mask)


def _by_arrays(x: Array, indices: list[Array]) -> Array:
    """Each array indexes one axis. After the first, the axes that it added are shared."""
    taken = apply("take", x, indices[0], axis=0)
    for each in indices[1:]:
        taken = apply("take", taken, each, axis=each.ndim)
    return taken


def _broadcast_along(x: Array, other: Array, axis: int) -> Array:
    return apply("broadcast", x, _positions_along(other, axis))


def _positions_along(x: Array, axis: int) -> Array:
    """The positions along one axis, in a shape that broadcasts against `x`."""
    return apply("positions", x, axis=axis)[(..., *[None] * (x.ndim - 1 - axis))]


def _as_indices(indices: Any) -> Array:
    given = asarray(indices)
    if not dtypes.is_integer(given.dtype):
        raise TypeCheckError(f"An index must be of integers, but is {given!r}.")
    return to_array(given, INDEX)


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _is_basic(part: Any) -> bool:
    is_integer = isinstance(part, int | np.integer) and not isinstance(part, bool)
    return is_integer or part is None or part is ... or isinstance(part, slice)


def _is_one_index(part: Array) -> bool:
    return not part.ndim and dtypes.is_integer(part.dtype)
