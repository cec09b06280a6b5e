"""Gives records a few fixed shapes, since XLA compiles anew for each.

Arrays are padded, and the count of records is an argument. Tensors themselves cannot be padded,
as that would change results. So records are sorted into kinds by the lengths of their tensors, and
a loop has a body for each kind.
"""

from __future__ import annotations

import threading

import attrs
import numpy as np

from fedra.backends.protocol import CompileError
from fedra.values import arrays
from fedra.values.columns import Column, Nested, Records, Sliced, Stacked

# The length of a record's tensor in each sliced column.
Kind = tuple[int, ...]

_MOST_KINDS = 32
_LEAST_INDICES = 2**12
_CHEAP_TO_COPY = 2**18
_EXACT_SIZES = 4


@attrs.frozen
class Layout:
    """How to read the arrays of padded records.

    They are the count, each record's kind if there are several, and then each column's arrays.
    """

    kinds: tuple[Kind, ...]
    columns: tuple[Layout | str, ...]


STACKED = "data, index"
SLICED = "data, starts"
ORDERED = "data, starts, order"


class Padder:
    """Pads the arguments of one stage."""

    def __init__(self) -> None:
        self._exact_sizes: set[int] = set()
        self._lock = threading.Lock()

    def pad(self, records: Records, padded: list[np.ndarray]) -> Layout:
        """Adds the arrays of `records` to a list."""
        padded.append(np.array(records.count, np.int64))
        lengths = [column.lengths for column in records.columns if isinstance(column, Sliced)]
        kinds, kind_of = _kinds(lengths, records.count)
        if len(kinds) > 1:
            padded.append(_indices(kind_of))
        longest = max((length for kind in kinds for length in kind), default=0)
        return Layout(kinds, tuple(self._column(c, longest, padded) for c in records.columns))

    def _column(self, column: Column, longest: int, padded: list[np.ndarray]) -> Layout | str:
        match column:
            case Stacked():
                padded += [self._data(column.data, 1), _indices(column.index)]
                return STACKED
            case Sliced():
                padded += [self._data(column.data, max(longest, 1)), _indices(column.starts)]
                if column.order is None:
                    return SLICED
                padded.append(_indices(column.order, longest))
                return ORDERED
            case Nested():
                padded += [_indices(column.starts), _indices(column.stops)]
                return self.pad(column.elements, padded)
        raise CompileError("the data has tensors that differ in more than their first size")

    def _data(self, data: np.ndarray, least: int) -> np.ndarray:
        """A large table is most likely the same each time, so it is read where it is."""
        if data.nbytes > _CHEAP_TO_COPY and len(data) >= least:
            with self._lock:
                if len(self._exact_sizes) < _EXACT_SIZES:
                    self._exact_sizes.add(len(data))
                if len(data) in self._exact_sizes:
                    return data
        row_bytes = max(1, data.itemsize * int(np.prod(data.shape[1:])))
        return _padded(data, capacity(max(len(data), least, _CHEAP_TO_COPY // 8 // row_bytes)))


def capacity(count: int) -> int:
    """The least power of two that holds `count`."""
    return 1 << max(count - 1, 0).bit_length()


def _indices(indices: np.ndarray, least: int = 0) -> np.ndarray:
    size = _LEAST_INDICES
    while size < max(len(indices), least):
        size *= 4
    return _padded(indices.astype(np.int64, copy=False), size)


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    padded = arrays.allocate((length, *array.shape[1:]), array.dtype)
    padded[: len(array)], padded[len(array) :] = array, 0
    return padded


def _kinds(lengths: list[np.ndarray], count: int) -> tuple[tuple[Kind, ...], np.ndarray]:
    """The kinds to compile for, and the position among them of each record's."""
    if not count or not lengths:
        return ((1,) * len(lengths),), np.zeros(count, np.int64)
    first = lengths[0]
    if not all(np.array_equal(first, other) for other in lengths[1:]):
        found, kind_of = np.unique(np.stack(lengths, axis=1), axis=0, return_inverse=True)
        kinds = tuple(map(tuple, found.tolist()))
    else:
        distinct = np.unique(first)
        if len(distinct) > 2 and distinct[-1] <= _MOST_KINDS:
            # Last batches come in any length. Taking all of them spares a compile for each cohort.
            distinct = np.arange(min(distinct[0], 1), distinct[-1] + 1)
        kinds = tuple((length,) * len(lengths) for length in distinct.tolist())
        kind_of = np.searchsorted(distinct, first)
    if len(kinds) > _MOST_KINDS + 1:
        raise CompileError(f"the data has tensors of more than {_MOST_KINDS} lengths")
    return kinds, kind_of.reshape(-1)
