"""The standard's products of vectors and matrices, which the driver traces array code with."""

import math
from typing import Any

from fedra.arrays.array import Array, apply, axes_of, promoted
from fedra.arrays.namespace import statistics
from fedra.arrays.namespace.elementwise import conj
from fedra.arrays.namespace.manipulation import moveaxis, squeeze, to_shape
from fedra.errors import TypeCheckError

__all__ = ["matmul", "tensordot", "vecdot"]


def matmul(x1: Any, x2: Any, /) -> Array:
    left, right = promoted(x1, x2)
    if left.ndim == 1:
        return squeeze(matmul(left[None], right), -1 if right.ndim == 1 else -2)
    if right.ndim == 1:
        return squeeze(matmul(left, right[:, None]), -1)
    return apply("matmul", left, right)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    left, right = (moveaxis(x, axis, -1) for x in promoted(x1, x2))
    _require_same_sizes(left.shape[-1:], right.shape[-1:])
    return statistics.sum(conj(left) * right, axis=-1, dtype=left.dtype)


def tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Array:
    left, right = promoted(x1, x2)
    if isinstance(axes, int):
        axes = range(-axes, 0), range(axes)
    count = len(axes[0])
    left = moveaxis(left, tuple(axes[0]), tuple(range(-count, 0)))
    right = moveaxis(right, tuple(axes[1]), axes_of(None, count))
    kept, free = left.ndim - count, to_shape(right.shape[count:])
    _require_same_sizes(left.shape[kept:], right.shape[:count])
    rows = apply("reshape", left, kept=kept, shape=(-1,))
    columns = apply("reshape", right, kept=0, shape=(-1, math.prod(free)))
    return apply("reshape", matmul(rows, columns), kept=kept, shape=free)


def _require_same_sizes(left: tuple[Any, ...], right: tuple[Any, ...]) -> None:
    if any(None not in sizes and sizes[0] != sizes[1] for sizes in zip(left, right, strict=True)):
        raise TypeCheckError(f"The axes to sum over have the sizes {left} and {right}.")
