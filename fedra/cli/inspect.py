"""`fedra inspect`, with which a site's operator reads a saved program before approving it."""

from collections.abc import Iterator
from pathlib import Path

import click

from fedra.arrays.printing import formulas
from fedra.cli import terminal
from fedra.cli.parameters import FILE
from fedra.formats import array_graphs
from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir.leaf import Leaf
from fedra.ir.printing import label_of
from fedra.ir.program import Function, functions_in
from fedra.language import storage
from fedra.language.state import ClientState
from fedra.planner.plans import plan_for
from fedra.planner.stages import ClientStage, struct_of
from fedra.types import FunctionType, Type
from fedra.values.value import Value
from fedra.worker.policy import RELEASE_OF_FOLD, Release, aggregates_of, external_ops


@click.command("inspect")
@click.argument("file", type=FILE)
def command(file: Path) -> None:
    """Show what FILE holds: for a computation, its program and what it sends out of a site."""
    stored = storage.read(file)
    if isinstance(stored, Value):
        click.echo(f"value of {stored.type_signature}, {stored.size:,} bytes")
        return
    if isinstance(stored, ClientState):
        click.echo(f"client state of {stored.type_signature}")
        for worker, version in sorted(stored._memory.versions.items()):
            click.echo(f"version {terminal.version_id(version.token)} at {terminal.plain(worker)}")
        return
    if isinstance(stored, Type):
        click.echo(f"type {stored}")
        return
    function = stored.definition
    click.echo(f"{terminal.plain(function.name)}: {function.type_signature}")
    click.echo(f"digest {function.digest}\n\n{stored!r}\n")
    for line in _formulas(function):
        click.echo(line)
    for line in _describe_effects_on_a_site(function):
        click.echo(line)


def _formulas(function: Function) -> Iterator[str]:
    for leaf in reversed(functions_in(function)):
        if isinstance(leaf, Leaf) and leaf.format == ARRAY_FORMAT:
            yield f"{label_of(leaf)} computes"
            yield from (f"  {line}" for line in formulas(array_graphs.read(leaf.payload)))
            yield ""


def _describe_effects_on_a_site(function: Function) -> Iterator[str]:
    if ops := external_ops(function):
        yield f"It may reach outside the computation, with: {', '.join(map(terminal.plain, ops))}"
    if any(part.contains(FunctionType) for part in function.type_signature.children):
        yield "It takes a computation, so it cannot be approved by itself."
        return
    stages = plan_for(function).client_stages
    needed = Release(0)
    for stage in stages:
        needed |= aggregates_of(stage)
        if stage.fetches:
            needed |= Release.PER_CLIENT
        yield from _describe_stage(stage)
    if needed:
        yield f"On held data it needs: --release {','.join(needed.labels)}"
    else:
        yield "It sends nothing out of a site."


def _describe_stage(stage: ClientStage) -> Iterator[str]:
    yield f"In stage {stage.index}, a site"
    if stage.shared:
        yield f"  gets whatever the driver chooses as {struct_of(stage.shared)}"
    yield "  sends out its number of clients"
    for fold in stage.folds:
        (kind,) = RELEASE_OF_FOLD[fold.operator].labels
        yield f"  sends out {struct_of(fold.outputs)} for {fold.operator} ({kind})"
    for fetch in stage.fetches:
        yield f"  sends out each client's id and {struct_of(fetch.inputs)} (per-client)"
