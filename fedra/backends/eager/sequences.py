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

# Takes the position of one record, or an array of positions whose tensors have the same shapes.
Reader = Callable[[Any], Any]


@attrs.frozen
class Span:
    """The `count` records from `start`. For a group of clients, `start` has an entry for each."""

    readers: Sequence[Reader]
    start: Any
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[list[Any]]:
        return (self.at(self.start + step) for step in range(self.count))

    def at(self, position: Any) -> list[Any]:
        return [read(position) for read in self.readers]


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
    return Span([_reader(engine, column) for column in records.columns], 0, records.count)


def each_in(engine: Engine, shard: Records | Groups, types: Sequence[Type]) -> Iterable[list[Any]]:
    """The atoms of each client of a shard, or of each group."""
    if isinstance(shard, Records):
        return placed(engine, shard, types)
    clients = placed(engine, shard.clients, shard.types)
    groups = map(shard.members.__getitem__, range(shard.count))
    return ([*clients.at(members), engine.place(members)] for members in groups)


def tables_in(records: Records) -> Iterator[np.ndarray]:
    for column in records.columns:
        if isinstance(column, Nested):
            yield from tables_in(column.elements)
        else:
            yield column.flat.data if isinstance(column, Reshaped) else column.data


def _reader(engine: Engine, column: Column) -> Reader:
    match column:
        case Stacked():
            return _stacked_reader(engine, engine.place(column.data), column.index)
        case Sliced():
            return _sliced_reader(engine, engine.place(column.data), column)
        case Reshaped():
            flat = _reader(engine, column.flat)
            return lambda at: flat(at).reshape(column.dims[at].tolist())
        case Nested():
            readers = [_reader(engine, inner) for inner in column.elements.columns]
            return lambda at: Span(readers, column.starts[at], _length(column, at))


def _stacked_reader(engine: Engine, data: Any, index: np.ndarray) -> Reader:
    def read(at: Any) -> Any:
        if isinstance(at, np.ndarray):
            return engine.take(data, index[at])
        return data[index.item(at), ...]

    return read


def _sliced_reader(engine: Engine, data: Any, column: Sliced) -> Reader:
    starts, stops = column.starts, column.stops
    order = None if column.order is None else engine.place(column.order)

    def read(at: Any) -> Any:
        if isinstance(at, np.ndarray):
            rows = starts[at][:, None] + np.arange(_length(column, at))
            return engine.take(data, rows if column.order is None else column.order[rows])
        own = slice(starts.item(at), stops.item(at))
        return data[own] if order is None else engine.take(data, order[own])

    return read


def _length(column: Sliced | Nested, at: Any) -> int:
    first = at[0] if isinstance(at, np.ndarray) else at
    return column.stops.item(first) - column.starts.item(first)
