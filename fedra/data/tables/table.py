"""The tables behind views: the rows of all of a dataset's clients, in one array for each column.

A table is in a worker for held data, and in the driver for `ClientData`.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import cachetools
import numpy as np

from fedra.attributes import cached_property
from fedra.data import views
from fedra.data.tables import column_types, row_choices
from fedra.data.tables.headings import field_names, find_column
from fedra.data.tables.notation import Notation
from fedra.data.tables.population import Population
from fedra.data.tables.preparation import PreparedColumns
from fedra.data.tables.ragged import Ragged
from fedra.data.views import Group, Layout, Preparation, Single
from fedra.errors import DataError
from fedra.types import CLIENTS, FederatedType, StructType, TensorType, Type, dtypes
from fedra.values import arrays
from fedra.values.clients import Clients
from fedra.values.columns import Records, Sliced
from fedra.values.digests import digest_of
from fedra.values.value import Value

_PROJECTIONS_KEPT = 8
_LARGE_TABLE_BYTES = 2**24


@attrs.frozen(eq=False, slots=False)
class Table(Population):
    """The columns of a dataset, with each client's rows next to each other.

    Client `i` has the id `ids[i]` and the rows `offsets[i]:offsets[i + 1]`. A column is a
    read-only array, a `Ragged`, or `Cells`. In an array, text is held as bytes objects, and missing
    values are masked.

    Attributes:
        notation: How to read the text in arrays, if it is used as numbers or dates.
    """

    ids: np.ndarray
    offsets: np.ndarray
    columns: Mapping[str, Any]
    layout: Layout
    notation: Notation = Notation()
    _projections: cachetools.LRUCache[tuple[Preparation, Type], Projection] = attrs.field(
        init=False, factory=lambda: cachetools.LRUCache(_PROJECTIONS_KEPT)
    )
    _lock: threading.Lock = attrs.field(init=False, factory=threading.Lock)
    _row_types: cachetools.LRUCache[tuple[Preparation, np.dtype], Type] = attrs.field(
        init=False, factory=lambda: cachetools.LRUCache(_PROJECTIONS_KEPT)
    )
    _row_types_lock: threading.Lock = attrs.field(init=False, factory=threading.Lock)

    @cached_property
    def schema(self) -> dict[str, str]:
        """What each column holds: the type of one entry, a kind of date, or `empty`."""
        return {name: column_types.kind_of(column) for name, column in self.columns.items()}

    def row_type(self, preparation: Preparation, empty: np.dtype = dtypes.STRING) -> Type:
        """The type of one prepared row, in which a column with no value has dtype `empty`.

        No row is looked at, because an error caused by one could tell a driver what it holds.
        """
        with self._row_types_lock:
            if (preparation, empty) not in self._row_types:
                layout = preparation.layout or self._whole_layout(preparation)
                prepared = self._prepared(preparation, layout, no_rows=True)
                self._row_types[preparation, empty] = prepared.row_type(empty)
            return self._row_types[preparation, empty]

    def project(self, preparation: Preparation, row: Type) -> Projection:
        """The prepared rows, converted to a type. Asking again gives the same object."""
        with self._lock:
            if (preparation, row) not in self._projections:
                self._projections[preparation, row] = self._project(preparation, row)
            return self._projections[preparation, row]

    def take(self, positions: np.ndarray) -> Table:
        """A table with a copy of some clients' rows."""
        lengths = self.offsets[positions + 1] - self.offsets[positions]
        rows = arrays.ranges(self.offsets[positions], lengths)
        columns = {name: column[rows] for name, column in self.columns.items()}
        offsets = arrays.offsets_of(lengths)
        return Table(self.ids[positions], offsets, columns, self.layout, self.notation)

    def is_far_larger_than(self, positions: np.ndarray) -> bool:
        """Whether preparing all the rows once would cost more than a hundred such cohorts do."""
        if self._size < _LARGE_TABLE_BYTES or 100 * len(positions) > self.offsets[-1]:
            return False
        return (
            100 * (self.offsets[positions + 1] - self.offsets[positions]).sum() < self.offsets[-1]
        )

    @cached_property
    def _size(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def _prepared(self, steps: Preparation, layout: Layout, **options: Any) -> PreparedColumns:
        return PreparedColumns(self.columns, self.notation, steps, layout, **options)

    def _chosen_rows(self, choices: tuple[views.RowChoice, ...]) -> np.ndarray | None:
        """A mask of the rows that are left by some calls of `take` and `split`, in their order."""
        kept = None
        for choice in choices:
            layout = choice.among.layout or Group((), ())
            kept = self._prepared(choice.among, layout, rows=kept).kept
            everything = np.ones(self.offsets[-1], bool) if kept is None else kept
            kept = row_choices.chosen_rows(choice, everything, self.ids, self.offsets)
        return kept

    def _project(self, preparation: Preparation, row: Type) -> Projection:
        layout = preparation.layout or _fitted(self._whole_layout(preparation), row)
        rows = self._chosen_rows(preparation.row_choices)
        prepared = self._prepared(preparation, layout, rows=rows)
        offsets = self.offsets
        if prepared.kept is not None:
            offsets = np.searchsorted(np.flatnonzero(prepared.kept), offsets)
        columns = [Sliced(array, offsets[:-1], offsets[1:]) for array in prepared.convert(row)]
        if not columns:
            raise DataError(f"The type {row} has no place for any column.")
        member = StructType(TensorType(c.data.dtype, (None, *c.data.shape[1:])) for c in columns)
        clients = Clients(self.ids, Records(len(self.ids), columns))
        return Projection(FederatedType(member, CLIENTS), clients, prepared.kept)

    def _whole_layout(self, preparation: Preparation) -> Layout:
        """The layout to use if none is selected: all the columns, then derived ones and masks."""
        added = [derivation.name for derivation in preparation.derivations]
        added += [padding.mask for padding in preparation.paddings if padding.mask]
        if not added:
            return _with_field_names(self.layout)
        own = self.layout if isinstance(self.layout, Group) else Group((None,), (self.layout,))
        names = added if all(own.names) else [None] * len(added)
        return _with_field_names(Group((*own.names, *names), (*own.children, *map(Single, added))))


def _with_field_names(layout: Layout) -> Layout:
    if not isinstance(layout, Group):
        return layout
    fields = iter(field_names([name for name in layout.names if name is not None]))
    names = tuple(None if name is None else next(fields) for name in layout.names)
    return Group(names, tuple(map(_with_field_names, layout.children)))


def _fitted(layout: Layout, row: Type) -> Layout:
    """The part of a whole layout that a type asks for. A named struct takes what it names."""
    if not isinstance(layout, Group) or None in layout.names:
        return layout
    if isinstance(row, StructType) and row.is_named:
        children = dict(zip(map(str, layout.names), layout.children, strict=True))
        return Group(
            row.names, tuple(children[find_column(children, name)] for name in row.positions)
        )
    is_lone_column = len(layout.children) == 1 and isinstance(layout.children[0], Single)
    return layout.children[0] if is_lone_column and isinstance(row, TensorType) else layout


@attrs.frozen(eq=False, slots=False)
class Projection:
    """A table's prepared rows in the dtypes that a computation needs, which executors can cache.

    Attributes:
        kept: A mask of the table's rows that it has, unless it has all.
    """

    type_signature: Type
    clients: Clients
    kept: np.ndarray | None = None
    _shares: dict[int, list[tuple[slice, Value]]] = attrs.field(init=False, factory=dict)

    @cached_property
    def row_counts(self) -> np.ndarray:
        first = self.clients.records.columns[0]
        assert isinstance(first, Sliced)
        return first.lengths

    @property
    def is_ragged(self) -> bool:
        """Whether its rows must be padded before they can be sent anywhere."""
        return any(
            isinstance(getattr(x, "data", None), Ragged) for x in self.clients.records.columns
        )

    @property
    def size(self) -> int:
        columns = self.clients.records.columns
        return sum(column.data.nbytes for column in columns if isinstance(column, Sliced))

    @property
    def digest(self) -> str:
        if not self.is_ragged:
            return self.shares(1)[0][1].digest
        tables: Iterable[Any] = (
            getattr(column, "data", None) for column in self.clients.records.columns
        )
        parts = (
            (x.entries(), x.lengths, x.filler) if isinstance(x, Ragged) else (x,) for x in tables
        )
        return digest_of(self.clients.ids, self.row_counts, *itertools.chain(*parts))

    def shares(self, count: int) -> list[tuple[slice, Value]]:
        """Splits the clients among `count` executors. Shares are cached, so each is hashed once."""
        if count not in self._shares:
            cuts = [slice(0, len(self.clients))]
            if count > 1:
                cuts = arrays.balanced_cuts(self.row_counts + 1, count)
            self._shares[count] = [
                (cut, Value(self.type_signature, [self.clients.take(cut)])) for cut in cuts
            ]
        return self._shares[count]
