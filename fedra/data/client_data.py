"""`ClientData`: the rows of several clients, in the driver's memory."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from fedra import ranges
from fedra.data import views
from fedra.data.arrangement import row_type
from fedra.data.site_functions.dataset_views import LazyView, ResidentView
from fedra.data.tables import sources, stored_rows, tabulation
from fedra.data.tables.headings import find_column
from fedra.data.tables.lazy_table import DEFAULT_CACHE_BYTES, LazyTable
from fedra.data.tables.readers.options import ReadOptions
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
        path: FilePath | Iterable[FilePath],
        *,
        client_column: str | None = None,
        delimiter: str | None = None,
        decimal: str = ".",
        skip_rows: int | None = None,
        encoding: str = "utf-8",
        missing: Iterable[str] = (),
        thousands: str | None = None,
        date_order: str | None = None,
        types: Mapping[str, str] | None = None,
        table: str | None = None,
        query: str | None = None,
    ) -> Self:
        """Reads CSV, a workbook, a database, Parquet, JSON Lines or NPZ, as a worker does.

        Args:
            path: A file, whose extension tells the format. Or a pattern or a list of files that
                are one dataset, or a URL that starts with `postgresql://`.
            client_column: Splits the rows into clients. Without it, they are one client.
            delimiter: For CSV, what separates fields, if that should not be worked out.
            decimal: "," if a number such as 1,234 has a decimal comma. 1,5 needs no option.
            skip_rows: How many lines come before the header, if that should not be worked out.
            encoding: For CSV, any that Python knows, such as "cp1252" or "utf-16".
            missing: Words such as "NA" that mean what an empty field does.
            thousands: The mark between thousands, if numbers have one: a comma, a point, a space
                or an apostrophe.
            date_order: "dmy" or "mdy", for dates such as 01/02/2020.
            types: For some columns, a type as for `declare`. A date or a time may have a format,
                as in "date(%d.%m.%y)".
            table: Which sheet of a workbook to read, or which table of a database.
            query: A SELECT that gives the dataset. A database runs it itself. Otherwise DuckDB
                does, with each file or sheet as a table of its name, and all of them as `data`.
        """
        options = ReadOptions(
            delimiter=delimiter,
            decimal=decimal,
            thousands=thousands,
            date_order=date_order,
            skip_rows=skip_rows,
            encoding=encoding,
            missing=(missing,) if isinstance(missing, str) else tuple(missing),
            table=table,
            query=query,
            types=dict(types or {}),
        )
        return cls._of(sources.read_table(path, client_column, options))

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

    def _schemas(self) -> dict[str, dict[str, str]]:
        return {"here": self._table.schema}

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
