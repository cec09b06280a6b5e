"""The options that say which files a worker serves, and how they split into clients."""

from collections.abc import Sequence

import attrs
import click

from fedra.cli import terminal
from fedra.cli.parameters import ReadFlags, option_group, value_for
from fedra.data.tables.duplicate_ids import ServedTables
from fedra.data.tables.readers.databases import is_url
from fedra.data.tables.sources import read_table


@attrs.frozen
class DataFiles:
    files: Sequence[str]
    client_columns: Sequence[str]

    def read(self, reading: ReadFlags, worker: str | None) -> ServedTables:
        """Reads each dataset. One without a client column is one client, named after `worker`."""
        sources: dict[str, list[str]] = {}
        for entry in self.files:
            name, _, source = entry.partition("=")
            if not (name and source) or is_url(name):
                raise click.BadParameter("It should be NAME=FILE.", param_hint="--data")
            sources.setdefault(name, []).append(source)
        tables, whole = {}, []
        for name, own in sources.items():
            column = value_for(self.client_columns, name, sources, "--client-column")
            with terminal.showing_warnings():
                options = reading.options_for(name, sources)
                tables[name] = read_table(own, column, options, worker, name=name)
            tables[name].schema  # noqa: B018 - found now, so that it holds up no request for it
            if column is None:
                whole.append(name)
        return ServedTables(tables, whole)


data_options = option_group(
    "data",
    DataFiles,
    click.option(
        "--data",
        "files",
        metavar="NAME=FILE",
        multiple=True,
        help="Serve a file, a pattern of files, or a postgresql:// URL. Repeat it for other "
        "datasets, or with the same NAME for more files.",
    ),
    click.option(
        "--client-column",
        "client_columns",
        metavar="[NAME=]COLUMN",
        multiple=True,
        help="Split all datasets, or the one named, into clients by a column.",
    ),
)
