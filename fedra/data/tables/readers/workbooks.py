"""Reads a sheet of an Excel or OpenDocument workbook into columns, where the file is."""

import contextlib
import datetime
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedra import extras
from fedra.data.tables.cells import Cells
from fedra.data.tables.headings import matching_columns
from fedra.data.tables.readers import grids, rows
from fedra.data.tables.readers.options import ReadOptions
from fedra.errors import DataError


def sheet_names(path: Path) -> list[str]:
    with _opened(path) as workbook:
        return list(workbook.sheet_names)


def read_sheet(path: Path, options: ReadOptions) -> dict[str, Cells]:
    """The sheet that `options.table` names, or else the only one that has anything in it."""
    with _opened(path) as workbook:
        names = workbook.sheet_names
        if options.table is not None:
            names = matching_columns(names, options.table)
        sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        filled = [sheet for sheet in sheets if sheet.height]
        if len(filled) != 1:
            raise DataError(
                f"It has {'several sheets' if filled else 'no such sheet'} with rows. Name one "
                "with table= (--table), or combine them with a query.",
                detail=f"Its sheets are {workbook.sheet_names}.",
            )
        (sheet,) = filled
        # The rows start at the top of the sheet, and each at the first column that is used.
        grid = (list(map(_text_of, row)) for row in sheet.iter_rows(preserve_errors=True))
        lines = itertools.islice(enumerate(grid, 1), options.skip_rows, None)
        return grids.columns_of(lines, options, f"{path}, sheet {sheet.name!r}")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    calamine = extras.require("python_calamine", extra="tables", purpose="Reading a workbook")
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            yield workbook
    except calamine.CalamineError as error:
        raise DataError(
            "It is not an intact workbook, or it has a password. Save it again, or save it as CSV.",
            detail=str(error),
        ) from None


def _text_of(cell: Any) -> str:
    """A workbook holds every number as a float. An error, such as #DIV/0!, stays as its text."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return rows.text_of(cell.date())
    return rows.text_of(getattr(cell, "value", cell))
