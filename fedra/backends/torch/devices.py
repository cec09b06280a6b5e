"""PyTorch's devices, and the copying of tensors to and from them, on a driver or a worker."""

import functools
import threading
import warnings
from typing import Any

import numpy as np
import torch

from fedra.backends.uploads import Uploads
from fedra.cores import threads_per_op
from fedra.errors import BackendError
from fedra.types import torch_tensors
from fedra.values.device_arrays import DeviceArray, log_transfer

_LIBRARY = "torch"
_KINDS = {"CPU": "cpu", "CUDA": "cuda", "GPU": "cuda"}
# The rest of a GPU's memory is left for the computation.
_SHARE_FOR_UPLOADS = 0.5
_CPU_UPLOAD_BYTES = 2**32
_DEFAULT_THREADS = torch.get_num_threads()

# PyTorch warns once about a read-only array. Fedra never writes to a tensor made from one.
with warnings.catch_warnings(action="ignore"):
    torch.from_numpy(np.broadcast_to(0, 1))


def dtype_of(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def from_numpy(array: Any) -> torch.Tensor:
    """A tensor on the CPU, which shares the array's memory if it can."""
    array = np.asarray(array, order="C")
    # An axis of one entry counts as in order even if it is reversed, but PyTorch refuses that.
    if not array.flags.aligned or (array.ndim and min(array.strides) < 0):
        array = array.copy()
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def count_of(kind: str) -> int:
    return {"cpu": 1, "cuda": torch.cuda.device_count()}.get(_KINDS.get(kind, ""), 0)


class Device:
    """One device. Unless it shares the host's memory, it keeps its copies of large arguments."""

    def __init__(self, name: str, location: torch.device, shares_memory: bool) -> None:
        self.name, self.location = name, location
        self.uploads = None if shares_memory else Uploads(name, self._upload, _room_on(location))

    def place(self, array: Any) -> torch.Tensor:
        if isinstance(array, DeviceArray) and array.library == _LIBRARY:
            if array.device == self.name:
                return array.buffer
            log_transfer(array.nbytes, array.device, self.name)
            return array.buffer.to(self.location, copy=True)
        array = np.asarray(array)
        return from_numpy(array) if self.uploads is None else self.uploads.copy_of(array)

    def fetch(self, tensor: torch.Tensor) -> np.ndarray:
        return torch_tensors.to_numpy(tensor) if self.uploads is None else self.kept(tensor).on_host

    def kept(self, tensor: torch.Tensor) -> DeviceArray:
        shape, dtype = tuple(tensor.shape), torch_tensors.dtype_of(tensor)
        return DeviceArray(tensor, _LIBRARY, self.name, shape, dtype, _download)

    def free_memory(self) -> None:
        if self.uploads is not None:
            self.uploads.clear()
        if self.location.type == "cuda":
            torch.cuda.empty_cache()

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return from_numpy(array).to(self.location, copy=True)


@functools.cache
def named(name: str, zero_copy: bool) -> Device:
    """The device with a name such as CUDA:1. The CPU can stand for any number of them."""
    kind, _, number = name.partition(":")
    if _KINDS.get(kind) == "cpu":
        return Device(name, torch.device("cpu"), shares_memory=zero_copy)
    if int(number) >= count_of(kind):
        raise BackendError(f"it has no device {name}. It has {count_of(kind)} of that kind")
    return Device(name, torch.device(_KINDS[kind], int(number)), shares_memory=False)


def limit_threads() -> None:
    """Has the ops that this thread runs keep to its share of the cores."""
    wanted = min(threads_per_op.get() or _DEFAULT_THREADS, _DEFAULT_THREADS)
    if torch.get_num_threads() != wanted:
        torch.set_num_threads(wanted)
        # That has also set the number for threads that start later, which may be the user's.
        restorer = threading.Thread(target=torch.set_num_threads, args=[_DEFAULT_THREADS])
        restorer.start()
        restorer.join()


def _download(tensor: torch.Tensor) -> np.ndarray:
    return torch_tensors.to_numpy(tensor.to("cpu", copy=True))


def _room_on(location: torch.device) -> int:
    if location.type == "cpu":
        return _CPU_UPLOAD_BYTES
    return int(_SHARE_FOR_UPLOADS * torch.cuda.get_device_properties(location).total_memory)
