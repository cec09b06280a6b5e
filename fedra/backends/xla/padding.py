"""Pads records to a few fixed shapes, on a driver or a worker, as XLA compiles for each shape.

The arrays that hold records are padded, and the number of records is passed as an argument. A
record's own tensors cannot be padded, as that would change results. So records are sorted into
*kinds* by the lengths of their tensors, and a loop has a body for each kind.
"""

from __future__ import annotations

import threading
import weakref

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
# For up to this many sizes of large table, a stage is compiled for the exact size.
_EXACT_SIZES = 4

_padded_tables: dict[tuple[int, int], np.ndarray] = {}


@attrs.frozen
class Layout:
    """A description of the arrays that hold some padded records.

    The arrays are the number of records, then each record's kind if there are several kinds, and
    then the arrays of each column.
    """

    kinds: tuple[Kind, ...]
    columns: tuple[Layout | str, ...]


# The layouts of a column of tensors. Each lists the column's arrays.
STACKED = "data, index"
SLICED = "data, starts"
ORDERED = "data, starts, order"


class Padder:
    """A padder for the arguments of one stage, which remembers the sizes of its large tables.

    Args:
        keeps_tables: Whether a read-only table is padded to the same array each time, so that a
            device can recognize it and need not upload it again.
    """

    def __init__(self, keeps_tables: bool = False) -> None:
        self._keeps_tables = keeps_tables
        self._exact_sizes: set[int] = set()
        self._lock = threading.Lock()

    def pad(self, records: Records, padded: list[np.ndarray]) -> Layout:
        """Appends the arrays of `records` to `padded`, and returns their layout."""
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
        """Pads a table, unless it is large: that is likely the same each time, so is not copied."""
        if data.nbytes > _CHEAP_TO_COPY and len(data) >= least:
            with self._lock:
                if len(self._exact_sizes) < _EXACT_SIZES:
                    self._exact_sizes.add(len(data))
                if len(data) in self._exact_sizes:
                    return data
        row_bytes = max(1, data.itemsize * int(np.prod(data.shape[1:])))
        length = capacity(max(len(data), least, _CHEAP_TO_COPY // 8 // row_bytes))
        is_kept = self._keeps_tables and not data.flags.writeable
        return _padded_once(data, length) if is_kept else _padded(data, length)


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
    padded[: len(array)] = array
    padded[len(array) :] = 0
    return padded


def _padded_once(table: np.ndarray, length: int) -> np.ndarray:
    """A read-only padded copy, which lives for as long as the table does."""
    key = (id(table), length)
    if key not in _padded_tables:
        _padded_tables.setdefault(key, arrays.freeze(_padded(table, length)))
        weakref.finalize(table, _padded_tables.pop, key, None)
    return _padded_tables[key]


def _kinds(lengths: list[np.ndarray], count: int) -> tuple[tuple[Kind, ...], np.ndarray]:
    """The kinds to compile for, and for each record the position of its kind among them."""
    if not count or not lengths:
        return ((1,) * len(lengths),), np.zeros(count, np.int64)
    first = lengths[0]
    if not all(np.array_equal(first, other) for other in lengths[1:]):
        found, kind_of = np.unique(np.stack(lengths, axis=1), axis=0, return_inverse=True)
        kinds = tuple(map(tuple, found.tolist()))
    else:
        distinct = np.unique(first)
        if len(distinct) > 2 and distinct[-1] <= _MOST_KINDS:
            # A last batch can have any length. Covering them all saves a compile for each cohort.
            distinct = np.arange(min(distinct[0], 1), distinct[-1] + 1)
        kinds = tuple((length,) * len(lengths) for length in distinct.tolist())
        kind_of = np.searchsorted(distinct, first)
    if len(kinds) > _MOST_KINDS + 1:
        raise CompileError(f"the data has tensors of more than {_MOST_KINDS} lengths")
    return kinds, kind_of.reshape(-1)
