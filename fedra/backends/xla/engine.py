"""Compiles and runs StableHLO through JAX's client for XLA, on a driver or a worker."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend
from jax.interpreters.mlir import ir, make_ir_context
from jaxlib import xla_client

from fedra.backends import mlir
from fedra.errors import BackendError

BUILDER = mlir.Builder(ir, make_ir_context)

_FAST_MATH = {
    "xla_cpu_enable_fast_math": True,
    "xla_cpu_enable_fast_min_max": True,
    "xla_cpu_fast_math_honor_infs": False,
    "xla_cpu_fast_math_honor_nans": False,
}


def device_count(kind: str) -> int:
    return len(_devices(kind))


def compiled(module: str, device_name: str, fast_math: bool, is_serial: bool) -> bytes:
    """The serialized executable of a module. If `is_serial`, it runs on one thread."""
    device = _device(device_name)
    options = _options_for(device)
    # With excess precision, XLA may leave out a cast that the program asks for.
    flags = {"xla_allow_excess_precision": False, **(_FAST_MATH if fast_math else {})}
    if is_serial:
        # Runs that may use XLA's thread pool take turns, so shards would not run in parallel.
        flags["xla_cpu_multi_thread_eigen"] = False
    options.env_option_overrides = list(flags.items())
    executable = device.client.compile_and_load(module, [device], options)
    return device.client.serialize_executable(executable)


class Program:
    """A compiled module on one device. Any number of threads may run it at once."""

    def __init__(self, artifact: bytes, device_name: str) -> None:
        self._device = device = _device(device_name)
        self._sharding = jax.sharding.SingleDeviceSharding(device)
        self._executable = device.client.deserialize_executable(
            artifact, [device], _options_for(device)
        )

    def place(self, array: np.ndarray) -> Any:
        # jax.device_put takes ten times as long, and narrows 64-bit types.
        return xla_client.batched_device_put(
            jax.core.ShapedArray(array.shape, array.dtype),
            self._sharding,
            [array],
            [self._device],
            enable_x64=True,
        )

    def run(self, buffers: Sequence[Any]) -> list[np.ndarray]:
        results = self._executable.execute_sharded(buffers).disassemble_into_single_device_arrays()
        return [np.asarray(result) for (result,) in results]


def bytes_copied(arrays: Sequence[np.ndarray], buffers: Sequence[Any]) -> int:
    """How many bytes were copied. XLA silently copies an array that is not aligned to 64 bytes."""
    pairs = zip(arrays, buffers, strict=True)
    return sum(a.nbytes for a, buffer in pairs if a.ctypes.data != buffer.unsafe_buffer_pointer())


def _options_for(device: Any) -> Any:
    options = xla_client.CompileOptions()
    options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id]]))
    return options


def _device(name: str) -> Any:
    kind, _, number = name.partition(":")
    devices = _devices(kind)
    if int(number or 0) >= len(devices):
        raise BackendError(f"it has no device {name}. It has {len(devices)} of that kind")
    return devices[int(number or 0)]


def _devices(kind: str) -> list[Any]:
    try:
        return get_backend(kind.lower()).local_devices()
    except RuntimeError:
        return []
