"""Divides the clients in a list of files among readers, such as Ray's actors.

The driver works out each reader's share, and the reader then reads it.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedra.data.tables import sources, stacking, tabulation
from fedra.data.tables.cells import Cells
from fedra.data.tables.table import Table
from fedra.errors import DataError
from fedra.values import arrays
from fedra.values.clients import readable_id


@attrs.frozen
class FileShare:
    """A part of a file's clients, from the fraction `start` of them up to the fraction `stop`."""

    path: Path
    client_column: str | None
    start: Fraction
    stop: Fraction


def share_of(
    paths: Sequence[Path], client_column: str | None, reader: int, readers: int
) -> list[FileShare]:
    """One reader's part, of equal and consecutive parts. Two readers may split a file."""
    # These count in files, so 2.5 is halfway through the third.
    start = Fraction(reader * len(paths), readers)
    stop = Fraction((reader + 1) * len(paths), readers)
    shares = []
    for index in range(int(start), math.ceil(stop)):
        first, last = max(start - index, Fraction(0)), min(stop - index, Fraction(1))
        shares.append(FileShare(paths[index], client_column, first, last))
    return shares


def read_shares(shares: Sequence[FileShare]) -> Table:
    tables = list(map(_read, shares))
    first = tables[0]
    if len(tables) == 1:
        return first
    for share, table in zip(shares, tables, strict=True):
        if table.ids.dtype != first.ids.dtype:
            raise DataError(
                f"{share.path} and {shares[0].path} differ in their kind of id. "
                "Give all the files of a dataset the same."
            )
    return Table(
        arrays.concatenate([table.ids for table in tables]),
        arrays.offsets_of(np.concatenate([np.diff(table.offsets) for table in tables])),
        stacking.stacked([str(share.path) for share in shares], [t.columns for t in tables]),
        first.layout,
    )


def require_distinct(ids: Sequence[np.ndarray], dataset: str) -> None:
    """Checks that no client is in two places, given an array of the ids at each reader."""
    if len({own.dtype for own in ids}) > 1:
        raise DataError(f"Some files of {dataset!r} have numbers for ids, and others have text.")
    distinct, counts = np.unique(np.concatenate(ids), return_counts=True)
    if len(repeated := distinct[counts > 1]):
        raise DataError(
            f"The client {readable_id(repeated[0])!r} is in several files of {dataset!r}. Keep a "
            "client's rows in one file. Without a client_column, a file's name is its client's id."
        )


def _read(share: FileShare) -> Table:
    table = sources.read_table(share.path, share.client_column)
    start, stop = (int(bound * len(table.ids)) for bound in (share.start, share.stop))
    if stop - start == len(table.ids):
        return table
    offsets = table.offsets[start : stop + 1]
    # These are copies, so that the rest of the file does not stay in memory.
    columns = {
        name: _copied(column[offsets[0] : offsets[-1]]) for name, column in table.columns.items()
    }
    ids = arrays.snapshot(table.ids[start:stop])
    return Table(ids, offsets - offsets[0], columns, table.layout)


def _copied(column: Any) -> Any:
    return column.copied() if isinstance(column, Cells) else tabulation.stored_column(column)
