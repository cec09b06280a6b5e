"""Chooses PyTorch's kernel for a matrix product, on a driver or a worker.

PyTorch gives these to MKL, which does not use AVX-512 on AMD's processors. There, oneDNN's kernel
for a dense layer is twice as quick, once a product is large enough to be worth preparing it for.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

_LEAST_MULTIPLICATIONS = 2**22
# What to assume where the choice must not depend on the number of rows.
_USUAL_ROWS = 8


def product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if x.ndim == y.ndim == 3 and len(x) == len(y):
        return torch.bmm(x, y)  # `matmul` would reach the same kernel by way of five views.
    return _by_onednn(x, y, None) if _suits_onednn(x, y) else torch.matmul(x, y)


def steady_product(y_shape: tuple[int, ...] | None) -> Callable[..., torch.Tensor]:
    """Like `product`, but with one kernel for any number of rows. None is a shape that varies."""
    if y_shape is None or _USUAL_ROWS * math.prod(y_shape) < _LEAST_MULTIPLICATIONS:
        return torch.matmul
    return lambda x, y: _by_onednn(x, y, None) if _onednn_takes(x, y) else torch.matmul(x, y)


def of_matrices(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return _by_onednn(x, y, None) if x.ndim == 2 and _suits_onednn(x, y) else torch.mm(x, y)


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
        y.ndim == 2 <= x.ndim
        and x.shape[-1] == y.shape[0]
        and x.dtype == y.dtype == torch.float32
        and x.is_cpu
        and y.stride() in ((y.shape[1], 1), (1, y.shape[0]))
        and is_onednn_quicker()
    )


def _by_onednn(x: torch.Tensor, y: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, y.t(), bias, "none", [], "")


@functools.cache
def is_onednn_quicker() -> bool:
    has_kernel = hasattr(torch.ops.mkldnn, "_linear_pointwise")
    processor: Any = getattr(torch.cpu, "get_capabilities", dict)()  # It is new in PyTorch.
    return has_kernel and processor.get("avx512_f", False) and "AMD" in processor["cpu_name"]
