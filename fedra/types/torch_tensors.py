"""Recognizes PyTorch's tensors and converts them, without importing PyTorch until there is one."""

import sys
from typing import Any

import numpy as np

from fedra.types import dtypes


def is_tensor(value: Any) -> bool:
    torch: Any = sys.modules.get("torch")  # Another thread may be halfway through importing it.
    return hasattr(torch, "Tensor") and isinstance(value, torch.Tensor)


def dtype_of(tensor: Any) -> np.dtype:
    return dtypes.to_dtype(str(tensor.dtype).removeprefix("torch."))


def to_numpy(value: Any) -> Any:
    """A tensor as a NumPy array, which may share its memory. Anything else is left as it is."""
    if isinstance(value, list | tuple) and value and is_tensor(value[0]):
        return list(map(to_numpy, value))
    if not is_tensor(value):
        return value
    torch = sys.modules["torch"]
    if value.dtype == torch.bfloat16:
        return value.detach().view(torch.int16).numpy(force=True).view(dtype_of(value))
    return value.numpy(force=True)
