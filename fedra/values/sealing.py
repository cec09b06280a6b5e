"""Sealed arrays, which nobody can change, and which Fedra therefore need not copy or hash twice.

The driver copies an ordinary argument on its way into a call, because the caller may write to it
later. That would double the memory of a large model, so training seals its weights.
"""

import weakref
from typing import Any

import attrs
import numpy as np

from fedra.types import Type
from fedra.values import arrays
from fedra.values.device_arrays import DeviceArray


@attrs.define(eq=False)
class Seal:
    """The record that marks one array as sealed. It lives exactly as long as the array does.

    Attributes:
        is_lasting: Whether the array will be passed to many calls, as frozen weights are.
        fingerprints: The array's digest and size, for each type that it has been passed as.
    """

    is_lasting: bool = False
    fingerprints: dict[Type, tuple[str, int]] = attrs.field(factory=dict)


_seals: dict[int, Seal] = {}


def seal_of(array: object) -> Seal | None:
    return _seals.get(id(array))


def sealed(array: Any) -> Any:
    """The array itself if nobody can change it. Otherwise a copy, sealed unless it is small."""
    if seal_of(array) or isinstance(array, DeviceArray):
        return array
    if array.nbytes < arrays.WORTH_ALIGNING or array.dtype.hasobject:
        return array.copy()
    # Unlike NumPy's flag, a read-only buffer cannot be made writeable again.
    content = arrays.bytes_of(arrays.snapshot(array)).toreadonly()
    copy = np.frombuffer(content, array.dtype).reshape(array.shape)
    _seals[id(copy)] = Seal()
    weakref.finalize(copy, _seals.pop, id(copy))
    return copy


def lasting(array: np.ndarray) -> np.ndarray:
    """Like `sealed`, and marks the array as one that many calls get, so that workers keep it."""
    array = sealed(np.asarray(array))
    if seal := seal_of(array):
        seal.is_lasting = True
    return array
