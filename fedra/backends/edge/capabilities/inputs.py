"""The inputs that ops are probed with."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedra.ir.leaf import Leaf
from fedra.types import dtypes


@attrs.frozen
class Case:
    """One op as a leaf, its arguments, and the results of the framework that it comes from."""

    leaf: Leaf
    arguments: Sequence[Any]
    expected: Sequence[np.ndarray]


class Input:
    """A tensor whose dtype is that of a type attribute. With `below`, it holds indices."""

    def __init__(
        self, *shape: int, attribute: str = "T", is_positive: bool = False, below: int | None = None
    ) -> None:
        self.attribute = attribute
        self._shape = shape
        self._is_positive = is_positive
        self._below = below

    def draw(self, dtype_name: str, seed: int) -> np.ndarray | None:
        """Numbers that are not zero, and seldom equal. None if indices cannot have the dtype."""
        dtype, random = dtypes.to_dtype(dtype_name), np.random.default_rng(seed)
        if self._below is not None:
            is_index = dtype_name in ("int32", "int64")
            return (
                random.integers(self._below, size=self._shape).astype(dtype) if is_index else None
            )
        size = math.prod(self._shape)
        ranks = random.permutation(size)
        if dtype.kind == "b":
            return np.asarray(ranks.reshape(self._shape) % 2 == 0)
        numbers = 1 + ranks % 6 if dtypes.is_integer(dtype) else 0.3 + 2.1 * ranks / size
        if not self._is_positive and dtype.kind != "u":
            numbers = numbers * np.resize(np.roll([1, -1, 1], seed), size)
        if dtype.kind == "c":
            numbers = numbers + 0.25j * random.uniform(size=size)
        return numbers.astype(dtype).reshape(self._shape)
