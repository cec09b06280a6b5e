"""Writes the metrics of a run to a CSV file on the driver, with a row for each round."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedra.errors import MetricError
from fedra.paths import FilePath
from fedra.serialization.writing import write_atomically
from fedra.text_tables import for_spreadsheet

Row = Mapping[str, Any]


class CsvLog:
    """A CSV file that gets a new row after each round.

    If the file already has rows for rounds before the first of `rows`, they are kept.
    """

    def __init__(self, path: FilePath, rows: Sequence[Row], rounds_done: int) -> None:
        self._path = Path(path).expanduser()
        first = rows[0]["round"] if rows else rounds_done + 1
        self._earlier = _rows_before(first, self._path) if self._path.exists() else []
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._headers = write_table(self._path, rows, self._earlier)
        self._names = set(names_in(rows))

    def add_last_row(self, rows: Sequence[Row]) -> None:
        """Appends the last of the rows. If it has a new metric, the whole file is written again."""
        if rows[-1].keys() - self._names:
            self._headers = write_table(self._path, rows, self._earlier)
            self._names = set(names_in(rows))
            return
        with self._path.open("ab") as file:
            file.write(_lines([_cells(self._headers, rows[-1])]))


def write_table(path: FilePath, rows: Sequence[Row], earlier: Sequence[Row] = ()) -> list[str]:
    """Writes the whole file, and gives its headers. `earlier` has rows read from such a file."""
    names = names_in(rows)
    require_distinct(names)
    headers = list(dict.fromkeys([*names_in(earlier), *map(_header, names)]))
    if not headers:
        headers = ["round"]
    records: list[list[Any]] = [
        headers,
        *([row.get(header) for header in headers] for row in earlier),
        *(_cells(headers, row) for row in rows),
    ]
    write_atomically(path, [_lines(records)])
    return headers


def require_distinct(names: Iterable[Any]) -> None:
    """Refuses names that would get the same header, such as `1` and `"1"`, or `-a` and `'-a`."""
    headers = set()
    for name in names:
        if _header(name) in headers:
            raise MetricError(
                f"The name {name!r} is in use, and a log cannot have two columns of one name. "
                "Give the metric, or what the callback returns, another name."
            )
        headers.add(_header(name))


def names_in(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _rows_before(first: int, path: Path) -> list[Row]:
    with path.open("rb") as file:
        if file.read(len(b"round,")) not in (b"", b"round,", b"round\r"):
            raise FileExistsError(
                f"{path} exists, and is not a log of rounds. Choose another name."
            )
    wanted = set(map(str, range(1, first)))
    with path.open(encoding="utf-8", newline="") as text:
        return [row for row in csv.DictReader(text) if row["round"] in wanted]


def _header(name: Any) -> str:
    return str(for_spreadsheet(str(name)))


def _cells(headers: Sequence[str], row: Row) -> list[Any]:
    by_header = {_header(name): value for name, value in row.items()}
    values = (by_header.get(header, "") for header in headers)
    return [
        json.dumps(value) if isinstance(value, list) else for_spreadsheet(value) for value in values
    ]


def _lines(records: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(records)
    return text.getvalue().encode()
