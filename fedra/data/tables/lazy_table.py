"""A table whose clients' rows are loaded when a call needs them, on the driver."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cachetools
import numpy as np

from fedra.attributes import cached_property
from fedra.data.tables import stored_rows, tabulation
from fedra.data.tables.population import Population
from fedra.data.tables.table import Table
from fedra.data.views import Layout, Preparation
from fedra.types import Type
from fedra.values import arrays
from fedra.values.clients import readable_id
from fedra.values.digests import digest_of

DEFAULT_CACHE_BYTES = 2**28
# While a wave of clients runs, its rows are in memory up to four times: as they were loaded,
# joined, converted and padded.
_WAVES_IN_CACHE = 4

Columns = Mapping[str, Any]


class LazyTable(Population):
    """Clients that `load` gives by their ids. The first client's columns stand for everyone's.

    Args:
        cache_bytes: A bound on the rows that are kept between calls.

    Attributes:
        split_digest: For clients that share out some stored rows, a digest of who has which.
    """

    def __init__(
        self,
        ids: Sequence[int | str],
        load: Callable[[Any], Any],
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> None:
        self.ids = tabulation.stored_ids(ids)
        self.split_digest = ""
        self._load = load
        self._cache = cachetools.LRUCache[int, Columns](cache_bytes, _bytes_in)
        self._layout: Layout | None = None
        # A user's function need not be safe to call from several threads.
        self._lock = threading.RLock()

    @classmethod
    def of_rows(
        cls, data: Any, rows_by_id: Mapping[Any, np.ndarray], *, is_nan_missing: bool = False
    ) -> "LazyTable":
        """Clients that each have some rows of `data`, which is from `stored_rows.pinned`."""

        def load(id_: Any) -> Any:
            rows = stored_rows.rows_of(data, rows_by_id[id_])
            return tabulation.with_nans_as_gaps(rows) if is_nan_missing else rows

        table, shares = cls(list(rows_by_id), load), list(rows_by_id.values())
        table.split_digest = digest_of(np.array(list(map(len, shares))), np.concatenate(shares))
        return table

    @property
    def schema(self) -> dict[str, str]:
        return self._first.schema

    def row_type(self, preparation: Preparation) -> Type:
        return self._first.row_type(preparation)

    def take(self, positions: np.ndarray) -> Table:
        """A table with the rows of some clients."""
        if not len(positions):
            return self._first.take(positions)
        ids = list(map(readable_id, self.ids[positions]))
        columns = list(map(self._columns_at, positions.tolist()))
        assert self._layout is not None
        return tabulation.joined_table(ids, columns, self._layout, may_be_ragged=True)

    def count_in_wave(self, positions: np.ndarray) -> int:
        """How many of the first of some clients to run at once. It follows from their sizes."""
        room = self._cache.maxsize / _WAVES_IN_CACHE
        for count, position in enumerate(positions.tolist()):
            room -= _bytes_in(self._columns_at(position))
            if room < 0:
                return max(count, 1)
        return len(positions)

    @cached_property
    def _first(self) -> Table:
        return self.take(np.zeros(1, np.int64))

    def _columns_at(self, position: int) -> Columns:
        with self._lock:
            if position and self._layout is None:
                self._columns_at(0)
            if position in self._cache:
                return self._cache[position]
            id_ = readable_id(self.ids[position])
            try:
                client = tabulation.with_named_columns(self._load(id_))
            except Exception as error:
                error.add_note(f"The rows of the client {id_!r} were being loaded.")
                raise
            self._layout = self._layout or tabulation.layout_of(client)
            given = tabulation.columns_of_client(id_, client, self._layout)
            if position and not any(map(len, given.values())):  # Empty lists have no shape.
                given = {name: column[:0] for name, column in self._columns_at(0).items()}
            # The function may use the same buffer for the next client.
            columns = {name: _unchanging(column) for name, column in given.items()}
            if _bytes_in(columns) <= self._cache.maxsize:
                self._cache[position] = columns
            return columns


def _unchanging(column: Any) -> Any:
    is_writeable = isinstance(column, np.ndarray) and column.flags.writeable
    return tabulation.stored_column(column) if is_writeable else column


def _bytes_in(columns: Columns) -> int:
    sizes = (
        x.nbytes if not x.dtype.hasobject else arrays.size_of(np.ma.getdata(x))
        for x in columns.values()
    )
    return sum(size + 2**8 for size in sizes)  # Even an empty array takes some memory.
