"""Moves arrays to and from the memory of one of XLA's devices, on a driver or a worker."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import cachetools
import numpy as np

from fedra.backends.protocol import summary_of
from fedra.backends.uploads import Uploads
from fedra.backends.xla import engine
from fedra.errors import OutOfMemoryError
from fedra.values import arrays
from fedra.values.device_arrays import DeviceArray, log_transfer

_LIBRARY = "xla"
# This is assumed for a device that does not say how much memory it has, as a CPU does not.
_USUAL_BYTES = 2**31


class Memory:
    """The host's memory, in which a CPU reads its arguments and leaves its results."""

    def __init__(self, name: str) -> None:
        self.name, self.device = name, engine.device_named(name)

    def place(self, array: Any) -> Any:
        """An argument as a buffer on the device."""
        return engine.place(array, self.device)

    def result(self, buffer: Any) -> Any:
        """A buffer as the result of a program."""
        return np.asarray(buffer)

    def free(self) -> None:
        """Frees whatever is kept only to save time."""

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        """A block in which running out of this memory raises `OutOfMemoryError`."""
        try:
            yield
        except RuntimeError as error:
            if not engine.is_out_of_memory(error):
                raise
            self.free()
            message = f"The device {self.name} has run out of memory."
            raise OutOfMemoryError(message, detail=summary_of(error)) from None


class DeviceMemory(Memory):
    """A device's own memory. Results stay in it, and up to half of it keeps copies of arguments."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        size = (self.device.memory_stats() or {}).get("bytes_limit", _USUAL_BYTES)
        self._uploads = Uploads(name, self._upload, size // 2)

    def place(self, array: Any) -> Any:
        if not isinstance(array, DeviceArray) or array.library != _LIBRARY:
            return self._uploads.copy_of(np.asarray(array))
        if array.device == self.name:
            return array.buffer
        log_transfer(array.nbytes, array.device, self.name)
        return engine.move(array.buffer, self.device)

    def result(self, buffer: Any) -> DeviceArray:
        return DeviceArray(buffer, _LIBRARY, self.name, buffer.shape, buffer.dtype, np.asarray)

    def has_room_for(self, table: np.ndarray) -> bool:
        return self._uploads.has_room_for(table)

    def free(self) -> None:
        self._uploads.clear()

    def _upload(self, array: np.ndarray) -> Any:
        # A CPU's buffer would share the array's memory, and so keep the array alive.
        is_cpu = self.device.platform == "cpu"
        return engine.place(arrays.writeable_copy(array) if is_cpu else array, self.device)


def of_device(name: str, holds_values: bool) -> Memory:
    """The memory of a device, which all backends in the process share."""
    return _shared(name if ":" in name else f"{name}:0", holds_values)


@cachetools.cached({}, condition=threading.Condition())
def _shared(name: str, holds_values: bool) -> Memory:
    return DeviceMemory(name) if holds_values else Memory(name)
