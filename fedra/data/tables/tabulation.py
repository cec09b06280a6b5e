"""Builds a table from each client's own arrays, or from whole columns, wherever those are."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedra.data.tables import torch_datasets
from fedra.data.tables.preparation import find_column, with_nans_missing
from fedra.data.tables.table import Table
from fedra.data.views import Group, Layout, Single
from fedra.errors import DataError
from fedra.types import TensorType, containers, dtypes, torch_tensors
from fedra.types.tensors import to_tensor
from fedra.values import arrays


def table_of_clients(ids: Sequence[int | str], clients: Sequence[Any]) -> Table:
    if not clients:
        raise DataError("There are no clients. Give at least one, so that the columns are known.")
    clients = list(map(with_named_columns, clients))
    layout = _layout_of(clients[0], "")
    id_column = _stored_ids(ids)
    per_client = []
    for id_, client in zip(ids, clients, strict=True):
        try:
            per_client.append(dict(_columns_of(client, layout)))
            _require_equal_lengths(per_client[-1])
        except DataError as error:
            raise error.at(client=id_) from None
    columns = {
        name: joined_column(name, [c[name] for c in per_client], ids) for name in per_client[0]
    }
    lengths = [len(next(iter(client.values()))) for client in per_client]
    return Table(id_column, arrays.offsets_of(lengths), columns, layout)


def table_of_columns(given: Mapping[str, Any], client_column: str | None, name: str) -> Table:
    """Splits rows into clients by one column, or else gives them all to a client called `name`."""
    columns = {key: with_nans_missing(_as_column(key, column)) for key, column in given.items()}
    _require_equal_lengths(columns)
    if client_column is None:
        ids, order = _stored_ids([name]), None
        lengths = np.array([len(next(iter(columns.values())))])
    else:
        owners = _owners(client_column, columns[find_column(columns, client_column)])
        ids, owner_of_row, lengths = np.unique(owners, return_inverse=True, return_counts=True)
        order = np.argsort(owner_of_row, kind="stable")
    stored = {key: stored_column(c if order is None else c[order]) for key, c in columns.items()}
    layout = Group(tuple(stored), tuple(map(Single, stored)))
    return Table(ids, arrays.offsets_of(lengths), stored, layout)


def with_named_columns(rows: Any) -> Any:
    """Turns a pandas DataFrame or a PyTorch `Dataset` into columns.

    A DataFrame in a tuple or dict stays a matrix.
    """
    if torch_datasets.is_dataset(rows):
        return torch_datasets.columns_of(rows)
    return {str(name): rows[name] for name in rows.columns} if hasattr(rows, "columns") else rows


def _is_struct(value: Any) -> bool:
    return not isinstance(value, list) and containers.fields_of(value) is not None


def _layout_of(client: Any, path: str) -> Layout:
    if not _is_struct(client):
        return Single(path or "0")
    fields = containers.fields_of(client) or []
    prefix = f"{path}." if path else ""
    children = (_layout_of(f, f"{prefix}{name or index}") for index, (name, f) in enumerate(fields))
    return Group(tuple(name for name, _ in fields), tuple(children))


def _columns_of(client: Any, layout: Layout) -> Iterator[tuple[str, np.ndarray]]:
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


def _as_column(name: str, rows: Any) -> np.ndarray:
    if hasattr(rows, "as_numpy_iterator"):
        raise DataError(
            "ClientData takes arrays of rows, not a tf.data.Dataset. Convert it, as with "
            "dataset.unbatch().batch(number_of_rows).get_single_element()."
        )
    try:
        column = np.asanyarray(torch_tensors.to_numpy(rows))
    except ValueError:
        raise DataError(
            f"The rows of column {name!r} differ in shape. Pad them; or, if this list is meant "
            "to hold several columns, use a tuple."
        ) from None
    if not column.ndim:
        raise DataError(
            f"Column {name!r} is a single value, not rows. For one value per client, "
            "pass a plain list instead of ClientData."
        )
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


def joined_column(name: str, parts: Sequence[np.ndarray], ids: Sequence[int | str]) -> np.ndarray:
    """Concatenates the parts of a column, in their common dtype. Errors name a part by its id."""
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


def stored_column(column: np.ndarray) -> np.ndarray:
    """A read-only copy of a column, which has a mask only if some value is missing."""
    data = arrays.snapshot(np.ma.getdata(column))
    if not np.ma.is_masked(column):
        return data
    return np.ma.MaskedArray(data, np.ma.getmaskarray(column).copy())


def _owners(name: str, column: np.ndarray) -> np.ndarray:
    """The id of each row's client, from the client column."""
    if np.ma.is_masked(column) or column.ndim != 1:
        raise DataError(f"The client column {name!r} must have one value in every row.")
    ids = np.ma.getdata(column)
    if ids.dtype.hasobject:
        return ids
    return to_tensor(ids, TensorType("int64", [None]), f"The client column {name!r}")


def _stored_ids(ids: Sequence[int | str]) -> np.ndarray:
    dtype = "str" if isinstance(ids[0], str) else "int64"
    return arrays.snapshot(to_tensor(list(ids), TensorType(dtype, [None]), "The list of ids"))
