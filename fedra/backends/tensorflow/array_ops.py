"""The array primitives as TensorFlow ops, for a graph that a driver or a worker builds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Op = Callable[..., tf.Tensor]


def assertion(condition: tf.Tensor, message: str) -> tf.Operation:
    return tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[tf.constant(message)])


def _checked(x: tf.Tensor, condition: tf.Tensor, error: str, message: str) -> tf.Tensor:
    with tf.control_dependencies([assertion(condition, message)]):
        return tf.identity(x)


def _shape(x: tf.Tensor) -> Any:
    return x.shape.as_list() if x.shape.is_fully_defined() else tf.shape(x)


def _size(x: tf.Tensor, axis: int) -> tf.Tensor:
    known = x.shape[axis]
    return tf.shape(x, tf.int64)[axis] if known is None else tf.constant(known, tf.int64)


def _in_wider_dtype(op: Op) -> Op:
    """For an op that has no kernels for some integer or 16-bit dtypes. Integers wrap alike."""

    def widened(*operands: tf.Tensor, **options: Any) -> tf.Tensor:
        dtype = operands[0].dtype
        if dtype.is_integer and dtype not in (tf.int32, tf.int64):
            wide = tf.int64
        elif dtype.is_floating and dtype.size == 2:
            wide = tf.float32
        else:
            return op(*operands, **options)
        return tf.cast(op(*(tf.cast(x, wide) for x in operands), **options), dtype)

    return widened


def _order_key(x: tf.Tensor) -> tf.Tensor:
    """Numbers in the same order, in a dtype that every op which compares has a kernel for."""
    if x.dtype == tf.uint64:
        return tf.bitcast(x, tf.int64) ^ tf.int64.min
    if x.dtype.is_integer:
        return tf.cast(x, tf.int64)
    return tf.cast(x, tf.float32) if x.dtype.size == 2 else x


def _argsort(x: tf.Tensor, axis: int) -> tf.Tensor:
    # TensorFlow sorts downward, and stably. Unlike a minus sign, ~ cannot overflow.
    key = _order_key(x)
    key = ~key if key.dtype.is_integer else -tf.where(tf.math.is_nan(key), np.inf, key)
    return tf.cast(tf.argsort(key, axis, "DESCENDING", stable=True), tf.int64)


def _sort(x: tf.Tensor, axis: int) -> tf.Tensor:
    last = x.shape.rank - 1
    order = [*range(axis), *range(axis + 1, last + 1), axis]
    rows = tf.transpose(x, order)
    return tf.transpose(tf.gather(rows, _argsort(rows, last), batch_dims=last), np.argsort(order))


def _position_of(op: Op) -> Op:
    def position(x: tf.Tensor, axis: int) -> tf.Tensor:
        found = op(_order_key(x), axis)
        if not x.dtype.is_floating:
            return found
        is_nan = tf.math.is_nan(x)  # TensorFlow would pass over it, where other libraries stop.
        return tf.where(tf.reduce_any(is_nan, axis), tf.argmax(is_nan, axis), found)

    return position


def _searchsorted(edges: tf.Tensor, x: tf.Tensor, side: str) -> tf.Tensor:
    flat = tf.reshape(_order_key(x), [-1])
    found = tf.searchsorted(_order_key(edges), flat, side, tf.int64)
    if x.dtype.is_floating:
        found = tf.where(tf.math.is_nan(flat), _size(edges, 0), found)
    return tf.reshape(found, _shape(x))


def _reduction(op: Op) -> Op:
    return lambda x, axes: op(x, list(axes))


def _reshape(x: tf.Tensor, kept: int, shape: Sequence[int]) -> tf.Tensor:
    if not kept:
        return tf.reshape(x, tf.constant(shape, tf.int64))
    return tf.reshape(x, tf.stack([*(_size(x, axis) for axis in range(kept)), *shape]))


def _broadcast(x: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    result = tf.broadcast_to(x, tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(other)))
    result.set_shape(tf.broadcast_static_shape(x.shape, other.shape))
    return result


def _slice(x: tf.Tensor, axis: int, start: Any, stop: Any, step: int) -> tf.Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def _append(x: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.cond(_size(rows, 0) > 0, lambda: tf.concat([x, rows], 0), lambda: x)


def _compress(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    fits = tf.equal(_size(x, 0), _size(mask, 0))
    mask = _checked(mask, fits, "", "A mask does not have the length of its array.")
    return tf.gather(x, tf.where(mask)[:, 0])


def _multiply(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if not x.dtype.is_floating:
        return x * y
    if x is y:  # The gradient of a square takes one pass over it, and that of a product three.
        return tf.square(x)
    for factor, other in ((x, y), (y, x)):
        if _is_constant_zero(factor):  # TensorFlow's optimizer would give 0, even for NaN.
            return other - other + factor
    return x * y


def _is_constant_zero(x: tf.Tensor) -> bool:
    known = tf.get_static_value(x) if tf.is_symbolic_tensor(x) else None
    return known is not None and not np.any(known)


def _invert(x: tf.Tensor) -> tf.Tensor:
    """TensorFlow's optimizer would turn `not x < y` into `x >= y`, which differs for NaN."""
    return tf.equal(x, False) if x.dtype == tf.bool else ~x


