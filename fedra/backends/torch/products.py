"""Chooses PyTorch's kernel for a matrix product, on a driver or a worker.

PyTorch gives these to MKL, which is slow in two ways on AMD's processors. It does not use AVX-512,
so oneDNN's kernel for a dense layer is twice as quick, once a product is large enough to be worth
preparing it for. And its quickest kernel makes 16 columns at a time, so a product with fewer, such
as a group's logits, is up to four times as quick when it is transposed.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

_LEAST_MULTIPLICATIONS = 2**22
# What to assume where the choice must not depend on the number of rows.
_USUAL_ROWS = 8
_MKL_COLUMNS = 16
# A smaller product gains less from being transposed than the extra calls cost.
_LEAST_ROWS_TO_TRANSPOSE, _LEAST_MULTIPLICATIONS_TO_TRANSPOSE = 128, 2**18


def product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if x.ndim == y.ndim == 3 and len(x) == len(y):
        return torch.bmm(x, y)  # `matmul` would reach the same kernel by way of five views.
    if _suits_onednn(x, y):
        return _by_onednn(x, y, None)
    return _by_transposing(x, y) if _is_narrow(x, y) else torch.matmul(x, y)


def steady_product(y_shape: tuple[int, ...] | None) -> Callable[..., torch.Tensor]:
    """Like `product`, but with one kernel for any number of rows. None is a shape that varies."""
    if y_shape is None or _USUAL_ROWS * math.prod(y_shape) < _LEAST_MULTIPLICATIONS:
        return torch.matmul
    return lambda x, y: _by_onednn(x, y, None) if _onednn_takes(x, y) else torch.matmul(x, y)


def of_matrices(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return product(x, y) if x.ndim == y.ndim == 2 else torch.mm(x, y)


def plus_bias(bias: torch.Tensor, x: torch.Tensor, y: torch.Tensor, **factors: Any) -> torch.Tensor:
    is_layer = x.ndim == 2 and bias.shape == y.shape[1:] and bias.dtype == x.dtype and not factors
    if is_layer and _suits_onednn(x, y):
        return _by_onednn(x, y, bias.contiguous())
    return torch.addmm(bias, x, y, **factors)


def _suits_onednn(x: torch.Tensor, y: torch.Tensor) -> bool:
    multiplications = math.prod(x.shape[:-1]) * math.prod(y.shape)
    return multiplications >= _LEAST_MULTIPLICATIONS and _onednn_takes(x, y)


def _onednn_takes(x: torch.Tensor, y: torch.Tensor) -> bool:
    return (
        _is_dense_layer(x, y)
        and y.stride() in ((y.shape[1], 1), (1, y.shape[0]))
        and is_onednn_quicker()
    )


def _is_narrow(x: torch.Tensor, y: torch.Tensor) -> bool:
    return (
        (rows := math.prod(x.shape[:-1])) >= _LEAST_ROWS_TO_TRANSPOSE
        and rows * y.numel() >= _LEAST_MULTIPLICATIONS_TO_TRANSPOSE
        and _is_dense_layer(x, y)
        and 1 < y.shape[1] < _MKL_COLUMNS
        and is_on_amd()
    )


def _is_dense_layer(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether some rows are multiplied by one matrix, in single precision on a CPU."""
    return (
        y.ndim == 2 <= x.ndim
        and x.shape[-1] == y.shape[0]
        and x.dtype == y.dtype == torch.float32
        and x.is_cpu
    )


def _by_transposing(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    result = torch.mm(y.t(), x.flatten(0, -2).t()).t().contiguous()
    return result.unflatten(0, x.shape[:-1])


def _by_onednn(x: torch.Tensor, y: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, y.t(), bias, "none", [], "")


@functools.cache
def is_onednn_quicker() -> bool:
    has_kernel = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_kernel and is_on_amd() and _processor().get("avx512_f", False)


@functools.cache
def is_on_amd() -> bool:
    return "AMD" in _processor().get("cpu_name", "")


def _processor() -> Any:
    return getattr(torch.cpu, "get_capabilities", dict)()  # It is new in PyTorch.
