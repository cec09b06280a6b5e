"""Reads a CSV, Parquet, JSON Lines or NPZ file into a table, on the machine that has the file."""

import collections
import contextlib
import glob
import gzip
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedra import extras
from fedra.data.tables.preparation import fold
from fedra.data.tables.ragged import Ragged
from fedra.data.tables.table import Table
from fedra.data.tables.tabulation import table_of_columns
from fedra.errors import DataError, FedraError
from fedra.paths import FilePath

_FORMATS = {
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "csv",
    ".parquet": "parquet",
    ".jsonl": "json",
    ".ndjson": "json",
    ".npz": "npz",
}
# DuckDB would otherwise fetch an extension from the network when a path calls for one.
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_DECIMALS = ("decimal", "hugeint", "uhugeint")
_SIGNED = ("tinyint", "smallint", "integer", "bigint")
_UNSIGNED = ("utinyint", "usmallint", "uinteger", "ubigint")
_NUMBERS = ("boolean", *_SIGNED, *_UNSIGNED, "float", "double")


@attrs.frozen
class CsvOptions:
    """The settings for reading CSV that DuckDB does not detect by itself, or may get wrong."""

    delimiter: str | None = None
    decimal: str = attrs.field(default=".", validator=attrs.validators.in_((".", ",")))
    skip_rows: int | None = None
    encoding: str = "utf-8"
    missing: tuple[str, ...] = ()


