"""Columns whose rows differ in length, such as sentences, on the machine that has the table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedra.errors import DataError
from fedra.values import arrays
from fedra.values.columns import Reshaped, Sliced

# A padded length is a multiple of this.
_LENGTH_STEP = 8


@attrs.frozen(eq=False)
class Ragged:
    """A column in which row `i` is `values[starts[i]:starts[i] + lengths[i]]`.

    Attributes:
        filler: What short rows are padded with.
    """

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    filler: Any = 0

    @classmethod
    def of_lengths(cls, values: np.ndarray, lengths: Sequence[int] | np.ndarray) -> Ragged:
        offsets = arrays.offsets_of(lengths)
        return cls(values, offsets[:-1], np.diff(offsets))

    @classmethod
    def of_rows(cls, name: str, rows: Sequence[Any]) -> Ragged:
        """It refuses rows that are not arrays of numbers, or that differ beyond their length."""
        try:
            parts = [np.asarray(row) for row in rows]
            # An empty row says nothing about the dtype: `[]` is float64 to NumPy.
            values = np.concatenate([part for part in parts if len(part)] or parts)
        except (TypeError, ValueError):
            values = None
        if values is None or values.dtype.kind not in "biuf":
            raise DataError(
                f"The rows of column {name!r} differ in shape. Rows of numbers may differ in their "
                "length, and in nothing else. If this list is meant to hold several columns, use a "
                "tuple."
            )
        return cls.of_lengths(arrays.freeze(values), list(map(len, parts)))

    @classmethod
    def of_column(cls, name: str, column: Any) -> Ragged:
        """A column as a ragged one, even if its rows all happen to be equally long."""
        if isinstance(column, Ragged):
            return column
        if not len(column):
            return cls.of_lengths(np.empty((0, *column.shape[2:]), column.dtype), [])
        if column.ndim < 2 or column.dtype.hasobject or np.ma.is_masked(column):
            raise DataError(
                f"Column {name!r} cannot be padded: each row must have a list of numbers, with "
                "none missing."
            )
        values = np.ma.getdata(column).reshape(math.prod(column.shape[:2]), *column.shape[2:])
        return cls.of_lengths(values, np.full(len(column), column.shape[1]))

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        return (len(self), None, *self.values.shape[1:])

    @property
    def ndim(self) -> int:
        return self.values.ndim + 1

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: np.ndarray | slice) -> Ragged:
        return Ragged(self.values, self.starts[rows], self.lengths[rows], self.filler)

    def entries(self) -> np.ndarray:
        """The values of its own rows, in order."""
        return arrays.gather(self.values, arrays.ranges(self.starts, self.lengths))

    def mask(self) -> Ragged:
        """The column that is true wherever this one has a value."""
        trues = np.ones(self.lengths.max(initial=0), bool)
        return Ragged(trues, np.zeros_like(self.starts), self.lengths, False)

    def padded(self, widths: np.ndarray) -> np.ndarray:
        """All the rows end to end, each filled up to its own width."""
        offsets = arrays.offsets_of(widths)
        filled = arrays.allocate((offsets[-1], *self.values.shape[1:]), self.dtype)
        filled[...] = self.filler
        filled[arrays.ranges(offsets[:-1], self.lengths)] = self.entries()
        return arrays.freeze(filled)


def padded_batches(columns: Sequence[Ragged], sizes: np.ndarray) -> list[Reshaped]:
    """Cuts columns into consecutive batches of these sizes, and pads each batch.

    All the columns of a batch get one length. It is rounded up by at most a half, to one of 8, 16,
    24, 32, 48, 64 and so on, since some backends compile a model for each length.
    """
    longest = np.zeros(len(sizes), np.int64)
    for column in columns:
        np.maximum.at(longest, np.repeat(np.arange(len(sizes)), sizes), column.lengths)
    steps = np.maximum(_LENGTH_STEP, 2 ** np.frexp(np.maximum(longest - 1, 0))[1] // 4)
    widths = np.maximum(1, -(-longest // steps)) * steps
    batches = []
    for column in columns:
        entry = column.values.shape[1:]
        shapes = np.column_stack([sizes, widths, *(np.full(len(sizes), n) for n in entry)])
        flat = column.padded(np.repeat(widths, sizes)).reshape(-1)
        batches.append(
            Reshaped(Sliced.of_lengths(flat, shapes.prod(axis=1)), Sliced.of_rows(shapes))
        )
    return batches
