"""Builds a table from each client's own arrays, or from whole columns, wherever those are."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedra.data.tables import stored_rows, torch_datasets
from fedra.data.tables.cells import Cells
from fedra.data.tables.client_ids import owners_of_rows
from fedra.data.tables.column_types import with_nans_missing
from fedra.data.tables.headings import find_column
from fedra.data.tables.ragged import Ragged
from fedra.data.tables.table import Table
from fedra.data.views import Group, Layout, Single
from fedra.errors import DataError
from fedra.types import TensorType, containers, dtypes, torch_tensors
from fedra.types.tensors import to_tensor
from fedra.values import arrays
from fedra.values.clients import readable_id

_SHORT_ID = 40


def table_of_clients(ids: Sequence[int | str], clients: Sequence[Any]) -> Table:
    stored_ids(ids)
    clients = list(map(with_named_columns, clients))
    layout = layout_of(clients[0])
    columns = [columns_of_client(*pair, layout) for pair in zip(ids, clients, strict=True)]
    return joined_table(ids, columns, layout, may_be_ragged=_has_lists(clients[0]))


def columns_of_client(id_: int | str, client: Any, layout: Layout) -> dict[str, Any]:
    try:
        columns = dict(_columns_of(client, layout))
        _require_equal_lengths(columns)
    except DataError as error:
        raise error.at(client=id_) from None
    return columns


def joined_table(
    ids: Sequence[int | str],
    clients: Sequence[Mapping[str, Any]],
    layout: Layout,
    *,
    may_be_ragged: bool,
) -> Table:
    """A table from each client's columns.

    Args:
        may_be_ragged: Whether rows that are equally long at each client may differ between them.
    """
    columns = {
        name: joined_column(name, [own[name] for own in clients], ids, may_be_ragged=may_be_ragged)
        for name in clients[0]
    }
    lengths = [len(next(iter(client.values()))) for client in clients]
    return Table(stored_ids(ids), arrays.offsets_of(lengths), columns, layout)


def with_nans_as_gaps(given: Mapping[str, Any]) -> dict[str, Any]:
    """Columns as a table has them, in which NaN means that a value is missing."""
    return {key: with_nans_missing(_as_column(key, column)) for key, column in given.items()}


def rows_by_owner(client_column: str, column: Any) -> dict[int | str, np.ndarray]:
    """The positions of each client's rows, by its id, from the client column."""
    owners = owners_of_rows(client_column, with_nans_missing(_as_column(client_column, column)))
    ids, order, lengths = _grouped(owners)
    rows = np.split(order, lengths.cumsum()[:-1])
    return dict(zip(map(readable_id, ids), rows, strict=False))


def table_of_columns(given: Mapping[str, Any], client_column: str | None, name: str) -> Table:
    """Splits rows into clients by one column, or else gives them all to a client called `name`."""
    columns = with_nans_as_gaps(given)
    _require_equal_lengths(columns)
    order: np.ndarray | None
    if client_column is None:
        ids, order = stored_ids([name]), None
        lengths = np.array([len(next(iter(columns.values())))])
    else:
        own = find_column(columns, client_column)
        ids, order, lengths = _grouped(owners_of_rows(client_column, columns[own]))
        if (order[1:] > order[:-1]).all():
            order = None
    stored = {key: stored_column(c if order is None else c[order]) for key, c in columns.items()}
    if client_column is not None and ids.dtype.hasobject and isinstance(stored[own], Cells):
        stored[own] = stored[own].sharing(ids if lengths.max() == 1 else ids.repeat(lengths))
    layout = Group(tuple(stored), tuple(map(Single, stored)))
    return Table(ids, arrays.offsets_of(lengths), stored, layout)


def with_named_columns(rows: Any) -> Any:
    """Turns a DataFrame, an Arrow table, or a dataset of PyTorch or Hugging Face into columns.

    A DataFrame in a tuple or dict stays a matrix.
    """
    if stored_rows.is_table(rows):
        return stored_rows.rows_of(stored_rows.pinned(rows), np.arange(len(rows)))
    if torch_datasets.is_dataset(rows):
        return torch_datasets.columns_of(rows)
    return {str(name): rows[name] for name in rows.columns} if hasattr(rows, "columns") else rows


def _is_struct(value: Any) -> bool:
    return not isinstance(value, list | Ragged) and containers.fields_of(value) is not None


def _has_lists(client: Any) -> bool:
    """Whether a client's rows are given one by one, so that they need not be equally long."""
    if _is_struct(client):
        return any(map(_has_lists, containers.elements_of(client)))
    return isinstance(client, list) or getattr(client, "dtype", None) == np.dtype(object)


def layout_of(client: Any, path: str = "") -> Layout:
    if not _is_struct(client):
        return Single(path or "0")
    fields = containers.fields_of(client) or []
    prefix = f"{path}." if path else ""
    children = (layout_of(f, f"{prefix}{name or index}") for index, (name, f) in enumerate(fields))
    return Group(tuple(name for name, _ in fields), tuple(children))


def _columns_of(client: Any, layout: Layout) -> Iterator[tuple[str, Any]]:
    if isinstance(layout, Single):
        yield layout.column, _as_column(layout.column, client)
        return
    assert isinstance(layout, Group)
    given = containers.fields_of(client) or []
    fields = {name or index: field for index, (name, field) in enumerate(given)}
    keys = [name or index for index, name in enumerate(layout.names)]
    if fields.keys() != set(keys):
        raise DataError(f"The fields should be {keys}, as at the first client, not {list(fields)}.")
    for key, child in zip(keys, layout.children, strict=True):
        yield from _columns_of(fields[key], child)


