"""`fedra data`, with which a site's operator checks how a dataset is read."""

from typing import Any

import click
import numpy as np

from fedra.cli import terminal
from fedra.cli.parameters import ReadFlags, read_options
from fedra.data.tables import column_types, date_cells
from fedra.data.tables.notation import Notation
from fedra.data.tables.ragged import Ragged
from fedra.data.tables.sources import read_table
from fedra.errors import FedraError

_CATEGORIES_SHOWN = 5


@click.command("data")
@click.argument("file")
@click.argument("more", metavar="[FILE]...", nargs=-1)
@click.option("--client-column", metavar="COLUMN", help="Split the rows into clients by a column.")
@read_options
def command(
    file: str, more: tuple[str, ...], client_column: str | None, reading: ReadFlags
) -> None:
    """Show what a worker would serve from FILE. Nothing leaves this machine.

    FILE may also be a pattern, or a postgresql:// URL. Several files are one dataset.
    """
    with terminal.showing_warnings():
        table = read_table([file, *more], client_column, reading.options_for())
    counts = np.diff(table.offsets)
    clients = "1 client" if len(counts) == 1 else f"{len(counts):,} clients"
    each = f", with {counts.min():,} to {counts.max():,} each" if len(counts) > 1 else ""
    click.echo(f"{counts.sum():,} rows at {clients}{each}\n")
    rows = [
        (name, kind, *_summary(name, table.columns[name], kind, table.notation))
        for name, kind in table.schema.items()
    ]
    terminal.show_table(("column", "type", "missing", "values"), rows)


def _summary(name: str, column: Any, kind: str, notation: Notation) -> tuple[int, str]:
    """How many values are missing, and what the others are, or why they cannot be used."""
    try:
        if kind in date_cells.KINDS:
            cells = column_types.as_cells(column, notation)
            moments = cells.read(name, kind)[~cells.missing]
            first, last = date_cells.iso_text(np.array([moments.min(), moments.max()]), kind)
            return int(cells.missing.sum()), f"{first.decode()} to {last.decode()}"
        array = (
            column.entries() if isinstance(column, Ragged) else column_types.as_array(name, column)
        )
        return int(np.ma.count_masked(array)), _values_in(np.ma.compressed(array))
    except FedraError as error:
        return int(column_types.missing_rows(column).sum()), error.message


def _values_in(values: np.ndarray) -> str:
    if not len(values):
        return ""
    if not values.dtype.hasobject:
        return f"{values.min()} to {values.max()}"
    distinct = sorted(set(values))
    shown = ", ".join(
        f"{text.decode(errors='replace')!r:.30}" for text in distinct[:_CATEGORIES_SHOWN]
    )
    more = len(distinct) - _CATEGORIES_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown
