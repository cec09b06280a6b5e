"""`fedra data`, with which a site's operator checks how a data file is read."""

from pathlib import Path

import click
import numpy as np

from fedra.cli import terminal
from fedra.cli.parameters import FILE, csv_options
from fedra.data.tables.files import CsvOptions, read_table
from fedra.data.tables.ragged import Ragged

_CATEGORIES_SHOWN = 5


@click.command("data")
@click.argument("file", type=FILE)
@click.option("--client-column", metavar="COLUMN", help="Split the rows into clients by a column.")
@csv_options
def command(file: Path, client_column: str | None, csv: CsvOptions) -> None:
    """Show what a worker would serve from FILE. Nothing leaves this machine."""
    table = read_table(file, client_column, csv)
    counts = np.diff(table.offsets)
    clients = "1 client" if len(counts) == 1 else f"{len(counts):,} clients"
    each = f", with {counts.min():,} to {counts.max():,} each" if len(counts) > 1 else ""
    click.echo(f"{counts.sum():,} rows at {clients}{each}\n")
    rows = [
        (name, table.column_types[name], np.ma.count_masked(_entries(column)), _summary(column))
        for name, column in table.columns.items()
    ]
    terminal.show_table(("column", "type", "missing", "values"), rows)


def _entries(column: np.ndarray | Ragged) -> np.ndarray:
    return column.entries() if isinstance(column, Ragged) else column


def _summary(column: np.ndarray | Ragged) -> str:
    values = np.ma.compressed(_entries(column))
    if not len(values):
        return ""
    if not values.dtype.hasobject:
        return f"{values.min()} to {values.max()}"
    distinct = np.unique(values)
    shown = ", ".join(
        f"{text.decode(errors='replace')!r:.30}" for text in distinct[:_CATEGORIES_SHOWN]
    )
    more = len(distinct) - _CATEGORIES_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown
