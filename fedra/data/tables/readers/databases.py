"""Reads a table, or the result of the site's own query, from SQLite or PostgreSQL.

The connection is read-only, and is closed before the worker serves any driver.
"""

import contextlib
import re
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedra import extras
from fedra.data.tables.cells import Cells
from fedra.data.tables.headings import matching_columns
from fedra.data.tables.readers import rows
from fedra.data.tables.readers.options import ReadOptions
from fedra.errors import DataError

_URL = re.compile(r"postgres(?:ql)?://")
_DEFAULTS = {"connect_timeout": 30, "client_encoding": "utf8"}
_ROWS_FETCHED_AT_ONCE = 10_000
_SQLITE_TABLES = """
    SELECT name FROM sqlite_master
    WHERE type IN ('table', 'view') AND substr(name, 1, 7) != 'sqlite_'
"""
_POSTGRESQL_TABLES = """
    SELECT oid::regclass::text, relname FROM pg_class
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition
    AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema')
"""


def is_url(location: object) -> bool:
    return isinstance(location, str) and bool(_URL.match(location))


def without_secrets(url: str) -> str:
    """A database's URL without its user, password and parameters, for messages."""
    return "postgresql://" + _URL.sub("", url).rpartition("@")[2].partition("?")[0]


def read_sqlite(path: Path, options: ReadOptions) -> dict[str, Cells]:
    try:
        connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
        with contextlib.closing(connection):
            query = options.query
            if query is None:
                names = [name for (name,) in connection.execute(_SQLITE_TABLES)]
                quoted = _chosen_table(names, options.table).replace('"', '""')
                query = f'SELECT * FROM "{quoted}"'
            return _columns_of(connection.execute(query), options)
    except sqlite3.Error as error:
        message = "SQLite cannot open it, or cannot run the query."
        raise DataError(message, detail=str(error)) from None


def read_postgresql(url: str, options: ReadOptions) -> dict[str, Cells]:
    psycopg = extras.require("psycopg", extra="postgresql", purpose="Reading from PostgreSQL")
    try:
        parameters = _DEFAULTS | psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.Error:  # Its message would quote the password.
        raise DataError("Write its URL as postgresql://USER@HOST:PORT/DATABASE.") from None
    try:
        with psycopg.connect(**parameters) as connection:
            connection.read_only = True
            query = options.query
            if query is None:
                # The server quotes these names, and adds the schema where one is needed.
                quoted = dict(connection.execute(_POSTGRESQL_TABLES).fetchall())
                named = [own for own, plain in quoted.items() if plain == options.table]
                table = named[0] if len(named) == 1 else _chosen_table(list(quoted), options.table)
                query = f"SELECT * FROM {table}"
            with connection.cursor("rows") as cursor:  # With a name, it fetches rows in batches.
                cursor.itersize = _ROWS_FETCHED_AT_ONCE
                return _columns_of(cursor.execute(query), options)
    except psycopg.Error as error:
        message = "PostgreSQL cannot be reached, refuses the login, or cannot run the query."
        raise DataError(message, detail=str(error).strip()) from None


def _chosen_table(names: Sequence[str], wanted: str | None) -> str:
    fitting = names if wanted is None else matching_columns(names, wanted)
    if len(fitting) != 1:
        raise DataError(
            f"It has {'several tables' if fitting else 'no such table'}. Name one with table= "
            "(--table), or give a query.",
            detail=f"Its tables are {sorted(names)!r:.400}.",
        )
    return fitting[0]


def _columns_of(cursor: Any, options: ReadOptions) -> dict[str, Cells]:
    if not cursor.description:
        raise DataError("The query gives no columns. Write a SELECT.")
    header = [column[0] for column in cursor.description]
    return rows.columns_of(header, (list(map(rows.text_of, row)) for row in cursor), options)
