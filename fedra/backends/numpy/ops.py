"""The array primitives as NumPy functions, on a driver or a worker."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedra import extras
from fedra.arrays import primitives
from fedra.errors import ExecutionError, FedraError, OutOfMemoryError
from fedra.types import dtypes

Op = Callable[..., Any]

# These take an `out`.
UFUNCS: dict[str, Op] = {
    name: getattr(np, name)
    for name in """
        abs negative sign exp expm1 log log1p sqrt sin cos tan sinh cosh tanh floor ceil conj add
        subtract multiply divide floor_divide remainder maximum minimum bitwise_and bitwise_or
        bitwise_xor
    """.split()  # noqa: SIM905
}


@contextlib.contextmanager
def running() -> Iterator[None]:
    """A block in which NaN and overflow are silent, and NumPy's errors become Fedra's."""
    try:
        with np.errstate(all="ignore"):
            yield
    except FedraError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError("There is not enough memory.", detail=str(error)) from None
    except (IndexError, OverflowError, ValueError) as error:
        raise ExecutionError("An op failed.", detail=str(error)) from None


def _checked(x: Any, condition: Any, error: str, message: str) -> Any:
    if not condition.all():
        raise primitives.ERRORS[error](message)
    return x


def _scale(x: Any, factor: Any, out: Any = None) -> Any:
    if factor.all():
        return np.multiply(x, factor, out=out)
    return np.where(factor == 0, np.zeros((), x.dtype), x * factor)


def _ndtri(x: Any) -> Any:
    special = extras.require("scipy.special", extra="privacy", purpose="Gaussian noise")
    return special.ndtri(x.astype(np.float64, copy=False)).astype(x.dtype, copy=False)


def _slice(x: Any, axis: int, start: Any, stop: Any, step: int) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def _take(x: Any, indices: Any, axis: int) -> Any:
    if x.shape[:axis] != indices.shape[:axis]:
        raise ValueError(f"The shapes {x.shape} and {indices.shape} do not start alike.")
    shared = np.indices(indices.shape, sparse=True)[:axis]
    return x[(*shared, np.asarray(indices), ...)].copy(order="K")


def _on_widened(op: Op) -> Op:
    """For an op that has no loop for bfloat16, or one that gets NaN wrong."""

    def widened(*operands: Any, **options: Any) -> Any:
        if operands[0].dtype.kind != "V":
            return op(*operands, **options)
        result = op(*(x.astype(np.float32) for x in operands), **options)
        return result.astype(operands[0].dtype) if result.dtype.kind == "f" else result

    return widened


def _reduction(ufunc: np.ufunc) -> Op:
    return lambda x, axes: ufunc.reduce(x, axes, x.dtype)


OPS: dict[str, Op] = {
    **UFUNCS,
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("equal", "less", "less_equal", "isfinite")},
    **{name: getattr(np, name) for name in ("real", "imag", "where", "expand_dims", "squeeze")},
    "round": np.rint,
    "pow": np.power,
    "scale": _scale,
    "ndtri": _ndtri,
    "bitwise_invert": np.invert,
    "bitwise_left_shift": np.left_shift,
    "bitwise_right_shift": np.right_shift,
    "constant": lambda value: value,
    "full": np.broadcast_to,
    "broadcast": lambda x, other: np.broadcast_to(x, np.broadcast_shapes(x.shape, other.shape)),
    "astype": lambda x, dtype: x.astype(dtypes.to_dtype(dtype), copy=False),
    "bitcast": lambda x, dtype: np.asarray(x).view(dtypes.to_dtype(dtype)),
    "checked": _checked,
    "reshape": lambda x, kept, shape: x.reshape(x.shape[:kept] + shape),
    "permute_dims": np.transpose,
    "slice": _slice,
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "append": lambda x, rows: np.concatenate([x, rows]) if len(rows) else x,
    "take": _take,
    "compress": lambda x, mask: x[mask],
    "size": lambda x, axis: np.int64(x.shape[axis]),
    "positions": lambda x, axis: np.arange(x.shape[axis], dtype=np.int64),
    "sum": _reduction(np.add),
    "prod": _reduction(np.multiply),
    "min": _reduction(np.minimum),
    "max": _reduction(np.maximum),
    "all": _reduction(np.logical_and),
    "any": _reduction(np.logical_or),
    "argmin": _on_widened(np.argmin),
    "argmax": _on_widened(np.argmax),
    "cumulative_sum": lambda x, axis: np.cumsum(x, axis, x.dtype),
    "cumulative_prod": lambda x, axis: np.cumprod(x, axis, x.dtype),
    "sort": _on_widened(np.sort),
    "argsort": _on_widened(lambda x, axis: np.argsort(x, axis, kind="stable")),
    "searchsorted": _on_widened(np.searchsorted),
    "bincount": lambda x, length: np.bincount(x, minlength=length),
    "matmul": _on_widened(np.matmul),
}
