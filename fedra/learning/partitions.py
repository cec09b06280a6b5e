"""Splits a dataset on the driver into clients, for simulations. A seed gives a repeatable split.

`data` is an array of rows, or a tuple or dict of such arrays. Each row goes to exactly one client.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedra import ranges
from fedra.data.client_data import ClientData
from fedra.data.tables import stored_rows
from fedra.data.tables.lazy_table import LazyTable
from fedra.data.tables.ragged import Ragged
from fedra.data.tables.tabulation import with_named_columns
from fedra.errors import DataError
from fedra.types import containers

__all__ = ["by_column", "dirichlet", "iid", "label_shards"]

_MAX_DRAWS = 1000


def iid(data: Any, clients: int, *, seed: int = 0) -> ClientData:
    """Deals the rows out at random, as evenly as can be."""
    order = np.random.default_rng(seed).permutation(_row_count(data, clients))
    return _clients(data, np.array_split(order, clients))


def dirichlet(
    data: Any, clients: int, *, labels: Any, alpha: float, min_rows: int = 1, seed: int = 0
) -> ClientData:
    """Shares out each label's rows in proportions from a Dirichlet distribution.

    The smaller `alpha` is, the more the clients differ in their labels and their sizes. The
    proportions are drawn again until every client has `min_rows`.
    """
    ranges.POSITIVE.check("alpha", alpha)
    ranges.INDEX.check("min_rows", min_rows)
    generator = np.random.default_rng(seed)
    order, sizes = _by_label(labels, _row_count(data, clients, min_rows), generator)
    for _ in range(_MAX_DRAWS):
        shares = generator.dirichlet(np.full(clients, alpha), len(sizes))
        ends = np.rint(shares.cumsum(axis=1) * sizes[:, None]).astype(int)
        counts = np.diff(ends, axis=1, prepend=0)
        if counts.sum(axis=0).min() >= min_rows:
            owners = np.repeat(np.tile(np.arange(clients), len(sizes)), counts.ravel())
            grouped = order[np.argsort(owners, kind="stable")]
            parts = np.split(grouped, counts.sum(axis=0).cumsum()[:-1])
            return _clients(data, [generator.permutation(rows) for rows in parts])
    raise DataError(
        f"In {_MAX_DRAWS} draws, some client always had fewer than {min_rows} rows. "
        "Raise alpha, or lower min_rows or the number of clients."
    )


def label_shards(
    data: Any, clients: int, *, labels: Any, shards_per_client: int = 2, seed: int = 0
) -> ClientData:
    """Sorts the rows by label, cuts them into shards, and deals these (McMahan et al., 2017)."""
    ranges.COUNT.check("shards_per_client", shards_per_client)
    generator = np.random.default_rng(seed)
    order, _ = _by_label(labels, _row_count(data, clients, shards_per_client), generator)
    shards = np.array_split(order, clients * shards_per_client)
    hands = generator.permutation(len(shards)).reshape(clients, shards_per_client)
    parts = [np.concatenate([shards[shard] for shard in hand]) for hand in hands]
    return _clients(data, [generator.permutation(rows) for rows in parts])


def by_column(data: Any, column: Any) -> ClientData:
    """One client for each value in `column`, which is an array or names one of the data's.

    The values, integers or strings, become the clients' ids.
    """
    data = _as_arrays(data)
    if isinstance(column, str | int):
        try:
            column = (
                stored_rows.column_of(data, column) if stored_rows.is_table(data) else data[column]
            )
        except (KeyError, IndexError, TypeError):
            raise DataError(f"The data has no column {column!r}.") from None
    owners = _one_per_row(column, _row_count(data, 1), "column")
    ids, sizes = np.unique(owners, return_counts=True)
    parts = np.split(np.argsort(owners, kind="stable"), sizes.cumsum()[:-1])
    return _clients(data, parts, ids.tolist())


def _by_label(
    labels: Any, rows: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The rows sorted by label, with ties in random order, and how many each label has."""
    labels = _one_per_row(labels, rows, "labels")
    order = generator.permutation(rows)
    return order[np.argsort(labels[order], kind="stable")], np.unique(labels, return_counts=True)[1]


def _one_per_row(values: Any, rows: int, name: str) -> np.ndarray:
    array = np.asarray(values)
    if array.shape not in ((rows,), (rows, 1)):
        raise DataError(
            f"The {name} must have one value for each of the {rows} rows, "
            f"but the shape is {array.shape}."
        )
    return array.reshape(rows)


def _row_count(data: Any, clients: int, least_each: int = 1) -> int:
    ranges.COUNT.check("clients", clients)
    lengths = (
        {len(data)} if stored_rows.is_table(data) else set(map(len, _columns(_as_arrays(data))))
    )
    if len(lengths) != 1:
        raise DataError(
            f"The arrays must have the same number of rows, but have {sorted(lengths)}."
        )
    if (rows := lengths.pop()) < clients * least_each:
        raise DataError(f"{rows} rows are too few for {clients} clients with {least_each} each.")
    return rows


def _as_arrays(data: Any) -> Any:
    if stored_rows.is_table(data):
        return stored_rows.pinned(data)
    return _plain(with_named_columns(data))


def _plain(data: Any) -> Any:
    """Converts data to plain dicts and tuples of arrays. As in `ClientData`, a list holds rows."""
    if isinstance(data, Ragged):
        return data
    if isinstance(data, list) or (fields := containers.fields_of(data)) is None:
        try:
            return np.atleast_1d(np.asanyarray(data))
        except ValueError:
            try:
                return Ragged.of_rows("", data)
            except DataError:
                message = (
                    "The rows differ in more than their length. For several arrays, pass a tuple."
                )
                raise DataError(message) from None
    if all(name for name, _ in fields):
        return {name: _plain(field) for name, field in fields}
    return tuple(_plain(field) for _, field in fields)


def _columns(data: Any) -> list[Any]:
    if not isinstance(data, tuple | dict):
        return [data]
    return [column for part in containers.elements_of(data) for column in _columns(part)]


def _clients(data: Any, parts: Sequence[np.ndarray], ids: Sequence[Any] = ()) -> ClientData:
    data, rows_by_id = _as_arrays(data), dict(zip(ids or range(len(parts)), parts, strict=True))
    if stored_rows.is_stored(data):
        return ClientData._of(LazyTable.of_rows(stored_rows.pinned(data), rows_by_id))
    return ClientData({id_: stored_rows.rows_of(data, rows) for id_, rows in rows_by_id.items()})