def read_table(
    path: FilePath,
    client_column: str | None = None,
    csv: CsvOptions | None = None,
    client: str | None = None,
) -> Table:
    """Reads a file as one client for each value of `client_column`.

    Without that column, the whole file is one client, whose id is `client` or the file's stem.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise DataError(f"There is no file {path}.")
    try:
        format_ = _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
        if format_ is None:
            raise DataError(
                f"Its name should end in one of {', '.join(_FORMATS)}. "
                "From a spreadsheet, save it as CSV."
            )
        if not path.stat().st_size:
            raise DataError("It is empty: it has no header and no rows.")
        if format_ == "csv":
            columns = _read_csv(path, csv or CsvOptions())
        elif format_ == "npz":
            columns = _read_npz(path)
        else:
            columns = _read_with_duckdb(path, format_)
        table = table_of_columns(columns, client_column, client or path.stem)
        if format_ == "csv" and table.ids.dtype.hasobject:
            _require_distinct_ids(table.ids, str(client_column))
        return table
    except FedraError as error:
        raise DataError(f"Cannot read {path}. {error.message}", detail=error.detail) from None


def _require_distinct_ids(ids: np.ndarray, column: str) -> None:
    spellings: dict[str, bytes] = {}
    for id_ in ids:
        if (other := spellings.setdefault(fold(id_), id_)) != id_:
            raise DataError(
                f"The client column {column!r} has ids that differ only in case or Unicode form. "
                "Spell each client one way or, if they really differ, use another file format.",
                detail=f"Two are {other.decode()!r} and {id_.decode()!r}.",
            )


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            "It is not an intact NPZ file of numbers and text. Write it with numpy.savez, "
            "and convert object arrays with astype(str).",
            detail=str(error),
        ) from None


def _read_csv(path: Path, csv: CsvOptions) -> dict[str, np.ndarray]:
    given = csv.delimiter
    if given is None and csv.decimal == ",":  # DuckDB would take the numbers for two fields each.
        csv = attrs.evolve(csv, delimiter="\t" if ".tsv" in path.name.lower() else ";")
    with _as_utf8(path, csv.encoding) as readable:
        columns = _read_with_duckdb(readable, "csv", csv)
    # A name may have a comma in it, so that is a sign of trouble only if it is the one name.
    marks = ";\t," if len(columns) == 1 else ";\t"
    if given is None and any(mark in name for name in columns for mark in marks):
        raise DataError(
            "Its header does not split into columns. Check that each row has the same number of "
            "fields and that no line is only spaces, or give the file's delimiter, decimal mark "
            "or rows to skip.",
            detail=f"The header reads as {list(columns)!r:.200}.",
        )
    return columns


@contextlib.contextmanager
def _as_utf8(path: Path, encoding: str) -> Iterator[Path]:
    """Yields the file, or a copy in UTF-8. For most encodings DuckDB would need a download."""
    if encoding == "utf-8":
        yield path
        return
    opened: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="", suffix=".csv") as copy:
        try:
            with opened(path, "rt", encoding=encoding, newline="") as original:
                shutil.copyfileobj(original, copy)
        except (UnicodeError, LookupError) as error:
            message = f"It is not text in the encoding {encoding!r}. Give the one that it has."
            raise DataError(message, detail=str(error)) from None
        copy.flush()
        yield Path(copy.name)


def _read_with_duckdb(
    path: Path, format_: str, csv: CsvOptions | None = None
) -> dict[str, np.ndarray]:
    duckdb = extras.require("duckdb", extra="tables", purpose=f"Reading {format_.upper()}")
    options = {"hive_partitioning": False, **_reader_options(format_, csv or CsvOptions())}
    try:
        with duckdb.connect(config=_OFFLINE) as connection:
            found = _query(connection, path, format_, options)
            # If two columns are both called age, DuckDB silently renames the second to age_1.
            if format_ == "csv" and any(re.search(r"_\d+$", name) for name in found.columns):
                as_text = options | {"header": False, "all_varchar": True}
                (header,) = _query(connection, path, format_, as_text).limit(1).fetchall()
                _require_distinct_names(header)
            expressions = (
                _cast_to_plain_type(f"#{number}", type_, format_) + f" AS c{number}"
                for number, type_ in enumerate(found.types, 1)
            )
            fetched = found.project(", ".join(expressions)).fetchnumpy()
            columns = dict(zip(found.columns, fetched.values(), strict=True))
    except duckdb.Error as error:
        message = f"It is not a {format_.upper()} table that DuckDB can read."
        if format_ == "csv":
            message += (
                " Check that it is UTF-8, with one kind of line ending and the same number of "
                "fields in each row, or give its encoding, delimiter or rows to skip."
            )
        raise DataError(message, detail=str(error).split("\n\n")[0]) from None
    return {name: _stacked(name, column) for name, column in _without_blank_rows(columns).items()}


def _query(connection: Any, path: Path, format_: str, options: dict[str, Any]) -> Any:
    query = f"FROM read_{format_}($path, {', '.join(f'{name} = ${name}' for name in options)})"
    return connection.sql(query, params={"path": glob.escape(str(path.resolve())), **options})


def _require_distinct_names(header: Sequence[str | None]) -> None:
    counts = collections.Counter(filter(None, (fold(name or "") for name in header)))
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise DataError(
            "Its header has the same name twice. Give each column a name of its own, in the "
            "first row or in the first after those to skip.",
            detail=f"The name is {repeated[0]!r:.80}.",
        )


def _reader_options(format_: str, csv: CsvOptions) -> dict[str, Any]:
    if format_ == "parquet":
        return {}
    if format_ == "json":
        return {"format": "newline_delimited", "records": "true", "sample_size": -1}
    given = {"delim": csv.delimiter, "skip": csv.skip_rows}
    return {
        "header": True,
        "sample_size": -1,
        # With booleans among these, a column of "yes" and "no" would stop being categories.
        "auto_type_candidates": ["BIGINT", "DOUBLE", "VARCHAR"],
        # A wrong guess at these would swallow rows: those that start with #, or lie between two '.
        "comment": "",
        "quote": '"',
        "decimal_separator": csv.decimal,
        "nullstr": ["", " ", *csv.missing],
        **{name: value for name, value in given.items() if value is not None},
    }


def _cast_to_plain_type(column: str, type_: Any, format_: str) -> str:
    """SQL for a column as numbers, lists of numbers, bytes or text."""
    entry, brackets = (type_.children[0][1], "[]") if type_.id in ("list", "array") else (type_, "")
    if entry.id in _DECIMALS:
        return f"{column}::DOUBLE{brackets}"
    if entry.id in _NUMBERS or type_.id == "blob":
        return column
    return f"trim({column}::VARCHAR)" if format_ == "csv" else f"{column}::VARCHAR"


def _without_blank_rows(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    is_blank = np.all([np.ma.getmaskarray(column) for column in columns.values()], axis=0)
    if is_blank.all():
        raise DataError("It has no rows below its header.")
    if len(columns) == 1:  # Then a blank row is also how a missing value looks, except at the end.
        is_blank[: np.flatnonzero(~is_blank)[-1]] = False
    if not is_blank.any():
        return columns
    return {name: column[~is_blank] for name, column in columns.items()}


def _stacked(name: str, column: np.ndarray) -> Any:
    """Makes a matrix or a `Ragged` of a column of lists, which DuckDB gives as arrays."""
    if not column.dtype.hasobject:
        return column
    is_missing = np.ma.getmaskarray(column)
    present = np.ma.getdata(column)[~is_missing]
    if not (len(present) and isinstance(present[0], np.ndarray)):
        return column
    if len({row.shape for row in present}) > 1:
        if is_missing.any() or any(map(np.ma.is_masked, present)):
            raise DataError(
                f"The lists in column {name!r} differ in length, so none of them and none of "
                "their entries may be missing. Write an empty list for a row that has none."
            )
        return Ragged.of_rows(name, list(present))
    stacked = np.ma.masked_all((len(column), *present[0].shape), present[0].dtype)
    stacked[~is_missing] = np.ma.stack(list(present))
    return stacked
