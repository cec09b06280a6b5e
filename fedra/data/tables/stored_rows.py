"""Reads some rows of data that is too large to copy, on the driver.

That is an Arrow table, a Hugging Face dataset, or a container that has a read-only memory map.
Neither library is imported here: whoever has such an object has imported it.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fedra.data.tables.ragged import Ragged
from fedra.errors import DataError
from fedra.types import containers
from fedra.values import arrays


def is_stored(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return isinstance(data, np.memmap) and not data.flags.writeable
    if isinstance(data, tuple | dict):
        return any(map(is_stored, containers.elements_of(data)))
    return is_table(data)


def is_table(data: Any) -> bool:
    return _is_arrow(data) or _is_hugging_face(data)


def pinned(data: Any) -> Any:
    """The data, with a copy of each column that its owner could still change."""
    if _is_hugging_face(data):
        if data.format["type"] == "custom":
            raise DataError(
                "The dataset has a transform, which Fedra would not run. Apply it with the "
                "dataset's map(), or use ClientData.from_function."
            )
        return data.select_columns(data.format["columns"]).with_format("arrow")
    return _map_columns(lambda x: x if is_stored(x) else _copied(x), data)


def row_count(data: Any) -> int:
    """The number of rows of pinned data."""
    lengths: set[int] = set()
    _map_columns(lambda column: lengths.add(len(column)), data)
    if len(lengths) != 1:
        raise DataError(
            f"The columns must have the same number of rows, but have {sorted(lengths)}."
        )
    return lengths.pop()


def column_of(data: Any, name: Any) -> Any:
    """One whole column of pinned data."""
    if isinstance(data, tuple | dict):
        return data[name]
    if name not in data.column_names:
        raise KeyError(name)
    only = data.select([name]) if _is_arrow(data) else data.select_columns([name])
    return rows_of(only, np.arange(len(data)))[name]


def rows_of(data: Any, rows: np.ndarray) -> Any:
    """Some rows of pinned data, as NumPy columns. A run of rows is read without a copy."""
    is_run = len(rows) == 0 or bool((np.diff(rows) == 1).all())
    chosen = slice(int(rows[0]), int(rows[-1]) + 1) if is_run and len(rows) else slice(0)

    def read(part: Any) -> Any:
        if _is_hugging_face(part):
            return _columns_of(part[chosen if is_run else rows.tolist()])
        if _is_arrow(part):
            return _columns_of(part[chosen] if is_run else _taken(part, rows))
        if is_run:
            return part[chosen]
        return [part[row] for row in rows] if isinstance(part, list) else part[rows]

    return _map_columns(read, data)


def _is_arrow(data: Any) -> bool:
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(data, arrow.Table | arrow.RecordBatch)


def _is_hugging_face(data: Any) -> bool:
    return any(base.__module__ == "datasets.arrow_dataset" for base in type(data).__mro__)


def _copied(column: Any) -> Any:
    if isinstance(column, list | Ragged):
        return copy.deepcopy(column)
    return np.array(column, subok=True)


def _map_columns(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _map_columns(function, part) for name, part in data.items()}
    if isinstance(data, tuple):
        named = dict(containers.fields_of(data) or ())
        if None not in named:
            return _map_columns(function, named)
        return tuple(_map_columns(function, part) for part in data)
    return function(data)


def _taken(table: Any, rows: np.ndarray) -> Any:
    """Arrow's own `take` would first join all the chunks of each column, which copies them."""
    arrow = sys.modules["pyarrow"]
    batches = arrow.table(table).to_batches()
    offsets = arrays.offsets_of([len(batch) for batch in batches])
    order = np.argsort(rows, kind="stable")
    by_batch = np.split(rows[order], np.searchsorted(rows[order], offsets[1:-1]))
    parts = zip(batches, by_batch, offsets, strict=False)
    taken = [batch.take(own - first) for batch, own, first in parts if len(own)]
    return arrow.Table.from_batches(taken).take(np.argsort(order))


def _columns_of(table: Any) -> dict[str, Any]:
    flat = sys.modules["pyarrow"].table(table).flatten()
    pairs = zip(flat.column_names, flat.columns, strict=True)
    return {name: _to_numpy(name, column.combine_chunks()) for name, column in pairs}


def _to_numpy(name: str, column: Any) -> Any:
    arrow = sys.modules["pyarrow"]
    if hasattr(column, "to_numpy_ndarray"):
        return column.to_numpy_ndarray()
    column = getattr(column, "storage", column)
    if arrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if not hasattr(column, "value_lengths"):
        if column.null_count and not arrow.types.is_temporal(column.type):
            # Arrow would turn integers with gaps into floats, and lose the digits of large ones.
            is_missing = column.is_null().to_numpy(zero_copy_only=False)
            present = column.drop_null().to_numpy(zero_copy_only=False)
            filled = np.ma.masked_all(len(column), present.dtype)
            filled[~is_missing] = present
            return filled
        return column.to_numpy(zero_copy_only=False)
    if column.null_count:
        raise DataError(f"Column {name!r} lacks the list of some row. Use an empty list there.")
    values, lengths = _to_numpy(name, column.flatten()), column.value_lengths().to_numpy()
    if not isinstance(values, Ragged) and len(set(lengths.tolist())) == 1:
        return values.reshape(len(column), lengths[0], *values.shape[1:])
    if isinstance(values, Ragged | np.ma.MaskedArray) or values.dtype.hasobject:
        raise DataError(
            f"The lists in column {name!r} differ in length, so they must hold only numbers, or "
            "equally long lists of numbers. Leave that column out of the table."
        )
    return Ragged.of_lengths(values, lengths)
