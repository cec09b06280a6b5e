"""Runs a compiled IREE module, on a driver, a worker or a child process."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from iree import runtime
from iree.runtime import _binding, flags

_flags_lock = threading.Lock()


class Runner:
    """An executable for an IREE module, which only one thread may use at a time.

    Args:
        fed: The names of the dtypes that the module takes.
        results: The names of the dtypes to convert its results to.
    """

    def __init__(
        self, module: bytes, *, threads: int, fed: Sequence[str], results: Sequence[str]
    ) -> None:
        context = runtime.SystemContext(config=runtime.Config(device=_device(threads)))
        loaded = runtime.VmModule.copy_buffer(context.instance, module)
        context.add_vm_module(loaded)
        self._main = context.modules[loaded.name]["main"]
        self._fed = list(map(np.dtype, fed))
        self._results = list(map(np.dtype, results))

    def __call__(self, arguments: Sequence[Any], _: Any = None) -> list[np.ndarray]:
        outputs = self._main(*map(np.asarray, arguments, self._fed))
        if len(self._results) == 1:
            outputs = [outputs]
        elif outputs is None:
            outputs = []
        # The copy outlives IREE's buffer, and restores the sign of unsigned integers.
        return [a.to_host().astype(t) for a, t in zip(outputs, self._results, strict=True)]


@functools.cache
def _device(threads: int) -> Any:
    if threads == 1:
        return _binding.create_hal_driver("local-sync").create_default_device()
    # IREE's HAL driver reads the size of its pool from a flag that the whole process shares.
    with _flags_lock:
        flags.parse_flags(f"--task_topology_group_count={threads}")
        try:
            return _binding.create_hal_driver("local-task").create_default_device()
        finally:
            flags.parse_flags("--task_topology_group_count=0")
