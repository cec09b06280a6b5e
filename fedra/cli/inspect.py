"""`fedra inspect`, with which a site's operator reads a saved program before approving it."""

from collections.abc import Iterator
from pathlib import Path

import click

from fedra import review
from fedra.cli import terminal
from fedra.cli.parameters import FILE
from fedra.ir.program import Function
from fedra.language import storage
from fedra.language.computation import TypedComputation
from fedra.language.state import ClientState
from fedra.types import Type
from fedra.values.value import Value


@click.command("inspect")
@click.argument("file", type=FILE)
@click.argument("other", type=FILE, required=False)
@click.option("--details", is_flag=True, help="Show every result, step and formula, however long.")
def command(file: Path, other: Path | None, details: bool) -> None:
    """Show what FILE holds: for a computation, its program and what it sends out of a site.

    With OTHER, show how the program in that file differs from the one in FILE.
    """
    if other is None:
        lines = _describe(storage.read(file), details)
    elif details:
        raise click.UsageError("--details is for one file. Inspect each of the two by itself.")
    else:
        lines = review.comparison(_program_in(file), _program_in(other))
    for line in lines:
        click.echo(line)


def _describe(stored: storage.Stored, details: bool) -> Iterator[str]:
    if isinstance(stored, Value):
        yield f"value of {stored.type_signature}, {stored.size:,} bytes"
    elif isinstance(stored, ClientState):
        yield f"client state of {stored.type_signature}"
        for worker, version in sorted(stored._memory.versions.items()):
            yield f"version {terminal.version_id(version.token)} at {terminal.plain(worker)}"
    elif isinstance(stored, Type):
        yield f"type {stored}"
    else:
        yield from review.report(stored.definition, details=details)


def _program_in(file: Path) -> Function:
    stored = storage.read(file)
    if not isinstance(stored, TypedComputation):
        raise click.UsageError(f"Only programs can be compared, and {file} does not hold one.")
    return stored.definition
