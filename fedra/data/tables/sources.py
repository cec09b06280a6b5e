"""Reads a dataset's files or database into a table, on the machine that has them."""

import collections
import contextlib
import functools
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from fedra.data.tables import column_types, stacking, tabulation
from fedra.data.tables.headings import find_column, fold, matching_columns
from fedra.data.tables.readers import csv_files, databases, queries, typed_files, workbooks
from fedra.data.tables.readers.options import ReadOptions
from fedra.data.tables.table import Table
from fedra.errors import DataError, FedraError
from fedra.paths import FilePath

Columns = dict[str, Any]
Reader = Callable[[Path, ReadOptions], Columns]

# What a query calls the rows of all the files together.
_ALL_FILES = "data"


def _typed(read: Callable[[Path], Columns]) -> Reader:
    def reader(path: Path, options: ReadOptions) -> Columns:
        columns = tabulation.with_nans_as_gaps(read(path))
        return {name: column_types.without_words(c, options.missing) for name, c in columns.items()}

    return reader


_READERS: dict[str, Reader] = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], csv_files.read_csv),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], workbooks.read_sheet),
    **dict.fromkeys([".sqlite", ".sqlite3", ".db"], databases.read_sqlite),
    ".parquet": _typed(typed_files.read_parquet),
    **dict.fromkeys([".jsonl", ".ndjson"], _typed(typed_files.read_json_lines)),
    ".npz": _typed(typed_files.read_npz),
}


def read_table(
    source: FilePath | Iterable[FilePath],
    client_column: str | None = None,
    options: ReadOptions | None = None,
    client: str | None = None,
    *,
    name: str = _ALL_FILES,
) -> Table:
    """Reads a file, several, or a database, as one client for each value of `client_column`.

    Without that column all the rows are one client. Its id is `client`, or else the stem of the one
    file that is named, or else `name`.
    """
    options = options or ReadOptions()
    given = [source] if isinstance(source, str | os.PathLike) else list(source)
    if any(map(databases.is_url, given)):
        if len(given) > 1:
            raise DataError("A database is a dataset by itself. Combine its tables with a query.")
        with _reading(label := databases.without_secrets(str(given[0]))):
            columns = _all_declared(databases.read_postgresql(str(given[0]), options), options)
    else:
        paths = paths_of(given)
        label = str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
        columns = _read_files(paths, options, label)
        if len(given) == 1 and Path(given[0]).expanduser().is_file():
            name = paths[0].stem
    with _reading(label):
        table = tabulation.table_of_columns(columns, client_column, client or name)
    return attrs.evolve(table, notation=options.notation)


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


def _read_files(paths: Sequence[Path], options: ReadOptions, label: str) -> Columns:
    for path, count in collections.Counter(path.resolve() for path in paths).items():
        if not path.is_file():
            raise DataError(f"There is no file {path}.")
        if count > 1:
            raise DataError(f"{path} is named twice, so its rows would count twice.")
    readers = set(map(_reader_of, paths))
    if options.query is None or readers == {databases.read_sqlite}:
        columns = _stacked(paths, options)
        with _reading(label):
            return _all_declared(columns, options)
    if databases.read_sqlite in readers:
        raise DataError("A query runs either in a database or over files, so do not mix the two.")
    tables = _tables_for_query(paths, options)
    with _reading(label):
        result = queries.result_of(options.query, tables, options.notation)
        # A type is for a column of the files, or else for one that the query makes.
        left = {
            column: type_
            for column, type_ in options.types.items()
            if not any(matching_columns(table, column) for table in tables.values())
        }
        return _all_declared(
            tabulation.with_nans_as_gaps(result), attrs.evolve(options, types=left)
        )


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


def _stacked(paths: Sequence[Path], options: ReadOptions) -> Columns:
    files = [_read_file(path, options) for path in paths]
    return stacking.stacked(list(map(str, paths)), files, options.notation)


def _tables_for_query(paths: Sequence[Path], options: ReadOptions) -> dict[str, Columns]:
    """The tables that a query may mean: files by their stems, sheets by name, and all as one."""
    plain = attrs.evolve(options, query=None)
    sources: dict[str, list[Callable[[], Columns]]] = collections.defaultdict(list)
    for path in paths:
        stem = Path(path.name.removesuffix(".gz")).stem
        if _reader_of(path) is not workbooks.read_sheet:
            sources[fold(stem)].append(functools.partial(_read_file, path, plain))
            continue
        with _reading(path):
            for sheet in workbooks.sheet_names(path):
                of_sheet = attrs.evolve(plain, table=sheet)
                sources[fold(sheet)].append(functools.partial(_read_file, path, of_sheet))
    sources.setdefault(_ALL_FILES, [functools.partial(_stacked, paths, plain)])
    tables = {}
    for name in queries.tables_in(options.query or "", list(sources)):
        parts = [read() for read in sources[fold(name)]]
        with _reading(f"the table {name}"):
            columns = stacking.stacked([name] * len(parts), parts, options.notation)
            tables[name] = _declared(columns, options)
    return tables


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