def _scale(x: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return x * factor if x.dtype.is_integer else tf.math.multiply_no_nan(x, factor)


def _unless_unsigned(op: Op, otherwise: Op) -> Op:
    return lambda x: otherwise(x) if x.dtype.is_unsigned else op(x)


def _bincount(x: tf.Tensor, length: int) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(tf.ones_like(x), x, length)


def _same_names(module: Any, names: str) -> dict[str, Op]:
    return {name: getattr(module, name) for name in names.split()}


_OF_SOME_DTYPES: dict[str, Op] = {
    **_same_names(tf.math, "negative pow atan2 ndtri round"),
    **_same_names(tf.math, "sinh cosh tan asin acos atan asinh acosh atanh"),
    "matmul": tf.matmul,
    "prod": _reduction(tf.reduce_prod),
    "cumulative_sum": tf.cumsum,
    "cumulative_prod": tf.math.cumprod,
}

OPS: dict[str, Op] = {
    **{name: _in_wider_dtype(op) for name, op in _OF_SOME_DTYPES.items()},
    **_same_names(tf.math, "add subtract maximum minimum equal less less_equal"),
    **_same_names(tf.math, "exp expm1 log log1p sqrt sin cos tanh floor ceil real imag conj"),
    "abs": _unless_unsigned(tf.abs, tf.identity),
    "sign": _unless_unsigned(tf.sign, lambda x: tf.cast(x > 0, x.dtype)),
    "multiply": _multiply,
    "divide": tf.realdiv,
    "floor_divide": tf.math.floordiv,
    "remainder": tf.math.floormod,
    "scale": _scale,
    "isfinite": tf.math.is_finite,
    "bitwise_invert": _invert,
    "bitwise_and": lambda x, y: x & y,
    "bitwise_or": lambda x, y: x | y,
    "bitwise_xor": lambda x, y: x ^ y,
    "bitwise_left_shift": tf.bitwise.left_shift,
    "bitwise_right_shift": tf.bitwise.right_shift,
    "constant": lambda value: tf.constant(value, tf.as_dtype(value.dtype)),
    "full": lambda x, shape: tf.fill(tf.constant(shape, tf.int64), x),
    "broadcast": _broadcast,
    "where": tf.where,
    "astype": tf.cast,
    "bitcast": lambda x, dtype: tf.bitcast(x, tf.as_dtype(dtype)),
    "checked": _checked,
    "reshape": _reshape,
    "expand_dims": tf.expand_dims,
    "squeeze": tf.squeeze,
    "permute_dims": lambda x, axes: tf.transpose(x, list(axes)),
    "slice": _slice,
    "concat": lambda *parts, axis: tf.concat(parts, axis),
    "append": _append,
    "take": lambda x, indices, axis: tf.gather(x, indices, axis=axis, batch_dims=axis),
    "compress": _compress,
    "size": _size,
    "positions": lambda x, axis: tf.range(_size(x, axis)),
    "sum": _reduction(tf.reduce_sum),
    "min": _reduction(tf.reduce_min),
    "max": _reduction(tf.reduce_max),
    "all": _reduction(tf.reduce_all),
    "any": _reduction(tf.reduce_any),
    "argmin": _position_of(tf.argmin),
    "argmax": _position_of(tf.argmax),
    "sort": _sort,
    "argsort": _argsort,
    "searchsorted": _searchsorted,
    "bincount": _bincount,
}
