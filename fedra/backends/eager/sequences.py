"""Reads records as an engine's tensors, for one client or a group, on a driver or a worker.

The tables of rows go to the engine's device. The indices into them stay NumPy arrays.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.backends.eager.engine import Engine
from fedra.types import Type
from fedra.values import packing
from fedra.values.columns import Column, Groups, Nested, Records, Reshaped, Sliced, Stacked

# Takes the position of one record. For records whose tensors have the same shapes, it also takes an
# array of positions, or a slice if their rows follow on, and gives a stack.
Reader = Callable[[Any], Any]

# Records with a larger tensor are not stacked. Their steps take long, and a stack may be a copy.
_MOST_STACKED_BYTES = 2**17


@attrs.frozen
class Span:
    """The `count` records from `start`. For a group of clients, `start` has an entry for each."""

    columns: Sequence[Column]
    readers: Sequence[Reader]
    start: Any
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[list[Any]]:
        return (self.at(self.start + step) for step in range(self.count))

    def at(self, position: Any) -> list[Any]:
        return [read(position) for read in self.readers]

    def in_stacks(self, most: int) -> Iterator[tuple[bool, list[Any]]]:
        """The records in order, with up to `most` small neighbours of the same shapes in a stack.

        Each item says whether it is a stack, and then has the atoms.
        """
        first = self.start
        for is_small, count in self._neighbours():
            step = most if is_small else 1
            for done in range(0, count, step):
                size, at = min(step, count - done), first + done
                yield size > 1, self.at(slice(at, at + size) if size > 1 else at)
            first = first + count

    def _neighbours(self) -> Iterator[tuple[bool, int]]:
        """For each run of records whose rows follow on, whether to stack them, and their number."""
        columns = [x for x in self.columns if isinstance(x, Sliced | Stacked)]
        if isinstance(self.start, np.ndarray) or not 0 < len(columns) == len(self.columns):
            yield False, self.count
            return
        own = slice(self.start, self.start + self.count)
        for runs, alike in itertools.groupby(zip(*(_runs(x, own) for x in columns), strict=True)):
            sizes = (rows * x.data[:1].nbytes for (rows, _), x in zip(runs, columns, strict=True))
            yield max(sizes) <= _MOST_STACKED_BYTES, len(list(alike))


def _runs(column: Sliced | Stacked, own: slice) -> list[tuple[int, int]]:
    """For each record, its number of rows, and a number that is the same while rows follow on."""
    if isinstance(column, Stacked):
        return [(1, 0)] * (own.stop - own.start)
    bounds = enumerate(zip(column.starts[own].tolist(), column.stops[own].tolist(), strict=True))
    return [(stop - start, start - at * (stop - start)) for at, (start, stop) in bounds]


@attrs.frozen
class Cycled:
    """The first `count` elements of a sequence that goes round and round, unless it is empty."""

    elements: Any
    count: int = attrs.field(converter=int)

    def __len__(self) -> int:
        return max(self.count, 0) if len(self.elements) else 0

    def __iter__(self) -> Iterator[list[Any]]:
        rounds = itertools.chain.from_iterable(itertools.repeat(self.elements))
        return itertools.islice(rounds, len(self))


def placed_atom(engine: Engine, atom: Any, type_: Type) -> Any:
    if isinstance(atom, Records):
        return placed(engine, atom, type_.children[0].atoms)
    return engine.place(atom)


def placed_atoms(engine: Engine, atoms: Sequence[Any], types: Sequence[Type]) -> list[Any]:
    return [placed_atom(engine, x, type_) for x, type_ in zip(atoms, types, strict=True)]


def placed(engine: Engine, records: Records, types: Sequence[Type]) -> Span:
    if not all(map(engine.has_room_for, tables_in(records))):
        records = packing.compact(records, types)
    readers = [_reader(engine, column) for column in records.columns]
    return Span(records.columns, readers, 0, records.count)


def each_in(engine: Engine, shard: Records | Groups, types: Sequence[Type]) -> Iterable[list[Any]]:
    """The atoms of each client of a shard, or of each group."""
    if isinstance(shard, Records):
        return placed(engine, shard, types)
    clients = placed(engine, shard.clients, shard.types)

    def atoms_of(members: np.ndarray) -> Iterator[Any]:
        for atom in clients.at(members):
            is_unrolled = shard.unrolled is not None and isinstance(atom, Span)
            yield from itertools.chain(*atom) if is_unrolled else [atom]
        yield engine.place(members)

    return (list(atoms_of(shard.members[group])) for group in range(shard.count))


def tables_in(records: Records) -> Iterator[np.ndarray]:
    for column in records.columns:
        if isinstance(column, Nested):
            yield from tables_in(column.elements)
        else:
            yield column.flat.data if isinstance(column, Reshaped) else column.data


def _reader(engine: Engine, column: Column) -> Reader:
    match column:
        case Stacked():
            return _stacked_reader(engine, column)
        case Sliced():
            return _sliced_reader(engine, column)
        case Reshaped():
            flat = _reader(engine, column.flat)
            return lambda at: flat(at).reshape(column.dims[at].tolist())
        case Nested():
            inner = column.elements.columns
            readers = [_reader(engine, each) for each in inner]
            return lambda at: Span(inner, readers, column.starts[at], _length(column, at))


def _stacked_reader(engine: Engine, column: Stacked) -> Reader:
    data, index = engine.place(column.data), column.index

    def read(at: Any) -> Any:
        if isinstance(at, np.ndarray | slice):
            return engine.take(data, index[at])
        if engine.cuts_in_numpy:
            return engine.place(column.data[index.item(at), ...])
        return data[index.item(at), ...]

    return read


def _sliced_reader(engine: Engine, column: Sliced) -> Reader:
    data, starts, stops = engine.place(column.data), column.starts, column.stops
    order = None if column.order is None else engine.place(column.order)

    def read(at: Any) -> Any:
        if isinstance(at, np.ndarray):
            rows = starts[at][:, None] + np.arange(_length(column, at))
            return engine.take(data, rows if column.order is None else column.order[rows])
        if order is not None:
            return cut(at, lambda own: engine.take(data, order[own]))
        if engine.cuts_in_numpy:
            return engine.place(cut(at, column.data.__getitem__))
        return cut(at, data.__getitem__)

    def cut(at: int | slice, rows_in: Callable[[slice], Any]) -> Any:
        if not isinstance(at, slice):
            return rows_in(slice(starts.item(at), stops.item(at)))
        stack = (at.stop - at.start, _length(column, at.start), *column.data.shape[1:])
        return rows_in(slice(starts.item(at.start), stops.item(at.stop - 1))).reshape(stack)

    return read


def _length(column: Sliced | Nested, at: Any) -> int:
    first = at[0] if isinstance(at, np.ndarray) else at
    return column.stops.item(first) - column.starts.item(first)
