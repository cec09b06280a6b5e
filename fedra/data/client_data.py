"""`ClientData`: the rows of several clients, in the driver's memory."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from fedra.data import views
from fedra.data.arrangement import member_type, row_type
from fedra.data.site_functions.dataset_views import ResidentView
from fedra.data.tables import files, tabulation
from fedra.data.tables.table import Table
from fedra.data.viewable import Viewable
from fedra.data.views import View
from fedra.errors import DataError, TypeCheckError
from fedra.paths import FilePath
from fedra.types import CLIENTS, FederatedType, Type
from fedra.values.clients import readable_id
from fedra.values.reading import to_python_list


class ClientData(Viewable):
    """A dataset of several clients, each with a stable id. Pass it for a `{T}@CLIENTS` parameter.

    The data is copied once, here. Views share that copy, and workers keep their part of it between
    calls.

    Args:
        clients: For each client, an array of rows, or a tuple or dict of arrays with the same
            number of rows. A mapping gives the ids, all integers or all strings; otherwise
            clients are numbered from 0.
    """

    def __init__(self, clients: Iterable[Any] | Mapping[int, Any] | Mapping[str, Any]) -> None:
        by_id: Mapping[Any, Any] = (
            clients if isinstance(clients, Mapping) else dict(enumerate(clients))
        )
        self._set_table(tabulation.table_of_clients(list(by_id), list(by_id.values())))

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any], *, client_column: str) -> Self:
        """One client for each value of `client_column`, from arrays or a pandas DataFrame."""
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

    @property
    def type_signature(self) -> FederatedType:
        """The type that the data has when none is declared."""
        row = self._table.row_type(self._view.preparation)
        return FederatedType(member_type(row, self._view.arrangement), CLIENTS)

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Any]:
        """A copy of each client's value, as a computation would see it."""
        member = self.type_signature.member
        return to_python_list(member, self._bind(member, "The data").resolve().records)

    def __repr__(self) -> str:
        return f"<ClientData of {len(self)} clients>"

    @classmethod
    def _of(cls, table: Table) -> Self:
        data = cls.__new__(cls)
        data._set_table(table)
        return data

    def _set_table(self, table: Table) -> None:
        self._table = table
        self._view = View()
        self._positions = np.arange(len(table.ids))

    def _bind(self, member: Type, where: str) -> ResidentView:
        row = row_type(member, self._view.arrangement, where)
        try:
            base = self._table.project(self._view.preparation, row)
        except TypeCheckError as error:
            message = f"{where} should be {member} at each client. {error.message}"
            raise TypeCheckError(message, detail=error.detail) from None
        return ResidentView(base, self._positions, self._view.arrangement, member)

    def _chosen(self, choice: views.Choice) -> Self:
        data = copy.copy(self)
        data._positions = self._table.choose(self._positions, choice)
        if isinstance(choice, views.Sample) and len(data) < choice.count:
            raise DataError(f"Cannot sample {choice.count} clients from {len(self)}.")
        if isinstance(choice, views.Subset) and len(data) < len(choice.ids):
            absent = np.flatnonzero(self._table.locate(self._positions, choice) < 0)
            raise DataError(f"There is no client with the id {choice.ids[absent[0]]!r}.")
        return data
