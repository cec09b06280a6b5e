"""The metrics of a run, round by round, as the driver keeps them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from fedra import extras
from fedra.learning.csv_log import Row, names_in, write_table
from fedra.learning.state import State
from fedra.paths import FilePath

VALIDATION = "val_"


@attrs.frozen(eq=False, repr=False)
class History:
    """The record of a run, which `fit` returns.

    `history["loss"]` gives a metric's values, and iterating gives the names of the metrics.

    Attributes:
        state: The state after the last round.
        rows: The metrics of each round, with its number, from 1, as `round`. The metrics of
            validation have the prefix `val_`.
    """

    state: State
    rows: tuple[Row, ...] = ()

    def __getitem__(self, name: str) -> list[Any]:
        """A metric's values, in the rounds that have it."""
        self._require_metric(name)
        return [row[name] for row in self.rows if name in row]

    def __iter__(self) -> Iterator[str]:
        return iter(names_in(self.rows))

    def plot(self, *names: str, path: FilePath | None = None) -> Any:
        """Plots each metric and its validation values in a panel. Gives the Matplotlib figure.

        Args:
            names: By default, the loss, the model's metrics and epsilon.
            path: Where to save the figure, if anywhere.
        """
        pyplot = extras.require("matplotlib.pyplot", extra="plot", purpose="Plotting")
        if not self.rows:
            raise ValueError("No round has run, so there is nothing to plot.")
        names = names or tuple(main_metrics(self.rows[0]))
        for name in names:
            self._require_metric(name)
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
            figure.savefig(Path(path).expanduser())
        return figure

    def to_csv(self, path: FilePath) -> None:
        """Writes a row for each round. A metric that is an array becomes JSON."""
        write_table(path, self.rows)

    def __repr__(self) -> str:
        return f"<History of {len(self.rows)} rounds>"

    def _require_metric(self, name: str) -> None:
        names = names_in(self.rows)
        if name not in names:
            others = f"There are {', '.join(names)}." if self.rows else "No round has run."
            raise KeyError(f"There is no metric {name!r}. {others}")


def main_metrics(row: Row) -> list[str]:
    """The names of the loss, the model's scalar metrics and epsilon, without the counts."""
    names = list(row)
    chosen = [*names[names.index("loss") : names.index("examples")], "epsilon"]
    return [name for name in chosen if isinstance(row.get(name), float)]


def validation_names(row: Row) -> list[str]:
    """The names that an evaluation adds to the row of a round."""
    names = list(row)
    evaluated = names[names.index("loss") : names.index("non_finite_clients") + 1]
    return [VALIDATION + name for name in evaluated]
