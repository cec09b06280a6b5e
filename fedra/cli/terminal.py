"""How commands print tables and untrusted text."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headers, box=None, pad_edge=False, show_header=bool(headers))
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    for column in table.columns:
        column.overflow = "fold"
    Console(width=None if sys.stdout.isatty() else 10_000).print(table, crop=False)


def plain(text: str) -> str:
    """Escapes text from a file or a peer, so that no control character reaches the terminal."""
    return text if text.isprintable() else repr(text)


def version_id(token: str) -> str:
    """A short id for a version of client state. The whole token would let a driver use it."""
    return plain(token[:12])
