"""`ClientData`: the rows of several clients, in the driver's memory."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from fedra import ranges
from fedra.data import views
from fedra.data.arrangement import row_type
from fedra.data.site_functions.dataset_views import LazyView, ResidentView
from fedra.data.tables import files, stored_rows, tabulation
from fedra.data.tables.lazy_table import DEFAULT_CACHE_BYTES, LazyTable
from fedra.data.tables.preparation import find_column
from fedra.data.tables.table import Table
from fedra.data.viewable import Viewable, distinct_ids
from fedra.data.views import View
from fedra.errors import DataError
from fedra.paths import FilePath
from fedra.types import Type
from fedra.values.clients import readable_id
from fedra.values.reading import to_python_list


class ClientData(Viewable):
    """A dataset of several clients, each with a stable id. Pass it for a `{T}@CLIENTS` parameter.

    The data is copied once, here. Views share that copy, and workers keep their part of it between
    calls. Arrow tables, Hugging Face datasets and read-only memory maps are not copied: each call
    reads the rows of its own clients.

    Args:
        clients: For each client, an array or list of rows, or a tuple or dict of those with the
            same number of rows. A mapping gives the ids, all integers or all strings; otherwise
            clients are numbered from 0.
    """

    def __init__(self, clients: Iterable[Any] | Mapping[int, Any] | Mapping[str, Any]) -> None:
        by_id: Mapping[Any, Any] = (
            clients if isinstance(clients, Mapping) else dict(enumerate(clients))
        )
        if any(map(stored_rows.is_stored, by_id.values())):
            pinned = {id_: stored_rows.pinned(rows) for id_, rows in by_id.items()}
            self._set_table(LazyTable(list(pinned), pinned.__getitem__))
        else:
            self._set_table(tabulation.table_of_clients(list(by_id), list(by_id.values())))

    @classmethod
    def from_function(
        cls,
        ids: Iterable[int] | Iterable[str],
        load: Callable[[Any], Any],
        *,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
    ) -> Self:
        """Clients whose rows are loaded when a call needs them, so they need not fit in memory.

        Args:
            load: Takes an id, and gives that client's rows as for `ClientData`, the same each time.
                The first client's columns tell the type of all.
            cache_bytes: How much to keep between calls. A call in this process needs about as much
                again, however many clients it has.
        """
        listed = list(distinct_ids(ids, "from_function"))
        if not callable(load):
            raise DataError(f"load must be a function of a client's id, not {load!r:.80}.")
        return cls._of(LazyTable(listed, load, int(ranges.COUNT.check("cache_bytes", cache_bytes))))

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any], *, client_column: str) -> Self:
        """One client for each value of `client_column`, from arrays, a DataFrame or a table."""
        if stored_rows.is_stored(columns):
            data = stored_rows.pinned(columns)
            stored_rows.row_count(data)
            name = find_column(dict.fromkeys(getattr(data, "column_names", data)), client_column)
            rows = tabulation.rows_by_owner(name, stored_rows.column_of(data, name))
            return cls._of(LazyTable.of_rows(data, rows, is_nan_missing=True))
        return cls._of(tabulation.table_of_columns(dict(columns), client_column, ""))

    @classmethod
    def from_file(
        cls,
        path: FilePath,
        *,
        client_column: str | None = None,
        delimiter: str | None = None,
        decimal: str = ".",
        skip_rows: int | None = None,
        encoding: str = "utf-8",
        missing: Iterable[str] = (),
    ) -> Self:
        """Reads CSV, Parquet, JSON Lines or NPZ, as `fedra worker --data` does.

        Args:
            path: The file. Its extension tells the format.
            client_column: Splits the rows into clients. Without it, the file is one client.
            delimiter: For CSV, what separates fields, if DuckDB should not work it out.
            decimal: For CSV, "," if numbers are written like 1,5.
            skip_rows: For CSV, how many lines come before the header, if DuckDB should not work
                it out.
            encoding: For CSV, any that Python knows, such as "cp1252" or "utf-16".
            missing: For CSV, words such as "NA" that mean what an empty field does.
        """
        words = (missing,) if isinstance(missing, str) else tuple(missing)
        csv = files.CsvOptions(delimiter, decimal, skip_rows, encoding, words)
        return cls._of(files.read_table(path, client_column, csv))

    @property
    def ids(self) -> list[int | str]:
        return [readable_id(id_) for id_ in self._table.ids[self._positions]]

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Any]:
        """A copy of each client's value, as a computation would see it."""
        if self._maps:
            return self._maps[-1]._values_of(self)
        member = self.type_signature.member
        view = self._bind_rows(member, "The data")
        parts = [view]
        if isinstance(view, LazyView):
            parts = [view.take(slice(at, at + 1)) for at in range(len(view))]
        return (x for part in parts for x in to_python_list(member, part.resolve().records))

    def __repr__(self) -> str:
        return f"<ClientData of {len(self)} clients>"

    @classmethod
    def _of(cls, table: Table | LazyTable) -> Self:
        data = cls.__new__(cls)
        data._set_table(table)
        return data

    def _set_table(self, table: Table | LazyTable) -> None:
        self._table = table
        self._view = View()
        self._positions = np.arange(len(table.ids))

    def _row_type(self) -> Type:
        return self._table.row_type(self._view.preparation)

    def _bind_rows(self, member: Type, where: str) -> ResidentView | LazyView:
        row = row_type(member, self._view.arrangement, where)
        table, positions = self._table, self._positions
        if isinstance(table, LazyTable):
            return LazyView(table, positions, self._view, row, member, where)
        if table.is_far_larger_than(positions):
            table, positions = table.take(positions), np.arange(len(positions))
        return ResidentView.of_table(table, positions, self._view, row, member, where)

    def _chosen(self, choice: views.Choice) -> Self:
        data = copy.copy(self)
        data._positions = self._table.choose(self._positions, choice)
        if isinstance(choice, views.Sample) and len(data) < choice.count:
            raise DataError(f"Cannot sample {choice.count} clients from {len(self)}.")
        if isinstance(choice, views.Subset) and len(data) < len(choice.ids):
            absent = np.flatnonzero(self._table.locate(self._positions, choice) < 0)
            raise DataError(f"There is no client with the id {choice.ids[absent[0]]!r}.")
        return data
