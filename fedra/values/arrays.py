"""Helpers for the NumPy arrays that hold values, on a driver and on a worker.

Those arrays are read-only, and are aligned so that backends can use them without a copy.
"""

import contextlib
import math
import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fedra.cores import core_count

_ALIGNMENT = 64
# Below this size, a backend's own copy costs less than aligning does.
WORTH_ALIGNING = 4096
_LARGE = 2**20
_BYTES_FOR_A_THREAD = 2**25


def allocate(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Like `np.empty`, but aligned unless the array is small."""
    size = math.prod(shape) * dtype.itemsize
    if size < WORTH_ALIGNING or dtype.hasobject:
        return np.empty(shape, dtype)
    if size >= _LARGE:
        return np.frombuffer(_fresh_pages(size), dtype).reshape(shape)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _fresh_pages(size: int) -> mmap.mmap:
    """Memory that goes back to the system when it is freed.

    malloc would keep several rounds' weights in the heaps of the threads that had them. Its blocks
    also start a little way into a page, which can make a large copy three times as slow.
    """
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError:
        raise MemoryError(f"There is no room for an array of {size:,} bytes.") from None
    with contextlib.suppress(OSError, AttributeError):  # Not every system has huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def freeze(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def snapshot(array: np.ndarray) -> np.ndarray:
    """A read-only copy, which later changes to `array` do not affect."""
    return freeze(writeable_copy(array))


def writeable_copy(array: np.ndarray) -> np.ndarray:
    """An aligned copy. Several threads share the work if the array is large."""
    copy = allocate(array.shape, array.dtype)
    if copy.nbytes < 2 * _BYTES_FOR_A_THREAD or copy.dtype.hasobject:
        copy[...] = array
    else:
        threads = min(copy.nbytes // _BYTES_FOR_A_THREAD, core_count())
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(np.copyto, np.array_split(copy, threads), np.array_split(array, threads)))
    return copy


def concatenate(arrays: Sequence[np.ndarray], dtype: np.dtype | None = None) -> np.ndarray:
    """A read-only copy of one or more arrays, joined along the first axis."""
    dtype = arrays[0].dtype if dtype is None else dtype
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    if arrays[-1].shape == shape and arrays[-1].dtype == dtype:
        return snapshot(arrays[-1])  # The others are empty.
    return freeze(np.concatenate(arrays, out=allocate(shape, dtype), casting="unsafe"))


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Where consecutive runs of these lengths start, followed by where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(np.asarray(lengths, np.int64), out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each start and length, concatenated."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def gather(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]`, without a copy if the rows are consecutive."""
    if count := len(rows):
        first, last = rows.item(0), rows.item(-1)
        if last - first == count - 1 and (count <= 2 or (rows[1:] - rows[:-1] == 1).all()):
            return array[first : last + 1]
    return array[rows]


def balanced_cuts(costs: np.ndarray, count: int) -> list[slice]:
    """Cuts items into `count` consecutive runs of about equal total cost."""
    totals = offsets_of(costs)
    middles = (totals[:-1] + totals[1:]) / 2
    cuts = np.searchsorted(middles, totals[-1] * np.arange(1, count) / count, side="right")
    bounds = [0, *cuts.tolist(), len(costs)]
    return [slice(*bounds[index : index + 2]) for index in range(count)]


def size_of(array: np.ndarray) -> int:
    """The bytes that an array holds, strings included."""
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype.hasobject else 0)


def bytes_of(array: np.ndarray) -> memoryview:
    """The bytes of a numeric array, in row-major order."""
    if array.nbytes < WORTH_ALIGNING:
        return memoryview(array.tobytes())
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
