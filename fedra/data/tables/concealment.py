"""Changes a table, at its worker, so that drivers see less of it."""

import zlib
from collections.abc import Collection
from typing import Any

import attrs
import blake3
import numpy as np

from fedra.data import seeds
from fedra.data.tables.cells import Cells
from fedra.data.tables.ragged import Ragged
from fedra.data.tables.table import Table
from fedra.data.views import Group, Single
from fedra.errors import DataError
from fedra.values.clients import readable_id


def without_columns(table: Table, hidden: Collection[str]) -> Table:
    """`hidden` has the table's own names. The other columns are shared, and not copied."""
    if not hidden:
        return table
    columns = {name: column for name, column in table.columns.items() if name not in hidden}
    if not columns:
        raise DataError("Every column of a dataset is hidden. Leave that dataset out instead.")
    layout = Group(tuple(columns), tuple(map(Single, columns)))
    return attrs.evolve(table, columns=columns, layout=layout)


def with_pseudonyms(table: Table, key: bytes) -> tuple[Table, dict[bytes, Any]]:
    """The table with a pseudonym for each client's id, and the ids by their pseudonyms.

    The clients come in the order of their pseudonyms, since that of their ids could give them away.
    """
    spelled = (str(readable_id(id_)).encode() for id_ in table.ids)
    names = np.array(
        [b"p" + blake3.blake3(x, key=key).hexdigest(10).encode() for x in spelled], "O"
    )
    order = np.argsort(names)
    renamed = attrs.evolve(table.take(order), ids=names[order])
    return renamed, dict(zip(names, table.ids, strict=True))


def with_rows_as_clients(table: Table) -> Table:
    count = int(table.offsets[-1])
    return attrs.evolve(table, ids=np.arange(count), offsets=np.arange(count + 1))


def row_hashes(table: Table) -> np.ndarray:
    """A `uint64` for each row that follows from its values, and not from where it stands."""
    hashes = np.zeros(table.offsets[-1], np.uint64)
    for name, column in table.columns.items():
        hashes += seeds.mix(_checksums(column), zlib.crc32(name.encode()))
    return seeds.mix(hashes, 0)


def _checksums(column: Any) -> np.ndarray:
    entries: Any
    if isinstance(column, Cells):  # A copy, so that the column does not remember its texts.
        entries = column[:].settled().parsed("", "str")[0]
    elif isinstance(column, Ragged):
        spans = zip(column.starts, column.starts + column.lengths, strict=True)
        entries = (column.values[start:stop].tobytes() for start, stop in spans)
    elif column.dtype.hasobject:
        entries = (repr(row).encode() for row in column.tolist())
    else:
        entries = map(np.ndarray.tobytes, np.ma.filled(column, 0)[:, None])
    return np.fromiter(map(zlib.crc32, entries), np.uint64, len(column))
