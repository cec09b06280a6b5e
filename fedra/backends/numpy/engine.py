"""NumPy as an engine that tapes are played with, on a driver or a worker."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fedra.arrays.graph import Node
from fedra.backends.eager.engine import Engine, Run
from fedra.backends.numpy import ops
from fedra.types import dtypes


class NumPyEngine(Engine):
    overwriting = frozenset([*ops.UFUNCS, "scale"])

    def function_of(self, node: Node) -> Callable[..., Any]:
        if node.primitive == "astype":
            dtype = dtypes.storage_of(node.type.dtype)
            return lambda x: x.astype(dtype, copy=False)
        op = ops.OPS[node.primitive]
        return functools.partial(op, **node.options) if node.options else op

    def place(self, array: Any) -> np.ndarray:
        return array

    def fetch(self, tensor: Any) -> np.ndarray:
        return np.asarray(tensor)

    def take(self, data: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return data.take(rows, axis=0)

    def copy(self, tensor: Any) -> np.ndarray:
        return np.array(tensor)

    def running(self, run: Run) -> contextlib.AbstractContextManager[None]:
        return ops.running()