def _as_column(name: str, rows: Any) -> Any:
    if isinstance(rows, Ragged | Cells):
        return rows
    if hasattr(rows, "as_numpy_iterator"):
        raise DataError(
            "ClientData takes arrays of rows, not a tf.data.Dataset. Convert it, as with "
            "dataset.unbatch().batch(number_of_rows).get_single_element()."
        )
    try:
        column = np.asanyarray(torch_tensors.to_numpy(rows))
    except ValueError:
        return Ragged.of_rows(name, rows)
    if not column.ndim:
        raise DataError(
            f"Column {name!r} is a single value, not rows. For one value per client, "
            "pass a plain list instead of ClientData."
        )
    if column.dtype.kind == "O" and type(next(np.asarray(column).flat, None)) in (np.ndarray, list):
        return _as_column(name, list(column))
    if column.dtype.kind == "M":
        rows = column = np.ma.MaskedArray(np.datetime_as_string(column, "auto"), np.isnat(column))
    elif column.dtype.kind == "O" and not isinstance(column, np.ma.MaskedArray):
        rows = column = _unboxed(column, rows)
    if column.dtype.kind not in "OSUT":
        if column.dtype != bool and not dtypes.is_numeric(column.dtype):
            raise DataError(f"Column {name!r} holds {column.dtype}. Convert it to numbers or text.")
        return column
    missing = np.ma.getmaskarray(column)
    text = np.where(missing, b"", np.asarray(rows, object)) if missing.any() else rows
    strings = to_tensor(np.asarray(text, object), TensorType("str", None), f"Column {name!r}")
    return np.ma.MaskedArray(strings, missing) if missing.any() else strings


def _unboxed(column: np.ndarray, rows: Any) -> np.ndarray:
    """Masks the gaps in a column of Python objects, and converts it if the rest are numbers."""
    is_gap = np.frompyfunc(lambda x: x is None or (isinstance(x, float) and np.isnan(x)), 1, 1)
    missing = np.asarray(rows.isna() if hasattr(rows, "isna") else is_gap(column), bool)
    if column.size and all(isinstance(x, numbers.Number | np.bool_) for x in column[~missing]):
        column = np.array(np.where(missing, False, column).tolist())
    return np.ma.MaskedArray(column, missing) if missing.any() else column


def _require_equal_lengths(columns: Mapping[str, np.ndarray]) -> None:
    lengths = {name: len(column) for name, column in columns.items()}
    if not lengths:
        raise DataError("There are no columns.")
    if len(set(lengths.values())) > 1:
        raise DataError(
            f"The columns must have the same number of rows, but have {lengths}. "
            "A list is one column's rows: for several columns or inputs, use a tuple."
        )


def joined_column(
    name: str, parts: Sequence[Any], ids: Sequence[int | str], *, may_be_ragged: bool = False
) -> Any:
    """Concatenates the parts of a column, in their common dtype. Errors name a part by its id."""
    widths = {part.shape[1:2] for part in parts if len(part)}
    if (None,) in widths or (may_be_ragged and len(widths) > 1 and () not in widths):
        ragged = [Ragged.of_column(name, part) for part in parts]
        values = joined_column(name, [part.entries() for part in ragged], ids)
        return Ragged.of_lengths(values, np.concatenate([part.lengths for part in ragged]))
    # A client without rows says nothing about the shape or dtype: `[]` is float64 to NumPy.
    filled = [(id_, part) for id_, part in zip(ids, parts, strict=True) if len(part)]
    first = filled[0][1] if filled else parts[0]
    for id_, part in filled:
        if part.shape[1:] != first.shape[1:] or part.dtype.hasobject != first.dtype.hasobject:
            found, wanted = (TensorType(p.dtype, p.shape[1:]) for p in (part, first))
            raise DataError(
                f"A row of column {name!r} is {found}, but {wanted} at other clients."
            ).at(client=id_)
    parts = [part for _, part in filled] or [first]
    dtype = np.result_type(*{part.dtype for part in parts})
    column = TensorType(dtype, None)
    converted = [
        part if part.dtype == dtype else to_tensor(np.ma.getdata(part), column, f"Column {name!r}")
        for part in parts
    ]
    joined = arrays.concatenate(converted)
    if any(isinstance(part, np.ma.MaskedArray) for part in parts):
        return np.ma.MaskedArray(joined, np.concatenate(list(map(np.ma.getmaskarray, parts))))
    return joined


def stored_column(column: Any) -> Any:
    """A read-only copy of a column, which has a mask only if some value is missing."""
    if isinstance(column, Cells):
        return column.settled()
    if isinstance(column, Ragged):
        return Ragged.of_lengths(arrays.snapshot(column.entries()), column.lengths)
    data = arrays.snapshot(np.ma.getdata(column))
    if not np.ma.is_masked(column):
        return data
    return np.ma.MaskedArray(data, np.ma.getmaskarray(column).copy())


def _grouped(owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct ids in order, the rows in the order of their ids, and each id's count."""
    keys = owners
    # NumPy sorts its own strings many times as fast as objects, but they cannot end in a NUL.
    if owners.dtype.hasobject and all(len(x) <= _SHORT_ID and x[-1:] != b"\0" for x in owners):
        keys = owners.astype(bytes)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = np.flatnonzero(np.concatenate([np.ones(len(keys[:1]), bool), keys[1:] != keys[:-1]]))
    return owners[order[starts]], order, np.diff(starts, append=len(keys))


def stored_ids(ids: Sequence[int | str]) -> np.ndarray:
    if not ids:
        raise DataError("There are no clients. Give at least one, so that the columns are known.")
    dtype = "str" if isinstance(ids[0], str) else "int64"
    return arrays.snapshot(to_tensor(list(ids), TensorType(dtype, [None]), "The list of ids"))
