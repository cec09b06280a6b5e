"""Reads a dataset's files or database into a table, on the machine that has them."""

import collections
import contextlib
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from fedra.data.tables import (
    client_ids,
    column_types,
    decimal_marks,
    missing_numbers,
    stacking,
    tabulation,
)
from fedra.data.tables.headings import find_column, matching_columns
from fedra.data.tables.notation import Notation
from fedra.data.tables.readers import (
    csv_files,
    databases,
    queries,
    query_tables,
    typed_files,
    workbooks,
)
from fedra.data.tables.readers.options import ReadOptions
from fedra.data.tables.table import Table
from fedra.errors import DataError, FedraError
from fedra.paths import FilePath

Columns = dict[str, Any]
Reader = Callable[[Path, ReadOptions], Columns]


def _read_json_lines(path: Path, options: ReadOptions) -> Columns:
    # Ids from several files, or in a join, match one another only if they stay as they are written.
    ids = options.client_column if options.is_lone_file else None
    is_declared = ids is not None and matching_columns(options.types, ids)
    return typed_files.read_json_lines(path, None if is_declared else ids)


def _typed(read: Reader) -> Reader:
    def reader(path: Path, options: ReadOptions) -> Columns:
        columns = tabulation.with_nans_as_gaps(read(path, options))
        return {name: column_types.without_words(c, options.missing) for name, c in columns.items()}

    return reader


_READERS: dict[str, Reader] = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], csv_files.read_csv),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], workbooks.read_sheet),
    **dict.fromkeys([".sqlite", ".sqlite3", ".db"], databases.read_sqlite),
    ".parquet": _typed(lambda path, _: typed_files.read_parquet(path)),
    **dict.fromkeys([".jsonl", ".ndjson"], _typed(_read_json_lines)),
    ".npz": _typed(lambda path, _: typed_files.read_npz(path)),
}


def read_table(
    source: FilePath | Iterable[FilePath],
    client_column: str | None = None,
    options: ReadOptions | None = None,
    client: str | None = None,
    *,
    name: str = query_tables.ALL_FILES,
) -> Table:
    """Reads a file, several, or a database, as one client for each value of `client_column`.

    Without that column all the rows are one client. Its id is `client`, or else the stem of the one
    file that is named, or else `name`.
    """
    options = attrs.evolve(options or ReadOptions(), client_column=client_column)
    notation = options.notation
    given = [source] if isinstance(source, str | os.PathLike) else list(source)
    if any(map(databases.is_url, given)):
        if len(given) > 1:
            raise DataError("A database is a dataset by itself. Combine its tables with a query.")
        with _reading(label := databases.without_secrets(str(given[0]))):
            columns = databases.read_postgresql(str(given[0]), options)
            columns = _all_declared(_without_missing_numbers(columns, options), options)
    else:
        paths = paths_of(given)
        label = str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
        if len(given) == 1 and Path(given[0]).expanduser().is_file():
            name, options = paths[0].stem, attrs.evolve(options, is_lone_file=options.query is None)
        columns, notation = _read_files(paths, options, label)
    with _reading(label):
        table = tabulation.table_of_columns(columns, client_column, client or name)
    return attrs.evolve(table, notation=notation)


def paths_of(given: FilePath | Iterable[FilePath]) -> list[Path]:
    """Absolute paths. Patterns such as `part-*.parquet` give their matches, in sorted order."""
    paths = []
    for entry in [given] if isinstance(given, str | os.PathLike) else given:
        path = Path(entry).expanduser()
        if path.exists() or glob.escape(str(path)) == str(path):
            paths.append(path)
        elif matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 - any root
            paths += map(Path, matches)
        else:
            raise DataError(f"No file matches {path}.")
    if not paths:
        raise DataError("A dataset needs at least one file.")
    return [path.absolute() for path in paths]


@contextlib.contextmanager
def _reading(label: str | Path) -> Iterator[None]:
    try:
        yield
    except FedraError as error:
        raise DataError(f"Cannot read {label}. {error.message}", detail=error.detail) from None


