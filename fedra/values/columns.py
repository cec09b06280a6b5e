"""Columns: many values of one type, such as one per client, kept in a few large arrays.

A column points into its arrays through indices, so that choosing, reordering and batching values
copies no data, and a graph can loop over the values with no Python between them. Whichever machine
runs the clients holds their values this way.

Every column has `take`, which chooses values by position. A column of tensors also has `entries`
and `shapes`, from which its packed form is made.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.attributes import as_tuple
from fedra.values import arrays

Positions = np.ndarray | slice


@attrs.frozen(eq=False)
class Stacked:
    """A column of tensors that all have one shape. Value `i` is `data[index[i]]`."""

    data: np.ndarray
    index: np.ndarray

    def __getitem__(self, position: int) -> np.ndarray:
        return self.data[self.index[position], ...]

    def take(self, positions: Positions) -> Stacked:
        return Stacked(self.data, self.index[positions])

    def entries(self) -> np.ndarray:
        """The entries of all the values, flat and in order."""
        return arrays.gather(self.data, self.index).reshape(-1)

    def shapes(self) -> Sliced:
        """The shape of each value."""
        shape = np.array(self.data.shape[1:], np.int64)
        return Sliced.of_rows(np.broadcast_to(shape, (len(self.index), len(shape))))


@attrs.frozen(eq=False)
class Sliced:
    """A column of tensors that differ only in their first dimension.

    Value `i` is `data[order][starts[i]:stops[i]]`. An `order` of None leaves the rows as they are.
    """

    data: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    order: np.ndarray | None = None

    @classmethod
    def of_lengths(cls, data: np.ndarray, lengths: np.ndarray) -> Sliced:
        offsets = arrays.offsets_of(lengths)
        return cls(data, offsets[:-1], offsets[1:])

    @classmethod
    def of_rows(cls, matrix: np.ndarray) -> Sliced:
        return cls.of_lengths(matrix.reshape(-1), np.full(len(matrix), matrix.shape[1]))

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    def __getitem__(self, position: int) -> np.ndarray:
        rows = slice(self.starts[position], self.stops[position])
        return self.data[rows if self.order is None else self.order[rows]]

    def take(self, positions: Positions) -> Sliced:
        return Sliced(self.data, self.starts[positions], self.stops[positions], self.order)

    def entries(self) -> np.ndarray:
        if self.order is None and len(self.starts) and (self.starts[1:] == self.stops[:-1]).all():
            return self.data[self.starts[0] : self.stops[-1]].reshape(-1)
        rows = arrays.ranges(self.starts, self.lengths)
        return self.data[rows if self.order is None else self.order[rows]].reshape(-1)

    def shapes(self) -> Sliced:
        shapes = np.empty((len(self.starts), self.data.ndim), np.int64)
        shapes[:, 0], shapes[:, 1:] = self.lengths, self.data.shape[1:]
        return Sliced.of_rows(shapes)


@attrs.frozen(eq=False)
class Reshaped:
    """A column of tensors of any shapes. Value `i` is `flat[i]` in the shape `dims[i]`."""

    flat: Sliced
    dims: Sliced

    @property
    def lengths(self) -> np.ndarray:
        return self.flat.lengths

    def __getitem__(self, position: int) -> np.ndarray:
        return self.flat[position].reshape(self.dims[position])

    def take(self, positions: Positions) -> Reshaped:
        return Reshaped(self.flat.take(positions), self.dims.take(positions))

    def entries(self) -> np.ndarray:
        return self.flat.entries()

    def shapes(self) -> Sliced:
        return self.dims


@attrs.frozen(eq=False)
class Nested:
    """A column of sequences. Value `i` is the records `starts[i]:stops[i]` of `elements`."""

    elements: Records
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of_lengths(cls, elements: Records, lengths: np.ndarray) -> Nested:
        offsets = arrays.offsets_of(lengths)
        return cls(elements, offsets[:-1], offsets[1:])

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    def __getitem__(self, position: int) -> Records:
        return self.elements.take(slice(self.starts[position], self.stops[position]))

    def take(self, positions: Positions) -> Nested:
        return Nested(self.elements, self.starts[positions], self.stops[positions])


TensorColumn = Stacked | Sliced | Reshaped
Column = TensorColumn | Nested


@attrs.frozen(eq=False)
class Records:
    """A table of `count` values of one type, with a column for each atom of the type.

    It holds the elements of a sequence, or the values of a group of clients.
    """

    count: int
    columns: tuple[Column, ...] = attrs.field(converter=as_tuple)

    def __getitem__(self, position: int) -> list[Atom]:
        return [column[position] for column in self.columns]

    def __iter__(self) -> Iterator[list[Atom]]:
        return (self[position] for position in range(self.count))

    def take(self, positions: Positions) -> Records:
        count = len(range(self.count)[positions] if isinstance(positions, slice) else positions)
        return Records(count, [column.take(positions) for column in self.columns])

    def costs(self) -> np.ndarray:
        """A guess at the relative work that each record takes."""
        lengths = (column.lengths for column in self.columns if not isinstance(column, Stacked))
        return sum(lengths, np.ones(self.count, np.int64))


@attrs.frozen(eq=False)
class Groups:
    """Records of clients, read a group at a time, with an axis for its members before each tensor.

    After the clients' own atoms, a group has the vector of its members.

    Attributes:
        types: The types of a client's atoms.
        members: The positions of each group's clients, whose tensors all have the same shapes.
        has_few_shapes: Whether the same few shapes come up in all the groups.
        unrolled: If given, each sequence has this many elements, whose atoms take its place.
    """

    clients: Records
    types: Sequence[Any]
    members: Sliced
    has_few_shapes: bool
    unrolled: int | None = None

    @property
    def count(self) -> int:
        return len(self.members.starts)


# A tensor or a sequence: what a struct is flattened to.
Atom = np.ndarray | Records


def layout_of(part: Records | Column | np.ndarray | None) -> Hashable:
    """The classes, dtypes and row shapes of columns, but not how many values they have.

    That is all that a graph must know to read them, so it serves as a key for compiled graphs.
    """
    if isinstance(part, Records):
        return tuple(map(layout_of, part.columns))
    if isinstance(part, np.ndarray):
        return part.dtype, part.shape[1:]
    if part is None:
        return None
    return (type(part).__name__, *map(layout_of, fields_of(part)))


def longest_batch(records: Records) -> int:
    """The most rows that any tensor in some records has, among those whose number varies."""
    longest = 0
    for column in records.columns:
        if isinstance(column, Nested):
            longest = max(longest, longest_batch(column.elements))
        elif not isinstance(column, Stacked):
            longest = max(longest, int(np.max(column.lengths, initial=0)))
    return longest


def fields_of(column: Column) -> list[Any]:
    """The arguments of a column's constructor, in order."""
    return [getattr(column, name) for name in column.__match_args__]
