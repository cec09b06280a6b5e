"""The metrics of a run as a CSV file, with a row for each round."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedra.paths import FilePath
from fedra.serialization.writing import write_atomically

Row = Mapping[str, Any]


class CsvLog:
    """Keeps a file up to date with rows that grow, after any rounds that it has from before."""

    def __init__(self, path: FilePath, rows: Sequence[Row], rounds_done: int) -> None:
        self._path = Path(path).expanduser()
        first = rows[0]["round"] if rows else rounds_done + 1
        self._earlier = _rows_before(first, self._path) if self._path.exists() else []
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._names = write_table(self._path, rows, self._earlier)

    def add_last_row(self, rows: Sequence[Row]) -> None:
        if rows[-1].keys() - set(self._names):
            self._names = write_table(self._path, rows, self._earlier)
            return
        with self._path.open("ab") as file:
            file.write(_lines([_cells(self._names, rows[-1])]))


def write_table(path: FilePath, rows: Sequence[Row], earlier: Sequence[Row] = ()) -> list[str]:
    """Gives the names of the columns. The `earlier` rows are text from such a file."""
    names = names_in([*earlier, *rows]) or ["round"]
    records = [
        map(_inert, names),
        *([row.get(name) for name in names] for row in earlier),
        *(_cells(names, row) for row in rows),
    ]
    write_atomically(path, [_lines(records)])
    return names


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


def _cells(names: Sequence[str], row: Row) -> list[Any]:
    values = (row.get(name, "") for name in names)
    return [json.dumps(value) if isinstance(value, list) else _inert(value) for value in values]


def _lines(records: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(records)
    return text.getvalue().encode()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
