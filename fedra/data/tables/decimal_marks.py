"""Says how far a decimal comma in one column bears on the others, where the table is.

Such evidence travels easily as doubt about 1.234, which only causes an error. It makes 1,234 a
fraction only within a file that has semicolons, since those are what stands in for a comma.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fedra.data.tables import number_cells
from fedra.data.tables.cells import Cells, Run
from fedra.data.tables.notation import Notation

Columns = dict[str, Any]


def notation_of_file(
    given: Notation, columns: Sequence[Sequence[bytes]], delimiter: str | None
) -> Notation:
    """What a site has said about a file, and what the chunks of its columns show."""
    if delimiter == ",":  # A cell such as "1,3" is then more likely a list than a number.
        return attrs.evolve(given, is_comma_separated=True)
    if not any(map(number_cells.is_written_with_commas, columns)):
        return given
    is_certain = delimiter == ";" and not any(map(number_cells.is_written_with_points, columns))
    return attrs.evolve(given, has_decimal_commas=is_certain, may_have_decimal_commas=True)


def joined(parts: Sequence[Cells]) -> Cells:
    """One column from several files, in which each file casts doubt on those separated like it."""
    column = Cells.joined(parts)
    doubted = {
        run.notation.is_comma_separated
        for run in column.runs
        if run.notation.may_have_decimal_commas or number_cells.has_decimal_commas(run.chunks)
    }
    return column.with_each_run(
        lambda run: _in_doubt(run) if run.notation.is_comma_separated in doubted else run
    )


def with_shared_doubt(tables: dict[str, Columns]) -> dict[str, Columns]:
    """The tables of one query, in which each casts doubt on all but comma-separated files."""
    if not any(run.notation.may_have_decimal_commas for run in _runs_in(tables)):
        return tables

    def doubted(column: Any) -> Any:
        if not isinstance(column, Cells):
            return column
        return column.with_each_run(
            lambda run: run if run.notation.is_comma_separated else _in_doubt(run)
        )

    return {
        table: {name: doubted(column) for name, column in columns.items()}
        for table, columns in tables.items()
    }


def notation_of_result(given: Notation, tables: Mapping[str, Columns]) -> Notation:
    """How to read the text that a query gives, which may come from any cell of its tables."""
    marks = (number_cells.doubtful_mark(run.chunks, run.notation) for run in _runs_in(tables))
    return attrs.evolve(given, may_have_decimal_commas="." in marks)


def _in_doubt(run: Run) -> Run:
    return attrs.evolve(run, notation=attrs.evolve(run.notation, may_have_decimal_commas=True))


def _runs_in(tables: Mapping[str, Columns]) -> list[Run]:
    columns = (column for table in tables.values() for column in table.values())
    return [run for column in columns if isinstance(column, Cells) for run in column.runs]
