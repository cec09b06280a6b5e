"""Puts the rows of several files below one another, on the machine that reads them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedra.data.tables import decimal_marks, tabulation
from fedra.data.tables.cells import Cells
from fedra.data.tables.column_types import as_cells, is_text, missing_rows
from fedra.data.tables.headings import find_column, fold
from fedra.data.tables.notation import Notation
from fedra.errors import DataError


def stacked(
    labels: Sequence[str], files: Sequence[Mapping[str, Any]], notation: Notation = Notation()
) -> dict[str, Any]:
    """The columns of all the files, matched by name. Errors call a file by its label."""
    for label, columns in zip(labels, files, strict=True):
        if different := set(map(fold, columns)) ^ set(map(fold, files[0])):
            raise DataError(
                f"{label} and {labels[0]} differ in their columns. Give all the files of a dataset "
                "the same, or bring them into one form with a query.",
                detail=f"Only one has {sorted(different)!r:.200}.",
            )
    if len(files) == 1:
        return dict(files[0])
    return {
        name: _column(name, labels, [each[find_column(each, name)] for each in files], notation)
        for name in files[0]
    }


def _column(name: str, labels: Sequence[str], parts: list[Any], notation: Notation) -> Any:
    # A file in which a column is empty throughout says nothing about its type.
    is_empty = [bool(missing_rows(part).all()) for part in parts]
    telling = [part for part, empty in zip(parts, is_empty, strict=True) if not empty] or parts
    has_cells = any(isinstance(part, Cells) for part in parts)
    if all(part.ndim == 1 for part in parts) and (has_cells or len(set(map(is_text, telling))) > 1):
        return decimal_marks.joined([as_cells(part, notation) for part in parts])
    if has_cells:
        raise DataError(f"Column {name!r} has lists in only some of the files.")
    if any(is_empty) and not all(is_empty):
        model = np.ma.getdata(telling[0])[:1]
        parts = [
            np.ma.MaskedArray(model.repeat(len(part), axis=0), True) if empty else part
            for part, empty in zip(parts, is_empty, strict=True)
        ]
    try:
        return tabulation.joined_column(name, parts, labels)
    except DataError as error:
        raise DataError(f"Cannot join {error.client} to the other files. {error.message}") from None
