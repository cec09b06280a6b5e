"""Shows progress on the driver: a live bar in a terminal or notebook, and plain lines elsewhere."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from fedra.learning.csv_log import Row
from fedra.learning.history import VALIDATION, main_metrics


@contextlib.contextmanager
def progress_display(done: int, rounds: int) -> Iterator[Callable[[Row], None]]:
    """Gives a function to call with each round's metrics."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not (console.is_terminal or console.is_jupyter):
        yield lambda row: console.print(
            f"Round {row['round']}/{rounds}: {_summary(row, row)}", soft_wrap=True
        )
        return
    latest: dict[str, object] = {}
    with progress.Progress(
        "Round",
        progress.MofNCompleteColumn(),
        progress.BarColumn(bar_width=20),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task("", total=rounds, completed=done)

        def show(row: Row) -> None:
            latest.update(row)  # The last validation is shown until there is a newer one.
            bar.update(task, completed=row["round"], description=_summary(row, latest))

        yield show


def _summary(row: Row, values: Row) -> str:
    names = [prefix + name for prefix in ("", VALIDATION) for name in main_metrics(row)]
    parts = [f"{_printable(name)} {values[name]:.4g}" for name in names if name in values]
    if row["non_finite_clients"]:
        parts.append(f"{row['non_finite_clients']} non-finite clients left out")
    if non_finite := values.get(VALIDATION + "non_finite_clients"):
        parts.append(f"{non_finite} non-finite clients in validation")
    if row["skipped"]:
        parts.append("skipped")
    return ", ".join(parts)


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
