"""The options that say which files a worker serves, and how they split into clients."""

from collections.abc import Sequence

import attrs
import click

from fedra.cli.parameters import option_group
from fedra.data.tables.duplicate_ids import ServedTables
from fedra.data.tables.files import CsvOptions, read_table


@attrs.frozen
class DataFiles:
    files: Sequence[str]
    client_columns: Sequence[str]

    def read(self, csv: CsvOptions, worker: str | None) -> ServedTables:
        """Reads each file. One without a client column is a single client, named after `worker`."""
        paths: dict[str, str] = {}
        for entry in self.files:
            name, _, path = entry.partition("=")
            if not (name and path) or name in paths:
                raise click.BadParameter(
                    f"{entry!r} should be NAME=FILE, with a name of its own.", param_hint="--data"
                )
            paths[name] = path
        columns: dict[str | None, str] = {}
        for entry in self.client_columns:
            name, _, column = entry.partition("=")
            key: str | None = name
            if not column or name not in paths:  # Then it is the column for every dataset.
                key, column = None, entry
            if columns.setdefault(key, column) != column:
                raise click.BadParameter(
                    "A dataset can have only one client column. Write NAME=COLUMN for each.",
                    param_hint="--client-column",
                )
        column_of = {name: columns.get(name, columns.get(None)) for name in paths}
        tables = {name: read_table(paths[name], column_of[name], csv, worker) for name in paths}
        return ServedTables(tables, [name for name in paths if column_of[name] is None])


data_options = option_group(
    "data",
    DataFiles,
    click.option(
        "--data",
        "files",
        metavar="NAME=FILE",
        multiple=True,
        help="Serve a CSV, Parquet, JSON Lines or NPZ file. Repeatable.",
    ),
    click.option(
        "--client-column",
        "client_columns",
        metavar="[NAME=]COLUMN",
        multiple=True,
        help="Split all datasets, or the one named, into clients by a column.",
    ),
)
