"""Reads the files whose values have types of their own: Parquet, JSON Lines and NPZ."""

import contextlib
import glob
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from fedra import extras
from fedra.data.tables import number_cells
from fedra.data.tables.cells import Cells, Run
from fedra.data.tables.headings import matching_columns
from fedra.data.tables.notation import Notation
from fedra.data.tables.ragged import Ragged
from fedra.errors import DataError

# DuckDB would otherwise fetch an extension from the network when a path calls for one.
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_DECIMALS = ("decimal", "hugeint", "uhugeint")
_SIGNED = ("tinyint", "smallint", "integer", "bigint")
_UNSIGNED = ("utinyint", "usmallint", "uinteger", "ubigint")
_NUMBERS = ("boolean", *_SIGNED, *_UNSIGNED, "float", "double")
_NESTED = ("list", "array", "struct", "map")
_JSON = {"format": "newline_delimited", "records": "true"}
# Without the last two, DuckDB takes an object with many keys, or with rare ones, for a map.
_DETECTION = {"sample_size": -1, "map_inference_threshold": -1, "field_appearance_threshold": 0}


def read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            "It is not an intact NPZ file of numbers and text. Write it with numpy.savez, "
            "and convert object arrays with astype(str).",
            detail=str(error),
        ) from None


def read_parquet(path: Path) -> dict[str, Any]:
    with connected(
        "Reading Parquet", "It is not a PARQUET table that DuckDB can read."
    ) as database:
        return _without_blank_rows(columns_of(_scan(database, path, "parquet", {})), path)


def read_json_lines(path: Path, client_column: str | None = None) -> dict[str, Any]:
    """Text stays as it is written, though DuckDB would take some for dates, and so do digits.

    Args:
        client_column: Its GUIDs and dates do get DuckDB's spelling, unless that makes two dates one
            client. The first release stored clients' state under those ids.
    """
    failure = "It is not a JSON table that DuckDB can read. Write only one object on each line."
    with connected("Reading JSON", failure) as database:
        found = _scan(database, path, "json", _JSON | _DETECTION)
        guessed = dict(zip(found.columns, found.types, strict=True))
        is_long = [f"max(abs(#{n})) >= 2 ** 53" if type_.id == "double" else "false"
                   for n, type_ in enumerate(found.types, 1)]  # fmt: skip
        flags = found.aggregate(", ".join(["count(*)", *is_long])).fetchall()[0][1:]
        inexact = {name for name, flag in zip(guessed, flags, strict=True) if flag}
        types = {
            name: str(type_) if type_.id in (*_NUMBERS, *_DECIMALS, *_NESTED) else "VARCHAR"
            for name, type_ in guessed.items()
        } | dict.fromkeys(inexact, "VARCHAR")
        columns = columns_of(_scan(database, path, "json", _JSON | {"columns": types}))
        for name in matching_columns(guessed, client_column) if client_column else ():
            if types[name] == "VARCHAR" != str(guessed[name]) and name not in inexact:
                ids = found.project(f"#{found.columns.index(name) + 1}::VARCHAR")
                (respelled,) = ids.fetchnumpy().values()
                counts = {len(set(each.tolist())) for each in (respelled, columns[name])}
                if guessed[name].id == "uuid" or len(counts) == 1:
                    columns[name] = respelled
    columns |= {name: _digits(columns[name]) for name in inexact}
    return _without_blank_rows(columns, path)


@contextlib.contextmanager
def connected(
    purpose: str, failure: str, settings: Mapping[str, Any] | None = None
) -> Iterator[Any]:
    """An empty DuckDB in memory. Its errors become one with the message `failure`."""
    duckdb = extras.require("duckdb", extra="tables", purpose=purpose)
    try:
        with duckdb.connect(config={**_OFFLINE, **(settings or {})}) as connection:
            yield connection
    except duckdb.Error as error:
        raise DataError(failure, detail=str(error).split("\n\n")[0]) from None


def columns_of(relation: Any) -> dict[str, Any]:
    """The result of a query. Decimals stay digits, since a float cannot hold a long id."""
    expressions = (
        f"{_cast_to_plain_type(f'#{number}', type_)} AS c{number}"
        for number, type_ in enumerate(relation.types, 1)
    )
    fetched = relation.project(", ".join(expressions)).fetchnumpy().values()
    columns = {
        name: _digits(column) if type_.id in _DECIMALS else _stacked(name, column)
        for name, type_, column in zip(relation.columns, relation.types, fetched, strict=True)
    }
    if not len(next(iter(columns.values()))):
        raise DataError("It has no rows.")
    return columns


def _scan(connection: Any, path: Path, format_: str, options: dict[str, Any]) -> Any:
    options = {"hive_partitioning": False, **options}
    query = f"FROM read_{format_}($path, {', '.join(f'{name} = ${name}' for name in options)})"
    return connection.sql(query, params={"path": glob.escape(str(path.resolve())), **options})


def _cast_to_plain_type(column: str, type_: Any) -> str:
    """SQL for a column as numbers, lists of numbers, bytes or text."""
    is_list = type_.id in ("list", "array")
    entry = type_.children[0][1] if is_list else type_
    if is_list and entry.id in _DECIMALS:
        return f"{column}::DOUBLE[]"
    return column if entry.id in _NUMBERS or type_.id == "blob" else f"{column}::VARCHAR"


def _digits(column: np.ndarray) -> Cells:
    """Numbers as their text. They count as floats, unless that would change an integer."""
    texts = np.where(np.ma.getmaskarray(column), "", np.ma.getdata(column))
    encoded = np.fromiter(map(str.encode, texts), object, len(texts))
    run = Run.of_texts(encoded, Notation(has_stored_numbers=True))
    fits_floats = not number_cells.BEYOND_FLOATS.fits_any(run.chunks)
    return Cells.of_run(attrs.evolve(run, declared="float64") if fits_floats else run)


def _without_blank_rows(columns: dict[str, Any], path: Path) -> dict[str, Any]:
    is_blank = np.all(list(map(_lacks_everything, columns.values())), axis=0)
    if is_blank.all():
        raise DataError("It has no rows with a value.")
    if len(columns) == 1:  # Then a blank row is also how a missing value looks, except at the end.
        is_blank[: np.flatnonzero(~is_blank)[-1]] = False
    if not is_blank.any():
        return columns
    warnings.warn(
        f"{path}: rows with no value at all are left out: {is_blank.sum()}.", stacklevel=1
    )
    return {name: column[~is_blank] for name, column in columns.items()}


def _lacks_everything(column: Any) -> np.ndarray:
    if isinstance(column, Cells | Ragged):
        return column.missing if isinstance(column, Cells) else np.zeros(len(column), bool)
    mask = np.ma.getmaskarray(column).reshape(len(column), -1)
    return np.asarray(mask.all(axis=1) & bool(mask.size))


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
