"""What commands show, and what they keep off the screen."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedra.backends.tensorflow.importing import import_tensorflow_alone


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headers, box=None, pad_edge=False, show_header=bool(headers))
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    for column in table.columns:
        column.overflow = "fold"
    Console(width=None if sys.stdout.isatty() else 10_000).print(table, crop=False)


def plain(text: str) -> str:
    """Text from a file or a peer, without anything that a terminal would obey."""
    return text if text.isprintable() else repr(text)


def version_id(token: str) -> str:
    """Names a version of client state. The whole token would let a driver compute on it."""
    return plain(token[:12])


def import_tensorflow_quietly() -> None:
    """TensorFlow writes notices straight to descriptor 2 before it reads its own log level."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with Path(os.devnull).open("w") as sink:
            os.dup2(sink.fileno(), 2)
            import_tensorflow_alone().get_logger().setLevel("ERROR")
    finally:
        os.dup2(original, 2)
        os.close(original)