def _read_files(
    paths: Sequence[Path], options: ReadOptions, label: str
) -> tuple[Columns, Notation]:
    """The columns, and how to read those of text that have no notation of their own."""
    for path, count in collections.Counter(path.resolve() for path in paths).items():
        if not path.is_file():
            raise DataError(f"There is no file {path}.")
        if count > 1:
            raise DataError(f"{path} is named twice, so its rows would count twice.")
    readers = set(map(_reader_of, paths))
    if options.query is None or readers == {databases.read_sqlite}:
        columns = _stacked([(path, options.table) for path in paths], options)
        with _reading(label):
            return _all_declared(columns, options), options.notation
    if databases.read_sqlite in readers:
        raise DataError("A query runs either in a database or over files, so do not mix the two.")
    tables = _tables_for_query(paths, options, label)
    with _reading(label):
        return _result_of_query(options.query, tables, options)


def _result_of_query(
    query: str, undeclared: Mapping[str, Columns], options: ReadOptions
) -> tuple[Columns, Notation]:
    tables = {name: _declared(columns, options) for name, columns in undeclared.items()}
    result = tabulation.with_nans_as_gaps(queries.result_of(query, tables, options.notation))
    notation = decimal_marks.notation_of_result(options.notation, tables)
    if (ids := options.client_column) and not matching_columns(options.types, ids):
        cells = (column for table in tables.values() for column in table.values())
        client_ids.require_not_from_rounded(ids, result[find_column(result, ids)], cells)
    # A type is for a column of the files, or else for one that the query makes.
    for column, type_ in options.types.items():
        if not any(matching_columns(table, column) for table in tables.values()):
            name = find_column(result, column)
            result[name] = column_types.declared_by_site(name, result[name], type_, notation)
    return result, notation


def _reader_of(path: Path) -> Reader:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _READERS:
        raise DataError(f"Cannot read {path}. Its name should end in one of {', '.join(_READERS)}.")
    return _READERS[suffix]


def _read_file(path: Path, options: ReadOptions) -> Columns:
    reader = _reader_of(path)
    with _reading(path):
        if not path.stat().st_size:
            raise DataError("It is empty: it has no header and no rows.")
        if options.table is not None and reader not in (
            workbooks.read_sheet,
            databases.read_sqlite,
        ):
            raise DataError("Only a workbook or a database has tables to choose from.")
        return reader(path, options)


def _stacked(parts: Sequence[query_tables.Part], options: ReadOptions) -> Columns:
    files = [_read_file(path, attrs.evolve(options, table=table)) for path, table in parts]
    columns = stacking.stacked([str(path) for path, _ in parts], files, options.notation)
    return _without_missing_numbers(columns, options)


def _tables_for_query(
    paths: Sequence[Path], options: ReadOptions, label: str
) -> dict[str, Columns]:
    sheets: dict[Path, list[str]] = {path: [] for path in paths}
    for path in paths:
        if _reader_of(path) is workbooks.read_sheet:
            with _reading(path):
                sheets[path] = workbooks.sheet_names(path)
    with _reading(label):
        parts = query_tables.parts_of_tables(options.query or "", sheets)
    plain = attrs.evolve(options, query=None)
    return decimal_marks.with_shared_doubt({name: _stacked(parts[name], plain) for name in parts})


def _without_missing_numbers(columns: Columns, options: ReadOptions) -> Columns:
    """Ids, and codes that are declared as text, are missing only if they have a word's spelling."""
    numbers = missing_numbers.numbers_among(options.missing, options.notation)
    if not numbers:
        return columns
    codes = [column for column, type_ in options.types.items() if type_ == "str"]
    codes += filter(None, [options.client_column])
    exact = {name for column in codes for name in matching_columns(columns, column)}
    return {
        name: column
        if name in exact
        else missing_numbers.without(column, numbers, options.notation)
        for name, column in columns.items()
    }


def _all_declared(columns: Columns, options: ReadOptions) -> Columns:
    for column in options.types:
        find_column(columns, column)
    return _declared(columns, options)


def _declared(columns: Columns, options: ReadOptions) -> Columns:
    """The columns, with the site's types for those that have one."""
    declared = dict(columns)
    for column, type_ in options.types.items():
        for name in [column] if column in columns else matching_columns(columns, column):
            declared[name] = column_types.declared_by_site(
                name, columns[name], type_, options.notation
            )
    return declared
