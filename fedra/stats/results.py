"""What the results of all the statistics can do: print, and go to pandas and CSV."""

import abc
import csv
import html
import io
import math
from collections.abc import Sequence
from typing import Any, Self

import attrs

from fedra import text_tables
from fedra.paths import FilePath
from fedra.serialization.writing import write_atomically


class Summary(str):
    """The text of a table with its title and notes. A notebook shows it as HTML."""

    _html: str

    @classmethod
    def of(cls, title: str, rows: text_tables.Rows, labels: int, notes: Sequence[str]) -> Self:
        table = text_tables.as_text(rows, labels=labels)
        summary = cls(
            "\n".join([text_tables.printable(title), table, *map(text_tables.printable, notes)])
        )
        heading, *lines = (f"<p>{html.escape(line)}</p>" for line in (title, *notes))
        summary._html = "".join([heading, text_tables.as_html(rows), *lines])
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


class Result(abc.ABC):
    @abc.abstractmethod
    def to_pandas(self) -> Any:
        """Its table, as a DataFrame."""

    def summary(self) -> Summary:
        """Its table with rounded numbers, a title and notes."""
        rows, labels = _rows_of(self.to_pandas())
        text = [
            [_rounded(cell) if at >= labels else str(cell) for at, cell in enumerate(r)]
            for r in rows
        ]
        return Summary.of(self._title(), text, labels, self._notes())

    def to_csv(self, path: FilePath) -> None:
        """Writes its table with all digits. No cell can be taken for a spreadsheet's formula."""
        text = io.StringIO()
        rows, _ = _rows_of(self.to_pandas())
        csv.writer(text).writerows([_for_csv(cell) for cell in row] for row in rows)
        write_atomically(path, [text.getvalue().encode()])

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @abc.abstractmethod
    def _title(self) -> str: ...

    @abc.abstractmethod
    def _notes(self) -> list[str]: ...


@attrs.frozen(eq=False, repr=False, kw_only=True)
class TableResult(Result):
    """A result whose table, title and notes are made with it."""

    _frame: Any
    _heading: str
    _remarks: Sequence[str] = ()
    nobs: int
    n_dropped: int

    def to_pandas(self) -> Any:
        return self._frame.copy()

    def _title(self) -> str:
        return self._heading

    def _notes(self) -> list[str]:
        return [*self._remarks, note_on_rows(self.nobs, self.n_dropped)]


@attrs.frozen(eq=False, repr=False, kw_only=True)
class ChiSquaredTest(TableResult):
    statistic: float
    df: int
    pvalue: float

    def _notes(self) -> list[str]:
        test = f"Chi-squared = {self.statistic:.4g}, df = {self.df}, p = {self.pvalue:.3g}"
        return [test, *super()._notes()]


def note_on_rows(used: int, dropped: int) -> str:
    return f"Rows: {used:,} used, {dropped:,} dropped for missing values."


def _rows_of(frame: Any) -> tuple[list[list[Any]], int]:
    """The header and the rows, each starting with its labels, and how many of those there are."""
    depth = frame.index.nlevels
    rows = [[*(name or "" for name in frame.index.names), *map(str, frame.columns)]]
    for label, *cells in frame.itertuples(name=None):
        rows.append([*(label if depth > 1 else [label]), *cells])
    return rows, depth


def _rounded(cell: Any) -> str:
    if not isinstance(cell, float):
        return str(cell)
    if math.isnan(cell):
        return "-"
    return f"{cell:.4f}" if cell == 0 or 1e-3 <= abs(cell) < 1e9 else f"{cell:.2e}"


def _for_csv(cell: Any) -> Any:
    return "" if isinstance(cell, float) and math.isnan(cell) else text_tables.for_spreadsheet(cell)
