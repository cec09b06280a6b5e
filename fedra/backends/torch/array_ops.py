"""The array primitives as PyTorch functions, on a driver or a worker."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fedra.arrays.graph import Node
from fedra.backends.torch import products
from fedra.backends.torch.devices import dtype_of, from_numpy
from fedra.planner.lockstep.opened import ADD_ROWS

Op = Callable[..., torch.Tensor]

# These take an `out`.
POINTWISE: dict[str, Op] = {
    name: getattr(torch, name)
    for name in """
        abs negative exp expm1 log log1p sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh
        atanh atan2 floor ceil round add subtract multiply divide floor_divide remainder maximum
        minimum pow bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    """.split()  # noqa: SIM905
}

_SIGN = -(2**63)
_BY_ORDER = "less less_equal minimum maximum min max argmin argmax sort argsort searchsorted"
_WITHOUT_ARITHMETIC = ("astype", "bitcast", "size", "positions", "constant")


def function_of(node: Node) -> Op:
    """The function from the operands of a node to its value."""
    op, options = _OPS[node.primitive], dict(node.options)
    if "dtype" in options:
        options["dtype"] = dtype_of(node.type.dtype)
    if options:
        op = functools.partial(op, **options)
    given = [x.type.dtype for x in node.operands]
    unsigned = next((dtype for dtype in given if dtype.kind == "u" and dtype.itemsize > 1), None)
    if unsigned is None or node.primitive in _WITHOUT_ARITHMETIC:
        return op
    return _on_unsigned(node, op, unsigned)


def _on_unsigned(node: Node, op: Op, unsigned: np.dtype) -> Op:
    """PyTorch has few kernels for unsigned integers of over 8 bits, so they go through int64."""
    own, is_widest = dtype_of(unsigned), unsigned.itemsize == 8
    flipped = _SIGN if is_widest and node.primitive in _BY_ORDER.split() else 0
    if is_widest:
        op = _OF_64_UNSIGNED_BITS.get(node.primitive, op)

    def signed(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != own:
            return x
        return x.view(torch.int64) ^ flipped if is_widest else x.to(torch.int64)

    def call(*operands: torch.Tensor) -> torch.Tensor:
        result = op(*map(signed, operands))
        if node.type.dtype != unsigned:
            return result
        return (result ^ flipped).view(own) if is_widest else result.to(own)

    return call


def _logical_shift(x: torch.Tensor, bits: Any) -> torch.Tensor:
    return (x >> bits) & ~((torch.full_like(x, _SIGN) >> bits) << 1)


def _unsigned_quotient(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Halving `x` makes it fit. The quotient may then be one too small."""
    rough = torch.where(y < 0, 0, (_logical_shift(x, 1) // torch.where(y < 0, 1, y)) << 1)
    return rough + (((x - rough * y) ^ _SIGN) >= (y ^ _SIGN))


_OF_64_UNSIGNED_BITS: dict[str, Op] = {
    "abs": torch.clone,
    "sign": lambda x: (x != 0).to(x.dtype),
    "bitwise_right_shift": _logical_shift,
    "floor_divide": _unsigned_quotient,
    "remainder": lambda x, y: x - y * _unsigned_quotient(x, y),
}


def _sign(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x != x, x, torch.sgn(x))


def _is_finite(x: torch.Tensor) -> torch.Tensor:
    """PyTorch's own function takes four kernels, and this takes two."""
    if not x.is_floating_point():
        return torch.isfinite(x)
    zero_or_nan = x - x
    return zero_or_nan == zero_or_nan


def _scale(x: torch.Tensor, factor: torch.Tensor, out: Any = None) -> torch.Tensor:
    product = torch.multiply(x, factor, out=out)
    if not product.is_floating_point():
        return torch.where(factor == 0, 0, product)
    # This is the same choice, in place and several times as fast.
    zero_where_zero = torch.ops.aten.threshold_backward.grad_input
    return zero_where_zero(product, factor.abs(), 0, grad_input=product)


def _checked(x: torch.Tensor, condition: torch.Tensor, error: str, message: str) -> torch.Tensor:
    torch._assert_async(condition.all(), message)
    return x


def _slice(x: torch.Tensor, axis: int, start: Any, stop: Any, step: int) -> torch.Tensor:
    if step < 0:  # Position i of the reversed array is position ~i of the array itself.
        start, stop = (None if bound is None else ~bound for bound in (start, stop))
        x, step = x.flip(axis), -step
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def _take(x: torch.Tensor, indices: torch.Tensor, axis: int) -> torch.Tensor:
    if x.shape[:axis] != indices.shape[:axis]:
        raise ValueError(f"The shapes {x.shape} and {indices.shape} do not start alike.")
    if axis == 0 and x.ndim == 2:
        return torch.embedding(x, indices)
    flat = indices.reshape(*indices.shape[:axis], -1, *[1] * (x.ndim - axis - 1))
    taken = x.gather(axis, flat.expand(*flat.shape[: axis + 1], *x.shape[axis + 1 :]))
    return taken.reshape((*indices.shape, *x.shape[axis + 1 :]))


def _product(x: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, dtype=x.dtype)
    return x


def _add_rows(table: Any, rows: Any, ids: Any, shape: Any, out: Any = None) -> torch.Tensor:
    if table.is_cpu:
        return torch.index_add(table, 0, ids, rows, out=out)
    # On a GPU, only this one adds repeated rows in a fixed order.
    return (table.index_put if out is None else table.index_put_)([ids], rows, accumulate=True)


def _bincount(x: torch.Tensor, length: int) -> torch.Tensor:
    return x.new_zeros(length).index_add(0, x, torch.ones_like(x))


_OPS: dict[str, Op] = {
    **POINTWISE,
    **{name: getattr(torch, name) for name in ("less", "less_equal", "where")},
    **{name: getattr(torch, name) for name in ("real", "imag")},
    "matmul": products.product,
    "conj": torch.conj_physical,
    "sign": _sign,
    "isfinite": _is_finite,
    "equal": torch.eq,
    "bitwise_invert": torch.bitwise_not,
    "scale": _scale,
    "ndtri": lambda x: torch.special.ndtri(x.double()).to(x.dtype),
    "constant": lambda value: from_numpy(value),  # noqa: PLW0108 - it gets the option by name
    "full": lambda x, shape: x.expand(shape),
    "broadcast": lambda x, other: torch.broadcast_tensors(x, other)[0],
    "astype": lambda x, dtype: x.to(dtype),
    "bitcast": lambda x, dtype: x.view(dtype),
    "checked": _checked,
    "reshape": lambda x, kept, shape: x.reshape((*x.shape[:kept], *shape)),
    "expand_dims": lambda x, axis: x.unsqueeze(axis),
    "squeeze": lambda x, axis: x.squeeze(axis),
    "permute_dims": lambda x, axes: x.permute(axes),
    "slice": _slice,
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "append": lambda x, rows: torch.cat([x, rows]) if rows.shape[0] else x,
    "take": _take,
    "compress": lambda x, mask: x[mask],
    "size": lambda x, axis: torch.full((), x.shape[axis], dtype=torch.int64, device=x.device),
    "positions": lambda x, axis: torch.arange(x.shape[axis], device=x.device),
    "sum": lambda x, axes: x.sum(axes, dtype=x.dtype),
    "prod": _product,
    "min": lambda x, axes: x.amin(axes),
    "max": lambda x, axes: x.amax(axes),
    "all": lambda x, axes: x.all(axes),
    "any": lambda x, axes: x.any(axes),
    "argmin": lambda x, axis: x.argmin(axis),
    "argmax": lambda x, axis: x.argmax(axis),
    "cumulative_sum": lambda x, axis: x.cumsum(axis, dtype=x.dtype),
    "cumulative_prod": lambda x, axis: x.cumprod(axis, dtype=x.dtype),
    "sort": lambda x, axis: x.sort(axis).values,
    "argsort": lambda x, axis: x.argsort(dim=axis, stable=True),
    "searchsorted": lambda edges, x, side: torch.searchsorted(
        edges.contiguous(), x.contiguous(), side=side
    ),
    "bincount": _bincount,
    ADD_ROWS: _add_rows,
}
