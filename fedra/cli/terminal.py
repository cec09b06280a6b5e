"""How commands print tables and untrusted text."""

import contextlib
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedra.text_tables import printable

plain = printable


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headers, box=None, pad_edge=False, show_header=bool(headers))
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    for column in table.columns:
        column.overflow = "fold"
    Console(width=None if sys.stdout.isatty() else 10_000).print(table, crop=False)


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    """Prints a block's warnings as plain lines, even if the block then fails."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        finally:
            for warning in caught:
                click.echo(f"Warning: {plain(str(warning.message))}", err=True)


def version_id(token: str) -> str:
    """A short id for a version of client state. The whole token would let a driver use it."""
    return plain(token[:12])
