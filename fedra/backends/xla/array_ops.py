"""The array primitives as JAX functions, for code that a driver or a worker traces.

They need JAX to be in the mode that `exact_types` sets. An operand may be a NumPy array.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp
from jax.scipy import special

from fedra.arrays.primitives import INDEX
from fedra.types import dtypes

Op = Callable[..., Any]


@contextlib.contextmanager
def exact_types() -> Iterator[None]:
    """A block in which this thread's JAX keeps 64-bit dtypes and broadcasts, as NumPy does."""
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def _pow(x: Any, exponent: Any) -> Any:
    is_fixed = isinstance(exponent, np.ndarray) and not exponent.ndim
    if is_fixed or not dtypes.is_integer(x.dtype):
        return jnp.power(x, exponent)

    # JAX looks at only the low six bits of an integer exponent.
    def use_bit(_: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        product, square, bits = state
        return jnp.where(bits & 1, product * square, product), square * square, bits >> 1

    x, exponent = jnp.broadcast_arrays(x, exponent)
    return lax.fori_loop(0, 8 * x.dtype.itemsize, use_bit, (jnp.ones_like(x), x, exponent))[0]


def _slice(x: Any, axis: int, start: Any, stop: Any, step: int) -> Any:
    return jnp.asarray(x)[(*[slice(None)] * axis, slice(start, stop, step))]


def _take(x: Any, indices: Any, axis: int) -> Any:
    if x.shape[axis] == 0:  # There are no indices, or else their check fails.
        return jnp.zeros((*indices.shape, *x.shape[axis + 1 :]), x.dtype)
    if axis == 0:
        return jnp.take(x, indices, axis=0, mode="clip")
    return jax.vmap(lambda rows, own: _take(rows, own, axis - 1))(x, indices)


def _reduction(op: Op) -> Op:
    return lambda x, axes: op(x, axis=axes)


def _extreme(op: Op) -> Op:
    """For `min` and `max`. The check before them fails if the array is empty."""

    def extreme(x: Any, axes: Sequence[int]) -> Any:
        is_empty = any(x.shape[axis] == 0 for axis in axes)
        return jnp.sum(x, axes, x.dtype) if is_empty else op(x, axes)

    return extreme


def _position_of(op: Op) -> Op:
    """For `argmin` and `argmax`. The check before them fails if the array is empty."""
    return lambda x, axis: jnp.sum(x, axis, INDEX) if x.shape[axis] == 0 else op(x, axis)


def _same_names(names: str) -> dict[str, Op]:
    return {name: getattr(jnp, name) for name in names.split()}


# It lacks `checked`, which each caller treats in its own way, and what `array_graphs` refuses.
OPS: dict[str, Op] = {
    **_same_names("abs negative sign real imag conj floor ceil round isfinite"),
    **_same_names("exp expm1 log log1p sqrt sin cos tan sinh cosh tanh"),
    **_same_names("asin acos atan atan2 asinh acosh atanh"),
    **_same_names("add subtract multiply divide floor_divide remainder maximum minimum"),
    **_same_names("equal less less_equal bitwise_invert bitwise_and bitwise_or bitwise_xor"),
    **_same_names("bitwise_left_shift bitwise_right_shift"),
    **_same_names("where expand_dims squeeze permute_dims sort argsort matmul"),
    "pow": _pow,
    "scale": lambda x, factor: jnp.where(factor == 0, 0, jnp.multiply(x, factor)),
    "ndtri": lambda x: special.ndtri(jnp.astype(x, np.float64)).astype(x.dtype),
    "constant": lambda value: value,
    "full": jnp.broadcast_to,
    "broadcast": lambda x, other: jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, other.shape)),
    "astype": lambda x, dtype: jnp.astype(x, dtypes.to_dtype(dtype)),
    "bitcast": lambda x, dtype: lax.bitcast_convert_type(x, dtypes.to_dtype(dtype)),
    "reshape": lambda x, kept, shape: jnp.reshape(x, x.shape[:kept] + shape),
    "slice": _slice,
    "concat": lambda *parts, axis: jnp.concatenate(parts, axis),
    "take": _take,
    "size": lambda x, axis: jnp.asarray(x.shape[axis], INDEX),
    "positions": lambda x, axis: lax.iota(INDEX, x.shape[axis]),
    "sum": lambda x, axes: jnp.sum(x, axes, x.dtype),
    "prod": lambda x, axes: jnp.prod(x, axes, x.dtype),
    "min": _extreme(jnp.min),
    "max": _extreme(jnp.max),
    "all": _reduction(jnp.all),
    "any": _reduction(jnp.any),
    "argmin": _position_of(jnp.argmin),
    "argmax": _position_of(jnp.argmax),
    "cumulative_sum": lambda x, axis: jnp.cumsum(x, axis, x.dtype),
    "cumulative_prod": lambda x, axis: jnp.cumprod(x, axis, x.dtype),
    "searchsorted": lambda edges, x, side: jnp.searchsorted(edges, x, side).astype(INDEX),
    "bincount": lambda x, length: jnp.zeros(length, INDEX).at[x].add(1),
}
