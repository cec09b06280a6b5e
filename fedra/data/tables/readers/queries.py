"""Runs a site's query over its files, in a DuckDB that can reach nothing but their columns."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fedra.data.tables import column_types, date_cells
from fedra.data.tables.cells import Cells
from fedra.data.tables.chunks import CellPattern, cells_in
from fedra.data.tables.headings import fold
from fedra.data.tables.notation import Notation
from fedra.data.tables.readers import typed_files
from fedra.errors import DataError, FedraError

# With one thread, a join gives its rows in the same order each time.
_SETTINGS = {"enable_external_access": False, "threads": 1}
_LIKE_A_CODE = CellPattern(r"\d+e\d+")
_WITHOUT_LAST_ZEROS = re.compile(rb"\0(-?\d*\.\d*[1-9])0+(?=\0)")
_FROM_NUMBER = {
    "date": "DATE '1970-01-01' + {}::INTEGER",
    "datetime": "make_timestamp({})",
    "time": "make_timestamp({})::TIME",
}


def tables_in(query: str, known: Collection[str]) -> list[str]:
    """Those of some folded names that a query reads from, as it spells them."""
    with typed_files.connected("Running a query", "The query fails.", _SETTINGS) as connection:
        (tree,) = connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [query]).fetchone()
    named = {}

    def note(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("type") == "BASE_TABLE" and fold(node["table_name"]) in known:
            named[fold(node["table_name"])] = node["table_name"]
        return node

    if (parsed := json.loads(tree, object_hook=note))["error"]:
        raise DataError("The query is not a valid SELECT.", detail=parsed["error_message"])
    return list(named.values())


def result_of(
    query: str, tables: Mapping[str, Mapping[str, Any]], notation: Notation
) -> dict[str, Any]:
    with typed_files.connected("Running a query", "The query fails.", _SETTINGS) as connection:
        connection.execute("SET TimeZone = 'UTC'")  # A row's day must not depend on the machine.
        for number, (name, columns) in enumerate(tables.items()):
            _add_view(connection, f"cells of table {number}", name, columns, notation)
        result = connection.sql(query)
        if len(set(map(str.casefold, result.columns))) < len(result.columns):
            raise DataError("The query gives two columns the same name. Rename one with AS.")
        return typed_files.columns_of(result)


def _add_view(
    connection: Any, storage: str, table: str, columns: Mapping[str, Any], notation: Notation
) -> None:
    """Gives each column the type that it looks like. If that fails, only a use of it does."""
    held = {"row": np.zeros(len(next(iter(columns.values()))), bool)}
    expressions = []
    for number, (name, column) in enumerate(columns.items()):
        try:
            held[f"v{number}"], template = _typed(name, column, notation)
            held[f"m{number}"] = np.array(column_types.missing_rows(column))
            value = f"CASE WHEN NOT m{number} THEN {template.format(f'v{number}')} END"
        except FedraError as error:
            value = "error('{}')::VARCHAR".format(error.message.replace("'", "''"))
        expressions.append(f"{value} AS {_quoted(name)}")
    connection.register(storage, held)
    connection.execute(
        f"CREATE VIEW {_quoted(table)} AS SELECT {', '.join(expressions)} FROM {_quoted(storage)}"
    )


def _typed(name: str, column: Any, notation: Notation) -> tuple[np.ndarray, str]:
    """An array that DuckDB can scan, and the SQL that turns an entry into the column's value."""
    if column.ndim != 1:
        raise DataError(f"Column {name!r} has lists, which a query cannot take. Leave it out.")
    kind = column_types.kind_of(column)
    if kind in date_cells.KINDS:
        return column_types.as_cells(column, notation).read(name, kind), _FROM_NUMBER[kind]
    if isinstance(column, Cells) and kind == "bool":
        return column.read(name, "int64"), "{}::BOOLEAN"
    if isinstance(column, Cells) and kind == "float64" and column.has(_LIKE_A_CODE):
        column = column.declared_as_text()
    values = np.ma.getdata(column_types.as_array(name, column))
    if isinstance(column, Cells) and column.kind == "float64" and not column.declared:
        _require_one_spelling(name, column)
    if values.dtype.hasobject:
        texts = np.where(column_types.missing_rows(column), b"", values)
        return column_types.each_distinct(
            lambda x: x.decode(errors="replace"), texts
        ), "{}::VARCHAR"
    return values, "{}"


def _require_one_spelling(name: str, column: Cells) -> None:
    """Refuses to merge codes such as 250.1 and 250.10, which only their text tells apart."""
    chunks = [chunk for run in column.runs for chunk in run.with_points().chunks]
    padded = {found for chunk in chunks for found in _WITHOUT_LAST_ZEROS.findall(chunk)}
    if padded and any(not padded.isdisjoint(cells_in(chunk)) for chunk in chunks):
        raise DataError(
            f"Column {name!r} has values that differ as text but are equal as numbers, as 250.1 "
            "and 250.10 are. To say which is meant, declare it as str or as float64 (--type)."
        )


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))
