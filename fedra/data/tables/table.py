"""The tables behind views: the rows of all of a dataset's clients, in one array for each column.

A table is in a worker for held data, and in the driver for `ClientData`.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping

import attrs
import cachetools
import numpy as np

from fedra.attributes import cached_property
from fedra.data import seeds, views
from fedra.data.tables.preparation import PreparedColumns, find_column
from fedra.data.views import Choice, Group, Layout, Preparation, Single
from fedra.errors import DataError
from fedra.types import CLIENTS, FederatedType, StructType, TensorType, Type
from fedra.values import arrays
from fedra.values.clients import Clients, readable_id
from fedra.values.columns import Records, Sliced
from fedra.values.value import Value

_PROJECTIONS_KEPT = 8


@attrs.frozen(eq=False, slots=False)
class Table:
    """The columns of a dataset, with each client's rows next to each other.

    Client `i` has the id `ids[i]` and the rows `offsets[i]:offsets[i + 1]`. Columns are read-only.
    Text is held as bytes objects, and missing values are masked.
    """

    ids: np.ndarray
    offsets: np.ndarray
    columns: Mapping[str, np.ndarray]
    layout: Layout
    _projections: cachetools.LRUCache[tuple[Preparation, Type], Projection] = attrs.field(
        init=False, factory=lambda: cachetools.LRUCache(_PROJECTIONS_KEPT)
    )
    _lock: threading.Lock = attrs.field(init=False, factory=threading.Lock)

    @property
    def column_types(self) -> dict[str, TensorType]:
        """The type of one entry of each column."""
        return {
            name: TensorType(column.dtype, column.shape[1:])
            for name, column in self.columns.items()
        }

    def row_type(self, preparation: Preparation) -> Type:
        """The type of one prepared row.

        No row is looked at, because an error caused by one could tell a driver what it holds.
        """
        layout = preparation.layout or self.layout
        return PreparedColumns(self.columns, preparation, layout, no_rows=True).row_type()

    def project(self, preparation: Preparation, row: Type) -> Projection:
        """The prepared rows, converted to a type. Asking again gives the same object."""
        with self._lock:
            if (preparation, row) not in self._projections:
                self._projections[preparation, row] = self._project(preparation, row)
            return self._projections[preparation, row]

    def choose(self, positions: np.ndarray, choice: Choice) -> np.ndarray:
        """The clients among `positions` that a choice keeps. They may be fewer than it asks."""
        match choice:
            case views.Sample():
                if choice.count >= len(positions):
                    return positions
                lowest = np.argpartition(self.draws(positions, choice.seed), choice.count)
                return positions[np.sort(lowest[: choice.count])]
            case views.PoissonSample():
                if choice.is_secret:
                    draws = seeds.secret_draws(len(self.ids), choice.seed)[positions]
                else:
                    draws = self.draws(positions, choice.seed)
                uniform = (draws >> np.uint64(11)) * 2.0**-53  # A float64 holds 53 bits exactly.
                return positions[uniform < choice.rate]
        found = self.locate(positions, choice)
        return found[found >= 0]

    def draws(self, positions: np.ndarray, seed: int) -> np.ndarray:
        """A random number for each client at `positions`, made from its id and the seed."""
        return seeds.mix(self._keys[positions], seed)

    def locate(self, positions: np.ndarray, subset: views.Subset) -> np.ndarray:
        """The position of each id of a subset, or -1 if it is not among `positions`."""
        found = np.array([self._positions.get(id_, -1) for id_ in subset.ids], np.int64)
        if len(positions) == len(self.ids):
            return found
        return np.where(np.isin(found, positions), found, -1)

    @cached_property
    def _keys(self) -> np.ndarray:
        return seeds.keys_of(self.ids)

    @cached_property
    def _positions(self) -> dict[int | str, int]:
        return {readable_id(id_): position for position, id_ in enumerate(self.ids)}

    def _project(self, preparation: Preparation, row: Type) -> Projection:
        layout = preparation.layout or self._layout_for(row)
        prepared = PreparedColumns(self.columns, preparation, layout)
        offsets = self.offsets
        if prepared.kept is not None:
            offsets = arrays.offsets_of(prepared.kept)[offsets]
        columns = [Sliced(array, offsets[:-1], offsets[1:]) for array in prepared.convert(row)]
        if not columns:
            raise DataError(f"The type {row} has no place for any column.")
        member = StructType(TensorType(c.data.dtype, (None, *c.data.shape[1:])) for c in columns)
        clients = Clients(self.ids, Records(len(self.ids), columns))
        return Projection(FederatedType(member, CLIENTS), clients)

    def _layout_for(self, row: Type) -> Layout:
        """The layout to use if none is selected. A named struct takes the columns it names."""
        layout = self.layout
        if not isinstance(layout, Group) or None in layout.names:
            return layout
        if isinstance(row, StructType) and row.is_named:
            children = dict(zip(map(str, layout.names), layout.children, strict=True))
            named = tuple(children[find_column(children, name)] for name in row.positions)
            return Group(row.names, named)
        is_lone_column = len(layout.children) == 1 and isinstance(layout.children[0], Single)
        return layout.children[0] if is_lone_column and isinstance(row, TensorType) else layout


@attrs.frozen(eq=False, slots=False)
class Projection:
    """A table's prepared rows in the dtypes that a computation needs, which executors can cache."""

    type_signature: Type
    clients: Clients
    _shares: dict[int, list[tuple[slice, Value]]] = attrs.field(init=False, factory=dict)

    @cached_property
    def row_counts(self) -> np.ndarray:
        first = self.clients.records.columns[0]
        assert isinstance(first, Sliced)
        return first.lengths

    @property
    def size(self) -> int:
        columns = self.clients.records.columns
        return sum(column.data.nbytes for column in columns if isinstance(column, Sliced))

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
