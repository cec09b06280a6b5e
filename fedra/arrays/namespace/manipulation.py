"""The standard's functions that rearrange arrays, which the driver traces array code with."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedra.arrays import primitives
from fedra.arrays.array import Array, apply, axes_of, axis_of, promoted, to_array
from fedra.errors import TypeCheckError

__all__ = [
    "broadcast_arrays", "broadcast_to", "concat", "expand_dims", "flip", "matrix_transpose",
    "moveaxis", "permute_dims", "repeat", "reshape", "roll", "squeeze", "stack", "tile", "unstack",
]  # fmt: skip


def to_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else [shape]
    if not all(isinstance(size, int | np.integer) for size in sizes):
        raise TypeCheckError(
            f"{shape!r:.80} is not a fixed shape. For a size that differs from call to call, use "
            "-1 in xp.reshape, or a function such as xp.zeros_like."
        )
    return tuple(map(int, sizes))


def sliced(x: Array, axis: int, part: slice) -> Array:
    bounds = part.start, part.stop, 1 if part.step is None else part.step
    start, stop, step = (None if bound is None else bound.__index__() for bound in bounds)
    if (start, stop, step) == (None, None, 1):
        return x
    return apply("slice", x, axis=axis, start=start, stop=stop, step=step)


def reshape(x: Any, /, shape: Any, *, copy: Any = None) -> Array:
    x, kept = to_array(x), 0
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if None in sizes:  # They come from `x.shape`, as in `(x.shape[0], -1)`.
        kept = len(sizes) - sizes[::-1].index(None)
        kept = kept if sizes[:kept] == x.shape[:kept] else 0
    rest = to_shape(sizes[kept:])
    if x.type_signature.shape == sizes:
        return x
    return apply("reshape", x, kept=kept, shape=rest)


def expand_dims(x: Any, /, axis: int = 0) -> Array:
    x = to_array(x)
    return apply("expand_dims", x, axis=axis_of(axis, x.ndim + 1))


def squeeze(x: Any, /, axis: Any) -> Array:
    x = to_array(x)
    for each in sorted(axes_of(axis, x.ndim), reverse=True):
        x = apply("squeeze", x, axis=each)
    return x


def permute_dims(x: Any, /, axes: Sequence[int]) -> Array:
    x = to_array(x)
    order = axes_of(tuple(axes), x.ndim)
    return x if order == tuple(range(x.ndim)) else apply("permute_dims", x, axes=order)


def moveaxis(x: Any, source: Any, destination: Any, /) -> Array:
    x = to_array(x)
    moved = axes_of(source, x.ndim)
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(axes_of(destination, x.ndim), moved, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


def matrix_transpose(x: Any, /) -> Array:
    return moveaxis(x, -1, -2)


def broadcast_to(x: Any, /, shape: Sequence[int]) -> Array:
    x, sizes = to_array(x), to_shape(shape)
    if primitives.broadcast_shapes(x.shape, sizes) != sizes:
        raise TypeCheckError(f"{x!r} does not broadcast to the shape {sizes}.")
    return apply("broadcast", x, apply("full", to_array(False), shape=sizes))


def broadcast_arrays(*arrays: Any) -> list[Array]:
    given = list(map(to_array, arrays))
    broadcast = functools.partial(apply, "broadcast")
    return [functools.reduce(broadcast, [y for y in given if y is not x], x) for x in given]


def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Array:
    parts = promoted(*arrays)
    if axis is None:
        return concat([reshape(part, (-1,)) for part in parts])
    return apply("concat", *parts, axis=axis_of(axis, parts[0].ndim))


def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Array:
    return concat([expand_dims(x, axis) for x in promoted(*arrays)], axis=axis)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    return tuple(moveaxis(x, axis, 0))


def flip(x: Any, /, *, axis: Any = None) -> Array:
    x = to_array(x)
    for each in axes_of(axis, x.ndim):
        x = sliced(x, each, slice(None, None, -1))
    return x


def roll(x: Any, /, shift: Any, *, axis: Any = None) -> Array:
    x = to_array(x)
    if axis is None:
        rolled = roll(reshape(x, (-1,)), shift, axis=0)
        return rolled if x.ndim == 1 else reshape(rolled, to_shape(x.shape))
    axes = axes_of(axis, x.ndim)
    for each, by in zip(axes, np.broadcast_to(shift, len(axes)).tolist(), strict=True):
        sources = (apply("positions", x, axis=each) - by) % apply("size", x, axis=each)
        x = moveaxis(apply("take", moveaxis(x, each, 0), sources, axis=0), 0, each)
    return x


def repeat(x: Any, repeats: int, /, *, axis: int | None = None) -> Array:
    if axis is None:
        return repeat(reshape(x, (-1,)), repeats, axis=0)
    last = moveaxis(x, axis, -1)
    copies = apply("broadcast", expand_dims(last, -1), broadcast_to(False, to_shape(repeats)))
    return moveaxis(apply("reshape", copies, kept=last.ndim - 1, shape=(-1,)), -1, axis)


def tile(x: Any, repetitions: Sequence[int], /) -> Array:
    x = to_array(x)
    while x.ndim < len(repetitions):
        x = expand_dims(x)
    for axis, times in enumerate(repetitions, x.ndim - len(repetitions)):
        x = concat([x] * times, axis=axis) if times else sliced(x, axis, slice(0))
    return x
