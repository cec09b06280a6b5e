"""The options that say which files a worker serves, and what drivers see of them."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import click

from fedra.cli import terminal
from fedra.cli.parameters import LIST, ReadFlags, option_group, value_for
from fedra.data.tables import concealment
from fedra.data.tables.duplicate_ids import ServedTables
from fedra.data.tables.headings import find_column, matching_columns
from fedra.data.tables.readers.databases import is_url
from fedra.data.tables.readers.options import ReadOptions
from fedra.data.tables.sources import read_table
from fedra.data.tables.table import Table
from fedra.errors import DataError


@attrs.frozen(eq=False)
class Served:
    """A dataset that has been read, with all its columns.

    Attributes:
        hidden: The columns that no driver sees.
        real_ids: The clients' ids by their pseudonyms.
    """

    table: Table
    is_one_client: bool
    hidden: frozenset[str]
    real_ids: Mapping[bytes, Any]


@attrs.frozen
class Dataset:
    """How to read one dataset."""

    name: str
    sources: Sequence[str]
    client_column: str | None
    reading: ReadOptions
    has_pseudonyms: bool
    hide: Sequence[str] = ()

    def read(self, worker: str | None, key_of_pseudonyms: bytes | None, by_rows: bool) -> Served:
        """Without a client column it is one client, named after `worker`, or one for each row."""
        if by_rows and self.client_column is not None:
            # Sorting the rows by it would let one row's value change the other rows' ids.
            raise click.UsageError("With --privacy-unit row, leave out --client-column.")
        with terminal.showing_warnings():
            table = read_table(
                self.sources, self.client_column, self.reading, worker, name=self.name
            )
        hidden = {own for name in self.hide for own in _required(table.columns, name)}
        real_ids: Mapping[bytes, Any] = {}
        if self.has_pseudonyms and self.client_column is not None:
            assert key_of_pseudonyms is not None
            table, real_ids = concealment.with_pseudonyms(table, key_of_pseudonyms)
            hidden.add(find_column(table.columns, self.client_column))
        if by_rows:
            table = concealment.with_rows_as_clients(table)
        return Served(table, not (self.client_column or by_rows), frozenset(hidden), real_ids)


@attrs.frozen(eq=False)
class Catalog:
    """A worker's datasets, from which each driver's view of them is made."""

    datasets: Mapping[str, Served]
    _tables: dict[tuple[str, frozenset[str]], Table] = attrs.field(factory=dict, init=False)
    _row_hashes: dict[str, Any] = attrs.field(factory=dict, init=False)

    def tables(self, names: Collection[str] | None, hide: Sequence[str]) -> ServedTables:
        """Some datasets, or all for None, without some columns that any of them may have."""
        if unknown := set(names or ()) - self.datasets.keys():
            raise DataError(f"There is no dataset {min(unknown)!r} for --datasets to allow.")
        for column in hide:
            _required([own for x in self.datasets.values() for own in x.table.columns], column)
        chosen = {k: x for k, x in self.datasets.items() if names is None or k in names}
        return ServedTables(
            {name: self._table(name, hide) for name in chosen},
            [name for name, served in chosen.items() if served.is_one_client],
            {name: id_ for served in chosen.values() for name, id_ in served.real_ids.items()},
            {name: functools.partial(self._hashes_of, name) for name in chosen},
        )

    def _table(self, name: str, hide: Sequence[str]) -> Table:
        served = self.datasets[name]
        hidden = served.hidden.union(*(matching_columns(served.table.columns, x) for x in hide))
        if (name, hidden) not in self._tables:
            table = self._tables[name, hidden] = concealment.without_columns(served.table, hidden)
            table.schema  # noqa: B018 - found now, so that it holds up no request for it
        return self._tables[name, hidden]

    def _hashes_of(self, name: str) -> Any:
        if name not in self._row_hashes:
            self._row_hashes[name] = concealment.row_hashes(self.datasets[name].table)
        return self._row_hashes[name]


def _required(columns: Collection[str], name: str) -> list[str]:
    """A misspelled name would leave its column in plain sight."""
    if not (found := matching_columns(columns, name)):
        raise DataError(f"There is no column {name!r} for --hide to hide. Check its spelling.")
    return found


@attrs.frozen
class DataFiles:
    files: Sequence[str]
    client_columns: Sequence[str]
    pseudonyms: bool

    def datasets(self, reading: ReadFlags, others: Collection[str] = ()) -> list[Dataset]:
        """`others` are the names of datasets that come from elsewhere."""
        sources: dict[str, list[str]] = {}
        for entry in self.files:
            name, _, source = entry.partition("=")
            if not (name and source) or is_url(name):
                raise click.BadParameter("It should be NAME=FILE.", param_hint="--data")
            sources.setdefault(name, []).append(source)
        names = {*sources, *others}
        return [
            Dataset(
                name,
                own,
                value_for(self.client_columns, name, names, "--client-column"),
                reading.options_for(name, names),
                self.pseudonyms,
            )
            for name, own in sources.items()
        ]


def _joined(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    return tuple(item for each in lists for item in each)


@attrs.frozen
class Sight:
    datasets: tuple[str, ...] | None
    hide: tuple[str, ...] = attrs.field(converter=_joined)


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
    click.option(
        "--pseudonyms",
        is_flag=True,
        help="Replace clients' ids by pseudonyms, and hide the client column. Needs --state-dir.",
    ),
)

sight_options = option_group(
    "sight",
    Sight,
    click.option(
        "--datasets",
        type=LIST,
        metavar="NAMES",
        help="The only datasets that drivers see, with commas.  [default: all]",
    ),
    click.option(
        "--hide",
        type=LIST,
        metavar="COLUMNS",
        multiple=True,
        help="Keep these columns, with commas, from every program and listing. Repeatable.",
    ),
)
