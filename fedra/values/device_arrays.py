"""Tensors that stay in the memory of a device, such as a GPU, on a driver or a worker.

A stage on such a device gives them, and the next stage there takes them as they are. They come to
the host only when something reads them.
"""

import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fedra.attributes import cached_property
from fedra.values import arrays

_log = logging.getLogger("fedra.transfers")


class DeviceArray:
    """An immutable tensor on a device. A part of a `Value` may be one, in place of a NumPy array.

    Attributes:
        buffer: The library's own tensor.
        library: The name of the backend that made it, and that can use the buffer.
        device: The name of the device, as that backend spells it.
    """

    # It is not an attrs class, since Fedra would take one of those for a struct.
    def __init__(
        self,
        buffer: Any,
        library: str,
        device: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        download: Callable[[Any], np.ndarray],
    ) -> None:
        self.buffer, self.library, self.device = buffer, library, device
        self.shape, self.dtype = shape, dtype
        self._download = download

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def on_host(self) -> np.ndarray:
        """A read-only NumPy array with the same entries. It is copied only once."""
        log_transfer(self.nbytes, self.device, "host")
        return arrays.freeze(self._download(self.buffer))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.on_host.astype(dtype or self.dtype, copy=bool(copy))

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.device}>"


def on_host(parts: Iterable[Any]) -> list[Any]:
    """The same parts of a value, with a NumPy array in place of each that is on a device."""
    return [part.on_host if type(part) is DeviceArray else part for part in parts]


def log_transfer(size: int, source: str, destination: str) -> None:
    """Records a copy between two memories, for someone who wants to know where the time goes."""
    _log.debug("Copied %d bytes from %s to %s.", size, source, destination)
