"""Runs PyTorch code on real tensors, so that the driver can compare a captured graph with it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fedra.backends.eager.engine import Run
from fedra.backends.protocol import Cancellation
from fedra.backends.torch import devices, leaves, own_ops
from fedra.formats.aten.graphs import Graph
from fedra.language.torch_capture import draws
from fedra.types import dtypes

_KEY = 12345
# How far two results may differ, as a share of the largest entry of either.
_TOLERANCES = {2: 5e-2, 4: 1e-3, 8: 1e-5, 16: 1e-5}
# A result that is tiny beside the others, such as a gradient that cancels out, is all rounding.
_SHARE_OF_LARGEST = 1e-2


def made_up(dtype: np.dtype, shape: Sequence[int], seed: int, integer: int | None) -> torch.Tensor:
    """Floats from 0 to 1. Other entries are `integer`, or for None are 0 or 1 at random."""
    random = np.random.default_rng(seed)
    if dtypes.is_inexact(dtype):
        entries: Any = random.random(shape, np.float32)
    else:
        entries = random.integers(2, size=shape) if integer is None else np.full(shape, integer)
    return devices.from_numpy(np.asarray(entries).astype(dtype))


def run_eagerly(code: Callable[[], Any], fresh_key: int = _KEY) -> Any:
    """Runs code as PyTorch does, except that its random ops draw as they would in a graph."""
    key = functools.partial(torch.tensor, fresh_key)
    with draws.from_the_start(), draws.keyed_by(key), _WithoutShortcuts(), _KeyedDraws():
        return code()


def run_graph(graph: Graph, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    ops = {**own_ops.OPS, "fedra.fresh_key": lambda device: torch.tensor(_KEY)}
    with torch.no_grad():
        return leaves.player_of(graph, devices.named("CPU:0", True), ops)(
            Run(Cancellation()), *inputs
        )


def have_same_types(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    return [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]


def are_alike(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    if not have_same_types(found, expected):
        return False
    scales = list(map(_largest, expected))
    floats = [x.dtype.itemsize for x in expected if x.is_floating_point() or x.is_complex()]
    tolerance = _TOLERANCES[min(floats, default=8)]
    least = _SHARE_OF_LARGEST * max(scales, default=0)
    return all(
        torch.allclose(x, y.detach(), 0, tolerance * max(scale, least), equal_nan=True)
        if x.is_floating_point() or x.is_complex()
        else torch.equal(x, y)
        for x, y, scale in zip(found, expected, scales, strict=True)
    )


def _largest(x: torch.Tensor) -> float:
    if not x.numel() or not (x.is_floating_point() or x.is_complex()):
        return 0.0
    return x.detach().abs().nan_to_num(0, 0, 0).max().item()


class _KeyedDraws(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (draws.replacement_of(op, kwargs or {}) or op)(*args, **(kwargs or {}))


class _WithoutShortcuts(TorchFunctionMode):
    """While any function mode is on, PyTorch's transformers do not take their path for inference.

    That path gives other values at the padding, and the captured code does not take it.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*args, **(kwargs or {}))
