"""Compiles and runs StableHLO through JAX's client for XLA, on a driver or a worker."""

import functools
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
    device = device_named(device_name)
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
        device = device_named(device_name)
        self._executable = device.client.deserialize_executable(
            artifact, [device], _options_for(device)
        )

    def run(self, buffers: Sequence[Any]) -> list[Any]:
        """Runs the program to its end. The results stay on the device."""
        results = self._executable.execute_sharded(buffers).disassemble_into_single_device_arrays()
        return [result.block_until_ready() for (result,) in results]


def place(array: np.ndarray, device: Any) -> Any:
    """An array as a buffer on a device. On a CPU, the buffer may share the array's memory."""
    # jax.device_put takes ten times as long, and narrows 64-bit types.
    return xla_client.batched_device_put(
        jax.core.ShapedArray(array.shape, array.dtype),
        _sharding_of(device),
        [array],
        [device],
        enable_x64=True,
    )


def move(buffer: Any, device: Any) -> Any:
    """A copy of a buffer on another device."""
    with jax.enable_x64(True):
        return jax.device_put(buffer, device)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)


def describe(device_name: str) -> str:
    """The model of a device, and the version of its platform. Compiled code depends on both."""
    device = device_named(device_name)
    return f"{device.device_kind} on {device.client.platform_version}"


def bytes_copied(arrays: Sequence[Any], buffers: Sequence[Any]) -> int:
    """How many bytes of NumPy arrays are not read in place, which needs alignment to 64 bytes."""
    pairs = [pair for pair in zip(arrays, buffers, strict=True) if isinstance(pair[0], np.ndarray)]
    return sum(a.nbytes for a, buffer in pairs if a.ctypes.data != buffer.unsafe_buffer_pointer())


@functools.cache
def _sharding_of(device: Any) -> Any:
    return jax.sharding.SingleDeviceSharding(device)


def _options_for(device: Any) -> Any:
    options = xla_client.CompileOptions()
    options.device_assignment = xla_client.DeviceAssignment.create(np.array([[device.id]]))
    return options


def device_named(name: str) -> Any:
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
