"""Ops that the driver records as equivalent ones that are on the allow-list."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def of(op: Any) -> Callable[..., Any] | None:
    return _EQUIVALENTS.get(op.__name__)


def _filled(x: torch.Tensor, shape: Any, value: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    return torch.full(shape, value, dtype=dtype or x.dtype)


def _strided_zeros(shape: Any, strides: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    """Zeros with their axes in the same order in memory, so that the same views can be taken."""
    hints = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in strides]
    order = sorted(range(len(shape)), key=lambda axis: -hints[axis])
    zeros = torch.zeros([shape[axis] for axis in order], dtype=dtype)
    return zeros.permute([order.index(axis) for axis in range(len(shape))])


def _index_put(x: Any, indices: Any, values: Any, accumulate: bool = False, *_: Any) -> Any:
    return x.copy_(aten.index_put(x, indices, values, accumulate))


def _log_sigmoid(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The second result is scratch space, whose size differs between devices."""
    return x.clamp(max=0) - torch.log1p(torch.exp(-x.abs())), torch.zeros_like(x)


def _binary_cross_entropy(x: torch.Tensor, *operands: Any) -> torch.Tensor:
    torch._assert_async(((x >= 0) & (x <= 1) | x.isnan()).all(), "A probability is not in [0, 1].")
    return torch._decomp.decomposition_table[aten.binary_cross_entropy.default](x, *operands)


def _renormalize(table: Any, ids: torch.Tensor, most: float, power: float) -> torch.Tensor:
    """An embedding's `max_norm`, which shortens the rows that are looked up."""
    flat = ids.reshape(-1)
    uses = torch.zeros(table.shape[0]).index_add(0, flat, torch.ones(flat.shape))
    norms = torch.linalg.vector_norm(table, power, 1)
    factors = torch.where(
        (uses > 0) & (norms > most), most / (norms + 1e-7), torch.ones_like(norms)
    )
    return table.copy_(table * factors[:, None])


# A graph never reads memory that was not set, so an empty tensor is one of zeros.
_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "empty.memory_format": lambda shape, dtype=None, **_: torch.zeros(shape, dtype=dtype),
    "empty_like.default": aten.zeros_like.default,
    "empty_strided.default": _strided_zeros,
    "new_empty.default": lambda x, shape, **named: _filled(x, shape, 0, **named),
    "new_empty_strided.default": lambda x, shape, strides, dtype=None, **_: _strided_zeros(
        shape, strides, dtype or x.dtype
    ),
    "new_zeros.default": lambda x, shape, **named: _filled(x, shape, 0, **named),
    "new_ones.default": lambda x, shape, **named: _filled(x, shape, 1, **named),
    "new_full.default": _filled,
    "zero_.default": lambda x: x.copy_(torch.zeros_like(x)),
    "fill_.Scalar": lambda x, value: x.copy_(torch.full_like(x, value)),
    "fill_.Tensor": lambda x, value: x.copy_(value),
    "_index_put_impl_.default": _index_put,
    "_unsafe_index.Tensor": aten.index.Tensor,
    "_unsafe_index_put.default": aten.index_put.default,
    "embedding_renorm_.default": _renormalize,
    "log_sigmoid_forward.default": _log_sigmoid,
    "log_sigmoid_backward.default": lambda gradient, x, _: gradient * torch.sigmoid(-x),
    "binary_cross_entropy.default": _binary_cross_entropy,
}
