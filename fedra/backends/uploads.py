"""Keeps a device's copies of the host's arrays between calls, on a driver or a worker."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import cachetools
import numpy as np

from fedra.values import arrays, device_arrays


class _Copy(NamedTuple):
    original: weakref.ref[np.ndarray]
    buffer: Any
    size: int


class Uploads:
    """A cache of the arrays that were copied to one device, such as data and frozen weights.

    Only an array that is read-only is kept, and only for as long as the host has it.

    Args:
        upload: Copies an array to the device.
        max_bytes: Past this, the copies that were used least recently are dropped.
    """

    def __init__(self, device: str, upload: Callable[[np.ndarray], Any], max_bytes: int) -> None:
        self._device, self._upload = device, upload
        self._copies = cachetools.LRUCache[int, _Copy](max_bytes, lambda copy: copy.size)
        self._lock = threading.RLock()  # Garbage collection may call `_forget` at any time.

    def has_room_for(self, array: np.ndarray) -> bool:
        return array.nbytes <= self._copies.maxsize

    def copy_of(self, array: np.ndarray) -> Any:
        key = id(array)
        with self._lock:
            if (known := self._copies.get(key)) is not None and known.original() is array:
                return known.buffer
        device_arrays.log_transfer(array.nbytes, "host", self._device)
        buffer = self._upload(array)
        is_worth_keeping = array.nbytes >= arrays.WORTH_ALIGNING and not array.flags.writeable
        if is_worth_keeping and self.has_room_for(array):
            original = weakref.ref(array, lambda _: self._forget(key))
            with self._lock:
                self._copies[key] = _Copy(original, buffer, array.nbytes)
        return buffer

    def clear(self) -> None:
        """Frees the copies, as when the device has run out of memory."""
        with self._lock:
            self._copies.clear()

    def _forget(self, key: int) -> None:
        with self._lock:
            self._copies.pop(key, None)
