"""PyTorch as an engine that tapes are played with, on a driver or a worker."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from fedra.arrays.graph import Node
from fedra.backends.eager.engine import Engine, Run
from fedra.backends.eager.tape import Register, Tape
from fedra.backends.torch import (
    array_ops,
    descent,
    devices,
    guards,
    leaves,
    opening,
    products,
    replays,
)
from fedra.errors import BackendError, ExecutionError, FedraError, OutOfMemoryError
from fedra.ir.leaf import Leaf
from fedra.planner.lockstep.opened import ADD_ROWS

# What PyTorch raises for operands that an op does not take.
OP_ERRORS = (
    *(ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError),
    AssertionError,  # Within `vmap`, some ops are written in Python.
)
# In an error from a recording, the op's own message follows this.
_INTERPRETER_PREFIX = "\nRuntimeError: "


class TorchEngine(Engine):
    """PyTorch on one device.

    Args:
        stays_on_device: Whether results stay on the device. Checks are then looked at only once, at
            the end, so that the host never has to wait for the device between ops.
    """

    overwriting = frozenset([*array_ops.POINTWISE, "scale", ADD_ROWS])
    add_step = staticmethod(descent.add_step)

    def __init__(self, device: devices.Device, stays_on_device: bool) -> None:
        self._device, self._stays_on_device = device, stays_on_device
        if device.uploads is None:
            self.shortcut, self.sums_quickly = replays.Replayer, True
            self.cuts_in_numpy = True  # Each view that PyTorch makes hands the global lock over.

    def function_of(self, node: Node) -> Callable[..., Any]:
        function = array_ops.function_of(node)
        if node.type.dtype.kind == "u" and node.primitive in self.overwriting:
            return lambda *operands, out=None: function(*operands)  # noqa: PLW0108 - it drops `out`
        return function

    def steady_function_of(self, node: Node) -> Callable[..., Any]:
        if node.primitive == "matmul" and node.type.dtype == np.float32:
            return products.steady_product(node.operands[1].type.static_shape)
        return self.function_of(node)

    def place(self, array: Any) -> torch.Tensor:
        return self._device.place(array)

    def fetch(self, tensor: torch.Tensor) -> np.ndarray:
        return self._device.fetch(tensor)

    def result(self, tensor: torch.Tensor, is_fresh: bool) -> Any:
        return (
            self._device.kept(tensor) if self._stays_on_device else super().result(tensor, is_fresh)
        )

    def has_room_for(self, table: np.ndarray) -> bool:
        return self._device.uploads is None or self._device.uploads.has_room_for(table)

    def take(self, data: torch.Tensor, rows: Any) -> torch.Tensor:
        if data.dtype in (torch.uint16, torch.uint32, torch.uint64):
            signed = getattr(torch, f"int{8 * data.dtype.itemsize}")
            return self.take(data.view(signed), rows).view(data.dtype)
        if isinstance(rows, torch.Tensor):
            return data.index_select(0, rows)
        index = self.place(np.asarray(rows, np.int64))
        if data.ndim <= 2:  # Each call to PyTorch hands the global lock over, and these are one.
            return data.take(index) if data.ndim == 1 else torch.embedding(data, index)
        return data.index_select(0, index.view(-1)).view((*rows.shape, *data.shape[1:]))

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)

    def check(self, error: type[ExecutionError], message: str, run: Run, condition: Any) -> None:
        guards.check(run, condition, message, error)

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        run.puts_off_checks = self._stays_on_device
        devices.limit_threads()
        try:
            with torch.no_grad():
                yield
                if run.passed is not None and not self.fetch(run.passed):
                    raise ExecutionError("A check failed.")
        except FedraError:
            raise
        except (*OP_ERRORS, MemoryError) as error:
            raise self._failure(error) from None

    def add_leaf(
        self, tape: Tape, run: Register, leaf: Leaf, arguments: Sequence[Register]
    ) -> list[Register]:
        return leaves.add_leaf(tape, run, self._device, leaf, arguments)

    def add_native(self, tape: Tape, run: Register, node: Node, operands: list[Register]) -> Any:
        return opening.add_native(tape, run, self._device, node, operands)

    def _failure(self, error: Exception) -> FedraError:
        detail = "\n  ".join(str(error).rpartition(_INTERPRETER_PREFIX)[2].splitlines()[:3])
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if is_memory or "can't allocate memory" in detail:
            self._device.free_memory()
            message = f"There is not enough memory on {self._device.name}. Use smaller batches."
            return OutOfMemoryError(message, detail=detail)
        if isinstance(error, torch.AcceleratorError):
            return BackendError(f"{self._device.name} itself failed", detail=detail)
        return ExecutionError("An op failed.", detail=detail)
