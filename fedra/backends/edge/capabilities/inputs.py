"""The inputs that ops are probed with, in the probe's child process."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedra.ir.leaf import Leaf
from fedra.types import dtypes


@attrs.frozen
class Case:
    """One trial of an op: a leaf, its arguments, and the results that its own framework gives."""

    leaf: Leaf
    arguments: Sequence[Any]
    expected: Sequence[np.ndarray]


class Input:
    """A description of one input of an op, from which an array of any dtype can be drawn.

    Args:
        attribute: The op's type attribute that sets the dtype of this input.
        below: If given, the input holds indices that are less than this.
    """

    def __init__(
        self, *shape: int, attribute: str = "T", is_positive: bool = False, below: int | None = None
    ) -> None:
        self.attribute = attribute
        self._shape = shape
        self._is_positive = is_positive
        self._below = below

    def draw(self, dtype_name: str, seed: int) -> np.ndarray | None:
        """An array whose numbers are seldom equal, and are not zero unless they are indices.

        It is None if the input holds indices, and those cannot have this dtype.
        """
        dtype, random = dtypes.to_dtype(dtype_name), np.random.default_rng(seed)
        if self._below is not None:
            if dtype_name not in ("int32", "int64"):
                return None
            return random.integers(self._below, size=self._shape).astype(dtype)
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
