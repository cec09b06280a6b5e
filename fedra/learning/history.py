"""The metrics of a run, round by round: to read, to plot, and as a CSV file."""

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from fedra import extras
from fedra.learning.state import State
from fedra.serialization.writing import write_atomically

FilePath = str | os.PathLike[str]
Row = Mapping[str, Any]

VALIDATION = "val_"


@attrs.frozen(eq=False, repr=False)
class History:
    """What `fit` gives.

    Attributes:
        state: The state after the last round.
        rows: The metrics of each round, with its number, from 1, as `round`. Those of an
            evaluation have the prefix `val_`.
    """

    state: State
    rows: tuple[Row, ...] = ()

    @property
    def names(self) -> list[str]:
        return _names_in(self.rows)

    def __getitem__(self, name: str) -> list[Any]:
        """A metric's values, in the rounds that have it."""
        if name not in self.names:
            raise KeyError(f"There is no metric {name!r}. There are {', '.join(self.names)}.")
        return [row[name] for row in self.rows if name in row]

    def plot(self, *names: str, path: FilePath | None = None) -> Any:
        """Draws a panel for each metric, with its `val_` twin, and gives the Matplotlib figure.

        Args:
            names: By default, the loss, the model's metrics and epsilon.
            path: Where to save the figure, if anywhere.
        """
        pyplot = extras.require("matplotlib.pyplot", extra="plot", purpose="Plotting")
        if not self.rows:
            raise ValueError("No round has run, so there is nothing to plot.")
        names = names or tuple(headline(self.rows[0]))
        for name in names:
            self[name]
        figure, panels = pyplot.subplots(
            1, len(names), figsize=(4.5 * len(names), 3.2), layout="constrained", squeeze=False
        )
        for name, panel in zip(names, panels[0], strict=True):
            for column, label in ((name, "training"), (VALIDATION + name, "validation")):
                points = [(row["round"], row[column]) for row in self.rows if column in row]
                if points:
                    panel.plot(*zip(*points, strict=True), marker=".", label=label)
            panel.set_xlabel("round")
            panel.set_ylabel(name, parse_math=False)
            panel.locator_params(axis="x", integer=True)
            if len(panel.lines) > 1:
                panel.legend()
        if path is not None:
            figure.savefig(path)
        return figure

    def to_csv(self, path: FilePath) -> None:
        """Writes a row for each round. A metric that is an array becomes JSON."""
        write_atomically(path, [_table(self.names or ["round"], self.rows)])

    def __repr__(self) -> str:
        return f"<History of {len(self.rows)} rounds>"


class CsvLog:
    """Keeps a file up to date with a history that grows, after any rounds from before that."""

    def __init__(self, path: FilePath, history: History) -> None:
        self._path = Path(path)
        self._earlier: list[dict[str, str]] = []
        if self._path.exists():
            with self._path.open("rb") as file:
                if file.read(len(b"round,")) not in (b"", b"round,", b"round\r"):
                    raise FileExistsError(
                        f"{path} exists, and is not a log of rounds. Choose another name."
                    )
            before = range(1, history.rows[0]["round"] if history.rows else history.state.round + 1)
            wanted = set(map(str, before))
            with self._path.open(encoding="utf-8", newline="") as text:
                self._earlier = [row for row in csv.DictReader(text) if row["round"] in wanted]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._rewrite(history)

    def add_last_row(self, history: History) -> None:
        if history.rows[-1].keys() - set(self._names):
            self._rewrite(history)
            return
        with self._path.open("ab") as file:
            file.write(_lines([_cells(self._names, history.rows[-1])]))

    def _rewrite(self, history: History) -> None:
        self._names = names = _names_in([*self._earlier, *history.rows])
        earlier = _lines([[row.get(name) for name in names] for row in self._earlier], as_is=True)
        later = _lines(_cells(names, row) for row in history.rows)
        write_atomically(self._path, [_lines([names or ["round"]]), earlier, later])


def headline(row: Row) -> list[str]:
    """The names of the metrics that say how training goes, as opposed to its bookkeeping."""
    names = list(row)
    chosen = [*names[names.index("loss") : names.index("examples")], "epsilon"]
    return [name for name in chosen if isinstance(row.get(name), float)]


def _names_in(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _table(names: Sequence[str], rows: Sequence[Row]) -> bytes:
    return _lines([names, *(_cells(names, row) for row in rows)])


def _cells(names: Sequence[str], row: Row) -> list[Any]:
    values = (row.get(name, "") for name in names)
    return [json.dumps(value) if isinstance(value, list | dict) else value for value in values]


def _lines(records: Iterable[Sequence[Any]], *, as_is: bool = False) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(record if as_is else map(_inert, record) for record in records)
    return text.getvalue().encode()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell
